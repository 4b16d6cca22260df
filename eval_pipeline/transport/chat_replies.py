"""Parses replies in the OpenAI and Anthropic chat formats, for agents and judges."""

from typing import Annotated, Any

import msgspec

from eval_pipeline.model import Reply, ToolCall, Usage
from eval_pipeline.model.reasoning import join_reasoning
from eval_pipeline.model.text import parse_json
from eval_pipeline.transport.errors import CallError, build_malformed_error

MAX_TOKEN_COUNT = 10**12
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKEN_COUNT)] | None

GUARDRAIL = "guardrail_intervened"
_ANTHROPIC_STOPS = {"end_turn", "max_tokens", "stop_sequence", "tool_use", GUARDRAIL, "refusal"}
_OPENAI_STOPS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "function_call": "tool_use",
    "content_filter": GUARDRAIL,
}
# Servers have many names for a normal ending, so only the abnormal ones are listed.
_UNFINISHED_STOPS = frozenset(
    {"abort", "error", "repetition"}  # vLLM
    | {"cancelled", "time_limit"}  # WatsonX
    | {"model_context_window_exceeded", "pause_turn", "schema_enforcement_failed"}  # Anthropic
    | {"malformed_function_call", "malformed_response"}  # Gemini
    | {"malformed_model_output", "malformed_tool_use"}  # Bedrock
    | {"insufficient_system_resource"}  # DeepSeek
)


def convert_body[T](body: Any, target_type: type[T], description: str) -> T:
    """Convert `body` to `target_type`. Raises CallError, naming `description`, on a mismatch."""
    try:
        return msgspec.convert(body, target_type)
    except msgspec.ValidationError as error:
        raise build_malformed_error(
            f"not {description} ({error})", msgspec.json.encode(body).decode()
        ) from None


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    name: str = ""
    input: Any = {}
    thinking: Any = None  # Anthropic sends text, and Mistral a list of text blocks


class _Function(msgspec.Struct):
    name: str
    arguments: Any = "{}"


class _CustomTool(msgspec.Struct):
    name: str
    input: str = ""


class _ToolCall(msgspec.Struct):
    function: _Function | None = None
    custom: _CustomTool | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError("a tool call has neither `function` nor `custom`")

    def to_tool_call(self) -> ToolCall:
        if self.custom:  # its input is free-form text
            return ToolCall(self.custom.name, {"input": self.custom.input})
        assert self.function
        return ToolCall(self.function.name, parse_tool_arguments(self.function.arguments))


class _Message(msgspec.Struct):
    content: str | list[_Block] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    reasoning_content: Any = None
    reasoning: Any = None


class _ProviderFields(msgspec.Struct):
    native_finish_reason: str | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None
    provider_specific_fields: _ProviderFields | None = None

    def __post_init__(self) -> None:
        # LiteLLM reports `stop` for an ending that it does not know, and for `error`.
        native = (self.provider_specific_fields or self).native_finish_reason
        endings = (ending.lower() for ending in (native, self.finish_reason) if ending)
        if unfinished := next((ending for ending in endings if ending in _UNFINISHED_STOPS), None):
            self.finish_reason = unfinished
        # Gemini adds its cause, as in `content_filter: RECITATION`, and may send no message.
        elif self.finish_reason and self.finish_reason.startswith("content_filter"):
            self.finish_reason = "content_filter"
        elif self.message is None:
            raise ValueError("it has no `message`")


class _PromptDetails(msgspec.Struct):
    cached_tokens: TokenCount = None
    cache_write_tokens: TokenCount = None


class _OpenAIUsage(msgspec.Struct):
    prompt_tokens: TokenCount = None
    completion_tokens: TokenCount = None
    total_tokens: Any = None
    prompt_tokens_details: _PromptDetails | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    model: str | None = None
    usage: _OpenAIUsage | None = None


class _AnthropicUsage(msgspec.Struct):
    input_tokens: TokenCount = None
    output_tokens: TokenCount = None
    cache_read_input_tokens: TokenCount = None
    cache_creation_input_tokens: TokenCount = None


class _AnthropicMessage(msgspec.Struct):
    content: list[_Block]
    model: str | None = None
    stop_reason: str | None = None
    usage: _AnthropicUsage | None = None
    guardrail: str | None = msgspec.field(default=None, name="amazon-bedrock-guardrailAction")


