"""The calling convention of a function agent, and its results as JSON."""

import contextlib
import dis
import functools
import inspect
import json
import numbers
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from .frameworks import convert_framework_result, get_field, is_instance
from .structured_output import encode_output, is_structured, read_fields

MAX_REPLY_CHARACTERS = 8 * 2**20
OPTIONAL_PARAMETERS = "history", "messages", "conversation_id"


class LoadError(Exception):
    """The function cannot be imported or has an unsupported signature."""


def inspect_parameters(function: Callable[..., Any]) -> tuple[bool, list[str]]:
    """Return whether `function` takes the question, and which OPTIONAL_PARAMETERS it takes.

    Raises:
        LoadError: It requires another parameter.
    """
    if not (signature := _get_signature(function)):
        return True, []
    names = [name for name in OPTIONAL_PARAMETERS if name in signature.parameters]
    takes_question = next(iter(signature.parameters), None) != "messages"
    try:
        signature.bind(*[""][:takes_question], **dict.fromkeys(names))
    except TypeError:
        raise LoadError(
            f"its function takes {signature}, but must take the question first, and then "
            f"may take {', '.join(OPTIONAL_PARAMETERS)}"
        ) from None
    return takes_question, names


def check_state_parameters(function: Callable[..., Any]) -> None:
    """Raise LoadError unless `function` can be called with the conversation id alone."""
    if signature := _get_signature(function):
        try:
            signature.bind("")
        except TypeError:
            raise LoadError(
                f"the state function takes {signature}, but must take the conversation id alone"
            ) from None


def _get_signature(function: Callable[..., Any]) -> inspect.Signature | None:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # a deferred annotation may name a TYPE_CHECKING import
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    try:
        return inspect.signature(function, **options)
    except ValueError:  # some built-in functions have none
        return None


def bind_arguments(
    function: Callable[..., Any],
    parameters: tuple[bool, list[str]],
    messages: list[dict[str, str]],
    conversation_id: str,
) -> functools.partial[Any]:
    """Bind the arguments that `parameters` names. The last of `messages` is the question."""
    takes_question, names = parameters
    values = {"history": messages[:-1], "messages": messages, "conversation_id": conversation_id}
    question = [messages[-1]["content"]] if takes_question else []
    return functools.partial(function, *question, **{name: values[name] for name in names})


def needs_event_loop(function: Callable[..., Any]) -> bool:
    """Return whether `function` is async and awaits. One that never awaits can only block."""
    code = getattr(function, "__code__", None)
    return inspect.iscoroutinefunction(function) and (code is None or _has_await(code))


@functools.lru_cache(maxsize=64)
def _has_await(code: CodeType) -> bool:
    return any(step.opname in ("YIELD_VALUE", "YIELD_FROM") for step in dis.get_instructions(code))


def encode_result(
    value: Any, question: str, text_keys: Sequence[str], part_keys: Sequence[str]
) -> dict[str, str]:
    """Convert a function's return value for `question` to an outcome.

    Returns:
        `reply`, the JSON of a Reply; `parts`, the JSON of the value's `text_keys` and `part_keys`;
        or `malformed`, the reason that it is not a reply, with an optional `excerpt`.
        `output` is the JSON of the whole value, if that could be structured output instead.
    """
    outcome = _encode_reply(value, question, text_keys, part_keys)
    if is_structured(value) and not (isinstance(value, list) or "reply" in outcome):
        with contextlib.suppress(ValueError, RecursionError):
            if _is_ambiguous(value, question, text_keys[0], part_keys):
                output = encode_output(value)
                outcome.update({"output": output} if len(output) <= MAX_REPLY_CHARACTERS else {})
    return outcome


def _is_ambiguous(value: Any, question: str, text_key: str, part_keys: Sequence[str]) -> bool:
    """Return False for a framework's result, and for `text_key` with only `part_keys`."""
    if isinstance(value, Mapping) and text_key in value and set(value) <= {text_key, *part_keys}:
        return False
    return convert_framework_result(value, question) is None


