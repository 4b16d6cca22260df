"""The evaluation data with the agent's output filled in, to be scored again offline."""

import functools
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import yaml
from yaml import events

from eval_pipeline.exports.json_stream import JsonContainerEncoder
from eval_pipeline.exports.rows import serialize_tool_calls
from eval_pipeline.formats.lightspeed import dataset
from eval_pipeline.formats.lightspeed.metric_options import list_metric_aliases
from eval_pipeline.metrics import find_metric
from eval_pipeline.model import Case, Check, Json, Reply, Turn, Usage
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.reports.masking import Mask
from eval_pipeline.transport.secrets import mask_references

_NO_REPLY = Reply()
_FLOAT_TAG = "tag:yaml.org,2002:float"
_DETAIL_KEYS = "proposal_status", "proposal_results", "proposal_phases"
_PLAIN_KEY = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)$)[a-z][a-z_]*")


class AmendedDataset:
    """Encodes one run's dataset in parts, as JSON if `suffix` is `.json`, else as YAML."""

    def __init__(self, serializer: DatasetSerializer, suffix: str) -> None:
        self._serializer = serializer
        encoder_type = JsonDatasetEncoder if suffix.lower() == ".json" else YamlDatasetEncoder
        self._encoder = encoder_type(serializer.dataset_metadata)

    def encode_cases(self, cases: Iterable[tuple[Case, Sequence[Reply]]]) -> bytes:
        """Return the next part, given masked cases and their replies."""
        serialize = self._serializer.serialize_conversation
        return self._encoder.encode_batch([serialize(case, replies) for case, replies in cases])

    def encode_end(self) -> bytes:
        """Return the last part."""
        return self._encoder.encode_end()


class DatasetSerializer:
    """Serializes cases as Lightspeed conversations.

    Settings inherited from the system config are omitted, so that later edits to it still apply.
    """

    def __init__(self, outputs: Json, mask: Mask) -> None:
        self.dataset_metadata = mask.value(outputs.get("dataset_metadata"))
        self._agent_configs = mask.value(outputs.get("agent_configs", {}))
        self._metrics_metadata = outputs["configuration"]["metrics_metadata"]
        quality = outputs.get("quality_score")
        self._quality_metrics = quality["metrics"] if quality and quality["default"] else ()
        self._blank_turn = dict.fromkeys(dataset.TurnSpec.model_fields)
        self._blank_conversation = dict.fromkeys(dataset.Conversation.model_fields)
        # Move the key to the end.
        self._blank_conversation["turns"] = self._blank_conversation.pop("turns")

    def serialize_conversation(self, case: Case, replies: Sequence[Reply]) -> Json:
        turns = [
            self._serialize_turn(turn, replies[index] if index < len(replies) else _NO_REPLY)
            for index, turn in enumerate(case.turns)
        ]
        return self._blank_conversation | {
            "conversation_group_id": case.id,
            "description": case.description,
            "tag": list(case.tags),
            "skip": False,
            "skip_on_failure": case.skip_on_failure,
            "setup_script": case.setup_script,
            "cleanup_script": case.cleanup_script,
            "agent": case.agents,
            "agent_config": self._agent_configs.get(case.id),
            "metadata": case.metadata or None,
            **self._serialize_metrics("conversation", case.checks),
            "turns": turns,
        }

    def _serialize_turn(self, turn: Turn, reply: Reply) -> Json:
        expected, usage = turn.expected, reply.usage or Usage()
        responses = expected.responses
        contexts = reply.contexts
        # Contexts supplied as guidance for a judge are kept only if no check would score them as
        # contexts that the agent retrieved.
        if not contexts and turn.supplied and not any(map(_requires_contexts, turn.checks)):
            contexts = turn.supplied.contexts
        return self._blank_turn | {
            "turn_id": turn.id,
            "query": turn.query,
            "description": turn.description,
            "attachments": turn.attachments or None,
            "extra_request_params": mask_references(turn.request_params) or None,
            "verify_script": turn.verify_script,
            "proposal_spec": mask_references(turn.proposal_spec),
            **self._serialize_metrics("turn", turn.checks),
            "expected_response": responses[0] if len(responses) == 1 else responses or None,
            "expected_keywords": expected.keywords or None,
            "expected_contexts": expected.contexts or None,
            "expected_tool_calls": list(map(serialize_tool_calls, expected.tool_calls)) or None,
            "expected_intent": expected.intent,
            "expected_outcome": expected.outcome,
            **{f"expected_{phase}_outcome": o for phase, o in expected.phase_outcomes.items()},
            "expected_proposal_status": expected.proposal_status,
            "response": reply.received_text if reply.received_text.strip() else None,
            "contexts": contexts or None,
            "tool_calls": None
            if reply is _NO_REPLY
            else serialize_tool_calls(reply.tool_calls or ()),
            "conversation_id": reply.conversation_id,
            "api_input_tokens": usage.prompt,
            "api_output_tokens": usage.output,
            "agent_latency": reply.latency or 0,
            "time_to_first_token": reply.time_to_first_token,
            "streaming_duration": reply.streaming_duration,
            "tokens_per_second": reply.tokens_per_second,
            **{key: reply.details.get(key) for key in _DETAIL_KEYS},
        }

    def _serialize_metrics(self, level: str, checks: Sequence[Check]) -> Json:
        declared = self._metrics_metadata.get(f"{level}_level") or {}
        defaults = [
            id
            for id, metadata in declared.items()
            if id in self._quality_metrics or (metadata or {}).get("default")
        ]
        ids, overrides = [check.metric for check in checks], {}
        for check in checks:
            inherited: Json = {}
            for name in list_metric_aliases(check.metric):
                inherited |= mask_references(declared.get(name) or {})
            inherited.pop("default", None)
            effective = mask_references(msgspec.to_builtins(check.options)) | {
                "threshold": check.threshold
            }
            keys = [k for k in effective | inherited if effective.get(k) != inherited.get(k)]
            if keys:
                overrides[check.metric] = {key: effective.get(key) for key in keys}
        return {
            f"{level}_metrics": None if ids == defaults else ids,
            f"{level}_metrics_metadata": overrides or None,
        }