def read_openai(body: Any, latency: float) -> Reply:
    """Return the Reply in a chat completion. Raises CallError if `body` is not one."""
    completion = convert_body(body, _Completion, "an OpenAI chat completion")
    choice, counts, usage = completion.choices[0], completion.usage, None
    message, finish = choice.message or _Message(), choice.finish_reason
    if counts and counts.prompt_tokens is not None and counts.completion_tokens is not None:
        details = counts.prompt_tokens_details or _PromptDetails()
        cache_read_tokens = details.cached_tokens or 0
        uncached_tokens = max(0, counts.prompt_tokens - cache_read_tokens)
        cache_write_tokens = min(uncached_tokens, details.cache_write_tokens or 0)
        # Gemini bills thinking tokens as output, but counts them only in `total_tokens`.
        total = counts.total_tokens if type(counts.total_tokens) is int else 0
        output = max(counts.completion_tokens, min(total, MAX_TOKEN_COUNT) - counts.prompt_tokens)
        usage = Usage(
            uncached_tokens - cache_write_tokens, output, cache_read_tokens, cache_write_tokens
        )
    tool_calls = message.tool_calls or []
    if message.function_call and not tool_calls:
        tool_calls = [_ToolCall(message.function_call)]
    blocks = message.content if isinstance(message.content, list) else []
    reasoning = read_reasoning(message.reasoning_content or message.reasoning)
    text = (
        _join_text_blocks(message.content) if isinstance(message.content, list) else message.content
    )
    signal = "message.refusal" if message.refusal else None
    return Reply(
        text="\n".join(filter(None, (text, message.refusal))),
        tool_calls=tuple((call.to_tool_call(),) for call in tool_calls),
        model=completion.model,
        usage=usage,
        stop_reason=finish and _OPENAI_STOPS.get(finish, _normalize_stop(finish)),
        refusal_signal="finish_reason content_filter" if finish == "content_filter" else signal,
        latency=latency,
        reasoning=reasoning or _read_thinking_blocks(blocks),
    )


def read_anthropic(body: Any, latency: float) -> Reply:
    """Return the Reply in an Anthropic message. Raises CallError if `body` is not one."""
    message = convert_body(body, _AnthropicMessage, "an Anthropic message")
    counts, usage = message.usage, None
    if counts and counts.input_tokens is not None and counts.output_tokens is not None:
        cached = counts.cache_read_input_tokens or 0, counts.cache_creation_input_tokens or 0
        usage = Usage(counts.input_tokens, counts.output_tokens, *cached)
    stop = GUARDRAIL if message.guardrail == "INTERVENED" else message.stop_reason
    signals = {GUARDRAIL: "guardrail intervention", "refusal": "stop_reason refusal"}
    return Reply(
        text=_join_text_blocks(message.content),
        tool_calls=tuple(
            (ToolCall(block.name, block.input),)
            for block in message.content
            if block.type == "tool_use"
        ),
        model=message.model,
        usage=usage,
        stop_reason=stop and (stop if stop in _ANTHROPIC_STOPS else _normalize_stop(stop)),
        refusal_signal=signals.get(stop or ""),
        latency=latency,
        reasoning=_read_thinking_blocks(message.content),
    )


def is_unfinished_stop(stop_reason: object) -> bool:
    """Return whether a provider's `stop_reason` means that its reply is partial."""
    return isinstance(stop_reason, str) and stop_reason in _UNFINISHED_STOPS


def require_finished(reply: Reply, kind: str = "Unfinished", subject: str = "the reply") -> None:
    """Raise CallError of `kind` if the server aborted or paused `reply`, which is then partial."""
    if reply.stop_reason in _UNFINISHED_STOPS:
        raise CallError(kind, f"{subject} was broken off ({reply.stop_reason})")


def parse_tool_arguments(arguments: Any) -> Any:
    """Return tool-call `arguments`, parsed if they are JSON text.

    Invalid JSON is returned as text, so that it cannot match an expected call without arguments.
    """
    try:
        return parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _normalize_stop(stop: str) -> str:
    return stop if stop in _UNFINISHED_STOPS else "other"


def _read_thinking_blocks(blocks: list[_Block]) -> str:
    return join_reasoning(*(read_reasoning(block.thinking) for block in blocks))


def read_reasoning(value: Any) -> str:
    """Return the text of a reasoning field. It is not scored, so an unknown form is ignored."""
    parts = value if isinstance(value, list) else [value]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str)).strip()


def _join_text_blocks(blocks: list[_Block]) -> str:
    return "".join(block.text for block in blocks if block.type == "text")
