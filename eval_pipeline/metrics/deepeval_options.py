"""Parse and validate the options of a `geval:` metric."""

import difflib
import itertools
from collections.abc import Iterator

from eval_pipeline.model import Check, Json, Turn

PARAMETERS = {
    "query": "input",
    "response": "actual_output",
    "expected_response": "expected_output",
    "contexts": "context",
    "tool_calls": "tools_called",
    "expected_tool_calls": "expected_tools",
    "retrieval_context": "retrieval_context",
}
"""DeepEval's parameter name for each dataset field. `evaluation_params` accepts either."""

_NAMES = PARAMETERS | {name: name for name in PARAMETERS.values()}
_FIELDS = {
    "actual_output": "response",
    "expected_output": "expected_response",
    "retrieval_context": "contexts",
    "tools_called": "tool_calls",
    "expected_tools": "expected_tool_calls",
}
_DEFAULT_PARAMETERS = "input", "actual_output"


def get_parameters(options: Json) -> list[str]:
    """Return DeepEval's names for the fields that the judge receives."""
    configured = options.get("evaluation_params")
    names = (
        [_resolve_parameter(name) for name in configured] if isinstance(configured, list) else []
    )
    return list(dict.fromkeys(filter(None, names))) or list(_DEFAULT_PARAMETERS)


def get_required_fields(options: Json) -> list[str]:
    """Return the required fields. `context` is excluded: the dataset or the agent may supply it."""
    return [_FIELDS[name] for name in get_parameters(options) if name in _FIELDS]


def validate_options(check: Check, turn: Turn | None) -> Iterator[str]:
    """Yield a message for each invalid option of `check`."""
    options = check.options
    if not _is_text(options.get("criteria")):
        yield "`criteria` must say what the judge is to look for" + (
            f", here or under geval:{check.metric.partition(':')[2]}"
            if check.metric.startswith("deepeval:")
            else ""
        )
    steps = options.get("evaluation_steps") or []
    if not (isinstance(steps, list) and all(map(_is_text, steps))):
        yield "`evaluation_steps` must be a list of texts"
    yield from _validate_parameters(options.get("evaluation_params") or [])
    yield from _validate_rubrics(options.get("rubrics") or [])


def _validate_parameters(names: object) -> Iterator[str]:
    if not isinstance(names, list):
        yield "`evaluation_params` must be a list"
        return
    for name in names:
        if not _resolve_parameter(name):
            similar = difflib.get_close_matches(str(name), _NAMES, n=1)
            hint = f"did you mean {similar[0]!r}?" if similar else f"use {', '.join(PARAMETERS)}"
            yield f"`evaluation_params` has the unknown name {name!r}; {hint}"


def _validate_rubrics(rubrics: object) -> Iterator[str]:
    if not isinstance(rubrics, list) or not all(isinstance(entry, dict) for entry in rubrics):
        yield "`rubrics` must be a list of {score_range, expected_outcome}"
        return
    ranges = []
    for index, rubric in enumerate(rubrics):
        for key in rubric:
            if key not in ("score_range", "expected_outcome"):
                yield f"`rubrics[{index}]` has the unknown key `{key}`"
        match rubric.get("score_range"):
            case [low, high] if type(low) is type(high) is int and 0 <= low <= high <= 10:
                ranges.append((low, high))
            case _:
                yield f"`rubrics[{index}].score_range` must be [low, high], whole and from 0 to 10"
        if not _is_text(rubric.get("expected_outcome")):
            yield f"`rubrics[{index}].expected_outcome` must be text"
    for lower, higher in itertools.pairwise(sorted(ranges)):
        if lower[1] >= higher[0]:
            yield f"the `rubrics` ranges {list(lower)} and {list(higher)} overlap"
    if len(rubrics) == len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        yield "`rubrics` must allow more than one score"


def _resolve_parameter(name: object) -> str | None:
    return _NAMES.get(str(name).strip().lower().replace(" ", "_"))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