def _requires_contexts(check: Check) -> bool:
    metric = find_metric(check.metric)
    return metric is None or "contexts" in metric.get_required_fields(check)


class JsonDatasetEncoder:
    """Encodes a list of conversations, in a mapping with `metadata` if there is any."""

    def __init__(self, metadata: Json | None) -> None:
        root = {"metadata": metadata, "conversations": []} if metadata else []
        self._head, _, self._tail = encode_pretty_json(root).rpartition(b"[]")
        self._array = JsonContainerEncoder(b"[]", depth=1 if metadata else 0)

    def encode_batch(self, conversations: list[Any]) -> bytes:
        head, self._head = self._head, b""
        return head + self._array.encode_batch(conversations)

    def encode_end(self) -> bytes:
        return self._head + self._array.encode_end() + self._tail


class YamlDatasetEncoder:
    """Like `JsonDatasetEncoder`, for YAML.

    It emits events directly, because `yaml.dump` spends most of its time building nodes.
    """

    def __init__(self, metadata: Json | None) -> None:
        self._output = io.StringIO()
        self._emitter = yaml.CSafeDumper(self._output, allow_unicode=True, width=2**30)
        stream: list[Any] = [events.StreamStartEvent(), events.DocumentStartEvent()]
        _append_events({"metadata": metadata, "conversations": []} if metadata else [], stream)
        end_index = -2 if metadata else -1  # of the list's SequenceEndEvent
        self._start_events = stream[:end_index]
        self._end_events = [*stream[end_index:], events.DocumentEndEvent(), events.StreamEndEvent()]

    def encode_batch(self, conversations: list[Any]) -> bytes:
        stream: list[Any] = []
        for conversation in conversations:
            _append_events(conversation, stream)
        return self._emit_events(stream)

    def encode_end(self) -> bytes:
        return self._emit_events(self._end_events)

    def _emit_events(self, stream: list[Any]) -> bytes:
        for event in self._start_events + stream:
            self._emitter.emit(event)
        self._start_events = []
        text = self._output.getvalue()
        self._output.seek(0)
        self._output.truncate()
        return text.encode()


def _append_events(value: object, stream: list[Any]) -> None:
    if isinstance(value, str):  # always quoted, so that `no` and `007` remain strings
        style = "|" if "\n" in value else '"'
        stream.append(events.ScalarEvent(None, None, (False, True), value, style=style))
    elif isinstance(value, dict):
        stream.append(events.MappingStartEvent(None, None, True))
        for key, item in value.items():
            stream.append(_make_key_event(str(key)))
            stream.append(_NULL) if item is None else _append_events(item, stream)
        stream.append(events.MappingEndEvent())
    elif isinstance(value, list | tuple):
        stream.append(events.SequenceStartEvent(None, None, True))
        for item in value:
            _append_events(item, stream)
        stream.append(events.SequenceEndEvent())
    elif isinstance(value, float) and "." not in str(value):  # YAML 1.1 reads `1e-07` as a string
        stream.append(events.ScalarEvent(None, _FLOAT_TAG, (False, False), str(value)))
    else:
        stream.append(_NULL if value is None else _make_plain_scalar(str(value).lower()))


def _make_plain_scalar(text: str) -> events.ScalarEvent:
    return events.ScalarEvent(None, None, (True, False), text)


@functools.lru_cache(256)
def _make_key_event(key: str) -> events.ScalarEvent:
    quoted = events.ScalarEvent(None, None, (False, True), key, style='"')
    return _make_plain_scalar(key) if _PLAIN_KEY.fullmatch(key) else quoted


_NULL = _make_plain_scalar("null")
