"""Models of the evaluation data file, in each of its accepted layouts."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    SkipValidation,
    TypeAdapter,
    model_validator,
)

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.fields import (
    KEY_TYPO_SIMILARITY,
    LiteralMapping,
    MetricId,
    NameList,
    NonBlankString,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMore,
    format_typo_hint,
    resolve_exact_scalars,
)
from eval_pipeline.formats.lightspeed.metric_options import MetricOptions
from eval_pipeline.formats.validation import (
    FreeForm,
    LenientModel,
    NonEmptyString,
    StrictModel,
    validate,
    validate_cases,
)
from eval_pipeline.model import InputError

NotEmpty = Field(min_length=1)
Overrides = dict[str, SkipValidation[MetricOptions | None]]


class ToolCallSpec(LenientModel):
    tool_name: NonEmptyString
    arguments: LiteralMapping | None = None
    result: Annotated[Any, BeforeValidator(resolve_exact_scalars)] = None


class ExpectedCall(ToolCallSpec):
    @model_validator(mode="before")
    @classmethod
    def _reject_misspelled_keys(cls, call: Any) -> Any:
        """Reject a misspelled key such as `result`, whose value would not be checked."""
        if isinstance(call, dict):
            for key in call.keys() - cls.model_fields.keys():
                if hint := format_typo_hint(
                    key, cls.model_fields.keys() - call.keys(), KEY_TYPO_SIMILARITY
                ):
                    raise ValueError(f"has the unknown key {key!r}{hint}")
        return call


class RecordedCall(ToolCallSpec):
    tool_name: str  # may be empty in a recorded call
    arguments: Annotated[Any, BeforeValidator(resolve_exact_scalars)] = None
    error: Annotated[Any, BeforeValidator(resolve_exact_scalars)] = None
    span_id: Any = None
    id: Any = None  # an alias of `span_id`
    parent_span_id: Any = None
    parent_id: Any = None  # an alias of `parent_span_id`


CallSequences = list[Annotated[list[ExpectedCall], NotEmpty]]


@functools.cache
def _get_calls_adapter(has_alternatives: bool) -> TypeAdapter[Any]:
    return TypeAdapter(list[CallSequences] if has_alternatives else CallSequences)


def _parse_alternatives(value: Any) -> list[CallSequences]:
    """Normalize `expected_tool_calls` to a list of alternatives, each a list of call sequences."""
    if not (isinstance(value, list) and value and all(isinstance(item, list) for item in value)):
        raise ValueError("must be a list of sequences of calls, each written `- - tool_name: ...`")
    if not value[0]:
        raise ValueError("must not start with []; list the empty alternative after the others")
    if isinstance(value[0][0], dict):
        return [_get_calls_adapter(False).validate_python(value)]
    if value.count([]) > 1:
        raise ValueError("may have only one empty alternative")
    return list(_get_calls_adapter(True).validate_python(value))


ExpectedCalls = Annotated[
    list[CallSequences],
    PlainValidator(_parse_alternatives, json_schema_input_type=CallSequences | list[CallSequences]),
]


class TurnSpec(StrictModel):
    turn_id: NonEmptyString
    query: NonEmptyString | None = None
    description: str | None = None
    attachments: list[str] | None = None
    extra_request_params: FreeForm | None = None
    turn_metrics: list[MetricId] | None = None
    turn_metrics_metadata: Overrides | None = None
    verify_script: NonEmptyString | None = None
    proposal_spec: FreeForm | None = None
    openshift_agentic_run_spec: FreeForm | None = None

    expected_response: Annotated[list[NonBlankString], NotEmpty, OneOrMore] | None = None
    expected_keywords: list[Annotated[list[NonBlankString], NotEmpty]] | None = None
    expected_contexts: Annotated[list[str], NotEmpty] | None = None
    expected_tool_calls: ExpectedCalls | None = None
    expected_intent: NonEmptyString | None = None
    expected_outcome: NonEmptyString | None = None
    expected_analysis_outcome: NonEmptyString | None = None
    expected_execution_outcome: NonEmptyString | None = None
    expected_verification_outcome: NonEmptyString | None = None
    expected_proposal_status: LiteralMapping | None = None
    expected_openshift_agentic_run_status: LiteralMapping | None = None

    # Recorded agent output, for offline scoring.
    response: NonEmptyString | None = None
    contexts: Annotated[list[str], NotEmpty] | None = None
    tool_calls: list[list[RecordedCall]] | None = None
    conversation_id: str | None = None
    api_input_tokens: NonNegativeInt | None = None
    api_output_tokens: NonNegativeInt | None = None
    agent_latency: NonNegativeFloat | None = None
    time_to_first_token: NonNegativeFloat | None = None
    streaming_duration: NonNegativeFloat | None = None
    tokens_per_second: NonNegativeFloat | None = None
    proposal_status: LiteralMapping | None = None
    proposal_results: LiteralMapping | None = None
    proposal_phases: list[str] | None = None
    openshift_agentic_run_status: LiteralMapping | None = None
    openshift_agentic_run_results: LiteralMapping | None = None
    openshift_agentic_run_phases: list[str] | None = None


class ConversationMetadata(StrictModel):
    scenario_category: str | None = None
    use_case: str | None = None
    interaction_type: str | None = None
    topic: str | None = None
    jtbd_reference: str | None = None
    complexity: str | None = None
    data_source: str | None = None
    verified_by: str | None = None
    persona: str | None = None
    human_verified: bool | None = None
    additional_metadata: LiteralMapping | None = None


class Conversation(StrictModel):
    conversation_group_id: NonEmptyString
    turns: Annotated[list[TurnSpec], NotEmpty]
    description: NonEmptyString | None = None
    tag: NameList | None = None
    skip: bool | None = None
    skip_reason: str | None = None
    skip_on_failure: bool | None = None
    required: bool | None = None
    conversation_metrics: list[MetricId] | None = None
    conversation_metrics_metadata: Overrides | None = None
    setup_script: NonEmptyString | None = None
    cleanup_script: NonEmptyString | None = None
    agent: NameList | None = None
    agent_config: dict[str, Any] | None = None
    metadata: ConversationMetadata | None = None

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(sorted(self.tag)) if self.tag else ("eval",)


class DatasetMetadata(StrictModel):
    description: str | None = None
    jtbd_source: str | None = None
    team_product: str | None = None
    dataset_version: str | None = None
    last_updated: str | None = None
    pii_confirmed_removed: bool | None = None
    generation_tools: list[str] | None = None
    llms_used: list[str] | None = None
    additional_metadata: LiteralMapping | None = None


class DatasetWithMetadata(StrictModel):
    metadata: DatasetMetadata | None = None
    conversations: SkipValidation[list[Conversation]]


@dataclass(frozen=True)
class Dataset:
    """All or some of a file's conversations, by their index in its list."""

    document: Document  # the list of conversations
    conversations: dict[int, Conversation]
    metadata: DatasetMetadata | None = None


def read_dataset(document: Document) -> Dataset:
    """Parse a list of conversations, bare or with metadata. Raises InputError if it is invalid."""
    data = document.data
    if isinstance(data, list):
        return Dataset(document, dict(enumerate(validate_cases(document, Conversation))))
    if not isinstance(data, dict) or "turns" in data:
        message = "must be a list of conversations, each starting `- conversation_group_id: ...`"
        raise InputError(document.format_error((), message))
    metadata, conversations = (
        validate(document, DatasetWithMetadata).metadata,
        document.get_subdocument("conversations"),
    )
    specs = validate_cases(conversations, Conversation)
    return Dataset(conversations, dict(enumerate(specs)), metadata)
