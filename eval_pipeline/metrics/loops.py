"""`custom:loop_eval`: the agent neither repeats a tool call nor nests calls too deeply."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from eval_pipeline.metrics.registry import MetricError, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Json, Reply, Score, ToolCall, Turn
from eval_pipeline.model.events import ToolCalls, UserMessage

DEFAULT_LIMITS = {"exact_loop_threshold": 3, "soft_loop_threshold": 3, "max_recursive_depth": 10}


class _Violation(NamedTuple):
    length: int
    limit: int
    description: str

    @property
    def score(self) -> float:
        return round(max(0.0, 1 - (self.length - self.limit + 1) / self.limit), 4)


def _validate_options(check: Check, _: Turn | None) -> Iterator[str]:
    for name in DEFAULT_LIMITS:
        if type(value := check.options.get(name, 1)) is not int or value < 1:
            yield f"`{name}` must be a whole number above 0, not {value!r}"


def _find_warnings(check: Check, _: Turn | None) -> Iterator[str]:
    if check.threshold is None:
        yield "a short loop passes the default threshold; set `threshold: 1` to fail every loop"


@metric(
    "custom:loop_eval",
    level="either",
    needs=("tool_calls",),
    validate=_validate_options,
    warn=_find_warnings,
)
def score_loops(sample: Sample) -> Score:
    """Score the worst loop. Calls that answer different user messages are not consecutive."""
    limits = DEFAULT_LIMITS | sample.options
    violations, call_count = [], 0
    for turn, reply in sample.exchanges:
        if reply.tool_calls is None:
            raise MetricError(f"the reply to turn {turn.id} does not report its tool calls")
        prefix = f"turn {turn.id}: " if sample.index is None else ""
        for calls in _split_calls(reply):
            call_count += len(calls)
            violations += [(prefix, violation) for violation in _find_violations(calls, limits)]
    if not violations:
        return Score(1, f"no loop in {call_count} tool call{'s' * (call_count != 1)}")
    reason = "; ".join(f"{prefix}{v.description} (threshold {v.limit})" for prefix, v in violations)
    return Score(min(violation.score for _, violation in violations), reason)


def _split_calls(reply: Reply) -> list[list[ToolCall]]:
    """Return the calls that follow each user message."""
    groups: list[list[ToolCall]] = [[]]
    for event in reply.events or map(ToolCalls, reply.tool_calls or ()):
        if isinstance(event, UserMessage):
            groups.append([])
        elif isinstance(event, ToolCalls):
            groups[-1] += event.calls
    return list(filter(None, groups))


def _find_violations(calls: Sequence[ToolCall], limits: Json) -> Iterator[_Violation]:
    exact = _find_longest_run(
        calls, lambda call: (call.name, json.dumps(call.arguments, sort_keys=True, default=str))
    )
    soft = _find_longest_run(calls, lambda call: call.name)
    candidates = [(exact, "exact_loop_threshold", " with the same arguments")]
    if soft != exact:
        candidates.append((soft, "soft_loop_threshold", ""))
    for indexes, option, qualifier in candidates:
        if len(indexes) >= limits[option]:
            name, start = calls[indexes.start].name, indexes.start + 1
            text = f"called {name} {len(indexes)} times in a row{qualifier}, from call {start}"
            yield _Violation(len(indexes), limits[option], text)
    if (depth := _compute_max_depth(calls)) > limits["max_recursive_depth"]:
        yield _Violation(depth, limits["max_recursive_depth"], f"nested calls {depth} deep")


def _find_longest_run(calls: Sequence[ToolCall], get_key: Callable[[ToolCall], object]) -> range:
    """Return the indexes of the first of the longest runs of calls with equal keys."""
    longest = current = range(0)
    for _, group in groupby(calls, get_key):
        current = range(current.stop, current.stop + len(list(group)))
        longest = max(longest, current, key=len)
    return longest


def _compute_max_depth(calls: Sequence[ToolCall]) -> int:
    """Return the length of the longest parent chain. A call that closes a cycle counts twice."""
    parent_ids = {call.id: call.parent_id for call in calls if call.id}
    depths: dict[str | None, int] = {}
    for start_id in parent_ids:
        path: dict[str, int] = {}  # each call's index in the chain from `start_id` upward
        call_id: str | None = start_id
        while call_id in parent_ids and call_id not in depths and call_id not in path:
            path[call_id], call_id = len(path), parent_ids[call_id]
        cycle_start = path.get(call_id or "", len(path))
        base_depth = 1 if call_id in path else depths.get(call_id, 0)
        depths |= {id: base_depth + len(path) - min(n, cycle_start) for id, n in path.items()}
    return max(depths.get(call.id) or depths.get(call.parent_id, 0) + 1 for call in calls)
