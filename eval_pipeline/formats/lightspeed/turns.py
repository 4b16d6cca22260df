"""Converts a turn of the evaluation data into a Turn."""

from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.formats.documents import Document, KeyPath
from eval_pipeline.formats.lightspeed.dataset import RecordedCall, ToolCallSpec, TurnSpec
from eval_pipeline.formats.lightspeed.fields import conceal_settings
from eval_pipeline.model import Check, Expected, InputError, Json, Reply, ToolCall, Turn, Usage

PROPOSAL_KEY_ALIASES = {
    "proposal_spec": "openshift_agentic_run_spec",
    "proposal_status": "openshift_agentic_run_status",
    "proposal_results": "openshift_agentic_run_results",
    "proposal_phases": "openshift_agentic_run_phases",
    "expected_proposal_status": "expected_openshift_agentic_run_status",
}
_PHASES = {
    f"expected_{phase}_outcome": phase for phase in ("analysis", "execution", "verification")
}
_PROPOSAL_KEYS = frozenset({*PROPOSAL_KEY_ALIASES, *PROPOSAL_KEY_ALIASES.values(), *_PHASES})
_DETAIL_KEYS = "proposal_status", "proposal_results", "proposal_phases"
_EMPTY_REPLY = Reply()


def build_turn(
    spec: TurnSpec,
    checks: tuple[Check, ...],
    script: str | None,
    document: Document,
    key_path: KeyPath,
) -> Turn:
    """Build a Turn. Raises InputError if it has no query, or if a key conflicts with its alias."""
    explicit_keys = spec.model_fields_set
    proposal = (
        {}
        if _PROPOSAL_KEYS.isdisjoint(explicit_keys)
        else _read_proposal_fields(spec, document, key_path)
    )
    run_spec, params = proposal.get("proposal_spec"), spec.extra_request_params
    query = spec.query or (run_spec and run_spec.get("request"))
    if not (isinstance(query, str) and query.strip()):
        raise InputError(
            document.format_error((*key_path, "query"), "is required, and must not be blank")
        )
    expected = Expected(
        tuple(spec.expected_response or ()),
        tuple(map(tuple, spec.expected_keywords or ())),
        tuple(spec.expected_contexts or ()),
        tuple(map(_convert_sequences, spec.expected_tool_calls or ())),
        _drop_blank(spec.expected_intent),
        _drop_blank(spec.expected_outcome),
        {phase: proposal[key] for key, phase in _PHASES.items() if key in proposal},
        proposal.get("expected_proposal_status"),
    )
    return Turn(
        spec.turn_id,
        query,
        checks,
        expected,
        _build_recorded_reply(spec, proposal),
        tuple(spec.attachments or ()),
        conceal_settings(params, document, (*key_path, "extra_request_params")) if params else {},
        run_spec and conceal_settings(run_spec, document, (*key_path, "proposal_spec")),
        script,
        spec.description,
    )


def _read_proposal_fields(spec: TurnSpec, document: Document, key_path: KeyPath) -> Json:
    """Return the turn's proposal fields, keyed by their `proposal_*` names."""
    values = {key: value for key in _PROPOSAL_KEYS if (value := getattr(spec, key)) is not None}
    for name, alias in PROPOSAL_KEY_ALIASES.items():
        if alias in values and values.setdefault(name, values[alias]) != values[alias]:
            message = f"is another name for {name}; keep one of them"
            raise InputError(document.format_error((*key_path, alias), message))
    return values


def _build_recorded_reply(spec: TurnSpec, proposal: Json) -> Reply | None:
    tokens = spec.api_input_tokens or 0, spec.api_output_tokens or 0
    reply = Reply(
        spec.response or "",
        tuple(spec.contexts) if spec.contexts else None,
        None if spec.tool_calls is None else _convert_recorded_calls(spec.tool_calls),
        spec.conversation_id,
        usage=Usage(*tokens) if any(tokens) else None,
        latency=spec.agent_latency or None,
        time_to_first_token=spec.time_to_first_token,
        streaming_duration=spec.streaming_duration,
        tokens_per_second=spec.tokens_per_second,
        details={key: proposal[key] for key in _DETAIL_KEYS if key in proposal},
    )
    return None if reply == _EMPTY_REPLY else reply


def _convert_recorded_calls(
    sequences: Sequence[Sequence[RecordedCall]],
) -> tuple[tuple[ToolCall, ...], ...]:
    """Keep ids only if calls are nested. No check reads others, yet they alter the fingerprint."""
    if all(c.parent_span_id is None and c.parent_id is None for s in sequences for c in s):
        return _convert_sequences(sequences)
    return tuple(tuple(map(_convert_nested_call, sequence)) for sequence in sequences)


def _convert_nested_call(call: RecordedCall) -> ToolCall:
    id, parent_id = (
        next((str(value) for value in values if value not in (None, "")), None)
        for values in ((call.span_id, call.id), (call.parent_span_id, call.parent_id))
    )
    return replace(_convert_call(call), id=id, parent_id=parent_id)


def _convert_sequences(
    sequences: Sequence[Sequence[ToolCallSpec]],
) -> tuple[tuple[ToolCall, ...], ...]:
    return tuple(tuple(map(_convert_call, sequence)) for sequence in sequences)


def _convert_call(call: ToolCallSpec) -> ToolCall:
    arguments = {} if call.arguments is None else call.arguments
    return ToolCall(call.tool_name, arguments, call.result, getattr(call, "error", None))


def _drop_blank(text: str | None) -> str | None:
    return text if text and text.strip() else None
