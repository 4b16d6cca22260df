"""Plain callables as metrics, with the ids `python:NAME`.

A callable is not stored. It is bound to its id only for the duration of one API call, so that
concurrent evaluations can each have their own callable of the same name.
"""

import annotationlib
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from eval_pipeline.metrics.registry import MetricError, find_metric_id, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, InputError, Score, ToolCall, Turn
from eval_pipeline.transport.secrets import scrub_secrets

ID_PREFIX = "python:"
TIMEOUT_SECONDS = 600.0
MAX_NAME_LENGTH = 60
UNBOUND_MESSAGE = "a callable is not stored; pass it in metrics= to evaluate() or rescore()"

type Binder = Callable[[Sample], functools.partial[Any]]
"""Returns a user's callable with the arguments for one sample."""

_ARGUMENT_GETTERS: dict[str, Callable[[Sample], object]] = {
    "sample": lambda sample: sample,
    **dict.fromkeys(("query", "input", "question"), lambda sample: sample.query),
    **dict.fromkeys(("response", "output", "answer", "text"), lambda sample: sample.response),
    "reply": lambda sample: sample.reply,
    "expected": lambda sample: next(iter(sample.turn.expected.responses), None),
    "contexts": lambda sample: sample.reply.contexts,
    "tool_calls": lambda sample: _list_tool_calls(sample),
    "state": lambda sample: sample.reply.state,
    "messages": lambda sample: sample.messages,
    "metadata": lambda sample: sample.case.metadata,
}
_binders = contextvars.ContextVar[Mapping[str, Binder | None]]("metric_binders")


def create_binders(
    callables: Sequence[tuple[str | None, Callable[..., Any]]],
) -> dict[str, Binder | None]:
    """Assign an id to each callable. One that `metric` has registered keeps its id.

    Args:
        callables: Each callable with its name, or None to use the callable's own name.

    Returns:
        The binder by metric id, which is None for a registered metric.

    Raises:
        InputError: A name or a signature is invalid.
    """
    binders: dict[str, Binder | None] = {}
    for name, function in callables:
        if registered_id := find_metric_id(function):
            binders[registered_id] = None
            continue
        if name is None:
            name = _get_callable_name(function)[:MAX_NAME_LENGTH]
        elif not (
            isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH
        ):
            raise InputError(
                f"metrics: a name must be 1 to {MAX_NAME_LENGTH} printable characters, not {name!r}"
            )
        id, number = ID_PREFIX + name, 1
        while id in binders:
            number += 1
            id = f"{ID_PREFIX}{name}_{number}"
        binders[id] = _create_binder(name, function)
    return binders


@contextlib.contextmanager
def use_binders(binders: Mapping[str, Binder | None]) -> Iterator[None]:
    """Make `binders` the callable metrics of this context, and of the tasks that it creates."""
    token = _binders.set(binders)
    try:
        yield
    finally:
        _binders.reset(token)


def get_callable_metric_ids() -> Collection[str]:
    """Return the ids of the metrics that the current API call was given as callables."""
    return _binders.get({}).keys()


def _validate_bound(check: Check, turn: Turn | None) -> Iterator[str]:
    if check.metric not in get_callable_metric_ids():
        yield UNBOUND_MESSAGE


@metric(f"{ID_PREFIX}*", needs=(), validate=_validate_bound)
async def score_with_callable(sample: Sample) -> Any:
    """Return what the callable that is bound to the check's id returns for `sample`."""
    from eval_pipeline.agents.in_process import UserFunctionError, call_with_timeout

    id, reply = sample.check.metric, sample.reply
    if not (bind_sample := _binders.get({}).get(id)):
        raise MetricError(f"{id} is a callable of another process")
    # A missing reply would pass every callable that looks for something forbidden.
    if reply.recorded and not (reply.text.strip() or reply.tool_calls or reply.state):
        raise MetricError(f"{id} needs response")
    try:
        value = await call_with_timeout(TIMEOUT_SECONDS, bind_sample(sample))
    except UserFunctionError as wrapper:
        if isinstance(wrapper.error, MetricError):
            raise wrapper.error from None
        raise MetricError(f"{type(wrapper.error).__name__}: {wrapper.error}") from None
    except TimeoutError:
        raise MetricError(f"{id} did not return within {TIMEOUT_SECONDS:g} s") from None
    if isinstance(value, Score):
        return Score(value.value, scrub_secrets(str(value.reason)))
    return Score(0.0, "returned False") if value is False else value


def _list_tool_calls(sample: Sample) -> list[ToolCall]:
    if sample.find_missing_fields(["tool_calls"]):  # unrecorded calls must not appear as no calls
        raise MetricError(f"{sample.check.metric} needs tool_calls")
    return [call for calls in sample.reply.tool_calls or () for call in calls]


def _get_callable_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _create_binder(name: str, function: Callable[..., Any]) -> Binder:
    """Bind parameters by name. A single required one with any other name takes the Sample."""
    try:
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    except ValueError:
        raise InputError(f"metrics: {name} has no signature; wrap it in a function") from None
    parameters = list(signature.parameters.values())
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ] or [p for p in parameters[:1] if p.kind != p.VAR_KEYWORD]
    if not required or (
        len(required) > 1 and any(p.name not in _ARGUMENT_GETTERS for p in required)
    ):
        raise InputError(
            f"metrics: {name} takes ({', '.join(signature.parameters)}), but must take one Sample, "
            f"or parameters named {', '.join(_ARGUMENT_GETTERS)}"
        )
    # Any other default binds a value, as in `lambda response, text=text: text in response`.
    optional = [
        p
        for p in parameters
        if p.default is None and p.name in _ARGUMENT_GETTERS and p not in required
    ]
    positional_getters = [
        _ARGUMENT_GETTERS.get(p.name, _ARGUMENT_GETTERS["sample"])
        for p in required
        if p.kind != p.KEYWORD_ONLY
    ]
    keyword_getters = {
        p.name: _ARGUMENT_GETTERS.get(p.name, _ARGUMENT_GETTERS["sample"])
        for p in (*(p for p in required if p.kind == p.KEYWORD_ONLY), *optional)
    }

    def bind_sample(sample: Sample) -> functools.partial[Any]:
        keywords = {key: get_value(sample) for key, get_value in keyword_getters.items()}
        return functools.partial(function, *(get(sample) for get in positional_getters), **keywords)

    return bind_sample
