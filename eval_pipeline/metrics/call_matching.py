"""Pairs expected tool calls with actual ones, each call at most once."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence

import msgspec

from eval_pipeline.metrics.json_values import MAX_DEPTH, Difference, get_pattern, iter_differences
from eval_pipeline.metrics.patterns import Matcher
from eval_pipeline.model import Json, ToolCall

MAX_SCANNED_CALLS = 32


class CallMatcher:
    """Matches `{name, arguments}` mappings with the successful calls among `calls`.

    Its methods raise MetricError once their pattern searches together exceed the timeout.
    """

    def __init__(self, expected_calls: Sequence[Json], calls: Sequence[ToolCall]) -> None:
        self._expected_calls, self._calls, self._matcher = expected_calls, calls, Matcher()
        self._is_indexed = len(calls) > MAX_SCANNED_CALLS
        # Call indexes by name and, if `_is_indexed`, by the path and value of each scalar argument.
        self._indexes: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            if call.error is None:
                for key in self._iter_keys(call.name, call.arguments):
                    self._indexes[key].append(index)

    def list_differences(self, expected: Json, call: ToolCall) -> list[Difference]:
        """Return the listed arguments of `expected` that differ in `call`."""
        return list(iter_differences(expected.get("arguments", {}), call.arguments, self._matcher))

    def match_in_order(self) -> list[int]:
        """Return the call index for each expected call, up to the first with no later match."""
        matched: list[int] = []
        start = 0
        for expected in self._expected_calls:
            indexes = range(start, len(self._calls))
            index = next((i for i in indexes if self._is_match(expected, self._calls[i])), None)
            if index is None:
                break
            matched.append(index)
            start = index + 1
        return matched

    def match_in_any_order(self) -> dict[int, int]:
        """Return a maximum matching, as the index of the expected call by call index."""
        # Identical expected calls form one group, whose candidates are computed once.
        groups: defaultdict[bytes, list[int]] = defaultdict(list)
        for index, expected in enumerate(self._expected_calls):
            groups[msgspec.json.encode(expected)].append(index)
        members = list(groups.values())
        candidates = [self._find_candidates(self._expected_calls[group[0]]) for group in members]
        owners: dict[int, int] = {}
        for group, indexes in enumerate(members):
            free_indexes = [index for index in candidates[group] if index not in owners]
            owners.update(dict.fromkeys(free_indexes[: len(indexes)], group))
            for _ in indexes[len(free_indexes) :]:
                if not _augment_matching(group, candidates, owners):
                    break
        unassigned = list(map(iter, members))
        return {index: next(unassigned[group]) for index, group in sorted(owners.items())}

    def _find_candidates(self, expected: Json) -> list[int]:
        keys = self._iter_keys(expected["name"], expected.get("arguments"))
        indexes = min((self._indexes.get(key, []) for key in keys), key=len)
        return [index for index in indexes if self._is_match(expected, self._calls[index])]

    def _is_match(self, expected: Json, call: ToolCall) -> bool:
        if call.name != expected["name"] or call.error is not None:
            return False
        differences = iter_differences(expected.get("arguments", {}), call.arguments, self._matcher)
        return next(differences, None) is None

    def _iter_keys(self, name: str, arguments: object) -> Iterator[Hashable]:
        """Yield the index keys of a call. A call that matches has all of the expected one's."""
        yield name
        pending: list[tuple[tuple[object, ...], object]] = [((name,), arguments)]
        while self._is_indexed and pending:
            path, value = pending.pop()
            if isinstance(value, str | int | float):
                yield path, value
            elif len(path) <= MAX_DEPTH and isinstance(value, list | tuple):
                pending += (((*path, index), item) for index, item in enumerate(value))
            elif len(path) <= MAX_DEPTH and isinstance(value, dict):
                if len(path) == 1 or get_pattern(value) is None:
                    pending += (((*path, key), item) for key, item in value.items())


def _augment_matching(root: int, candidates: list[list[int]], owners: dict[int, int]) -> bool:
    """Give group `root` one more call in `owners`, by a breadth-first search for a free call."""
    parents: dict[int, tuple[int, int] | None] = {root: None}
    queue = deque([root])
    while queue:
        group = queue.popleft()
        for index in candidates[group]:
            if index not in owners:
                edge: tuple[int, int] | None = group, index
                while edge:
                    owners[edge[1]] = edge[0]
                    edge = parents[edge[0]]
                return True
            if owners[index] not in parents:
                parents[owners[index]] = group, index
                queue.append(owners[index])
    return False