def _encode_reply(
    value: Any, question: str, text_keys: Sequence[str], part_keys: Sequence[str]
) -> dict[str, str]:
    is_reply = is_instance(value, "eval_pipeline", "Reply")
    if isinstance(value, str | int | float):
        value = {"text": value}
    elif not is_reply:
        try:
            parts = _extract_parts(value, question, text_keys, part_keys)
        except (ValueError, RecursionError) as error:
            return {"malformed": f"what the function returned cannot be stored ({error})"}
        if not parts:
            reason = "the function must return text, or a mapping or object with `text`"
            return {"malformed": reason, "excerpt": repr(value)[:MAX_REPLY_CHARACTERS]}
        value = parts
    texts = [value.text] if is_reply else [value[key] for key in text_keys if key in value]
    if texts and not isinstance(texts[0], str | numbers.Number):
        # The repr of a stream or a coroutine would pass every check for forbidden text.
        return {"malformed": f"the reply's text is a {type(texts[0]).__name__}, not text"}
    try:
        text = _encode_json(value)
    except (ValueError, RecursionError) as error:
        return {"malformed": f"what the function returned cannot be stored ({error})"}
    return {"reply" if is_reply else "parts": text}


def _extract_parts(
    value: Any, question: str, text_keys: Sequence[str], part_keys: Sequence[str]
) -> dict[str, Any]:
    """Return the reply fields of a framework's result, a reply's fields, or structured output."""
    converted = convert_framework_result(value, question)
    if is_instance(value, "langgraph", "GraphOutput"):
        value = value.value
    # A graph's state may have reply fields of its own, which take precedence.
    if converted is not None and get_field(value, "messages") is None:
        return converted
    fields = {name: get_field(value, name) for name in (*text_keys, *part_keys)}
    # Some message objects have a method `text` beside their `content`.
    parts = {k: v for k, v in fields.items() if v is not None and not inspect.ismethod(v)}
    if not isinstance(parts.get("reasoning"), str):  # some SDKs keep settings under this name
        parts.pop("reasoning", None)
    if text_key := next((key for key in text_keys if key in parts), None):
        text = parts.pop(text_key)
        if nested := convert_framework_result(text, question):
            return nested | {key: parts[key] for key in part_keys if key in parts}
        is_block_list = text_key == "content" and isinstance(text, list)
        parts["text"] = encode_output(text) if is_structured(text) and not is_block_list else text
    elif converted is None and "tool_calls" not in parts and is_structured(value):
        names = set(value if isinstance(value, Mapping) else dir(value))
        # A reply whose text is missing or None is not structured output.
        if names.isdisjoint(text_keys) and names - {*part_keys, "error"}:
            return {"text": encode_output(value)}
    return (converted or {}) | parts


def encode_state(value: Any) -> dict[str, str]:
    """Convert a state function's return value to an outcome with `state` or `malformed`."""
    try:
        text = _encode_json(value)
    except (ValueError, RecursionError) as error:
        return {"malformed": f"the state cannot be stored ({error})"}
    if not text.startswith("{"):
        return {"malformed": f"the state function returned {type(value).__name__}, not a mapping"}
    return {"state": text}


def encode_error(error: BaseException) -> dict[str, str]:
    """Convert an exception to an outcome with `error`, `location` and `traceback`."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return {
        "error": "".join(traceback.format_exception_only(error)).strip()[:MAX_REPLY_CHARACTERS],
        "location": f"{frame.f_code.co_filename}:{line}",
        "traceback": "".join(traceback.format_exception(error))[:MAX_REPLY_CHARACTERS],
    }


def _encode_json(value: Any) -> str:
    """Return `value` as JSON. Raises ValueError if it exceeds MAX_REPLY_CHARACTERS."""
    text = json.dumps(value, default=_convert_to_builtins, ensure_ascii=False, skipkeys=True)
    if len(text) > MAX_REPLY_CHARACTERS:
        raise ValueError(f"it is larger than {MAX_REPLY_CHARACTERS // 2**20} MiB")
    return text


def _convert_to_builtins(value: Any) -> Any:
    if (fields := read_fields(value)) is not None:
        return fields
    for method in ("model_dump", "tolist"):  # pydantic and numpy
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)
