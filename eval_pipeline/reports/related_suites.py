"""Explain why a suite has no earlier evaluation, if its cases were run under another name."""

import shlex
from collections.abc import Iterator

from eval_pipeline.model import Suite
from eval_pipeline.model.evaluation import RERUN_SUFFIX
from eval_pipeline.store import Record
from eval_pipeline.store.layout import encode_path_segment, get_suite_prefix
from eval_pipeline.store.record import load_record

MAX_CANDIDATE_SUITES, MAX_CANDIDATE_EVALUATIONS = 5, 3


def explain_missing_history(record: Record) -> str | None:
    """Return a note that names the latest evaluation of the same cases with another agent.

    Args:
        record: The first evaluation of its suite.

    Returns:
        None if there is no such evaluation among the suites with the most similar names.

    Raises:
        StoreError: A candidate cannot be read.
    """
    header = record.evaluation
    if header.platform or header.suite.endswith(RERUN_SUFFIX):  # not named after an agent
        return None
    for earlier in sorted(_iter_candidates(record), key=lambda other: other.id, reverse=True):
        is_other_agent = _list_agent_sources(earlier.suite) != _list_agent_sources(record.suite)
        if is_other_agent and _has_shared_cases(earlier.suite, record.suite):
            name = earlier.evaluation.suite
            return (
                f"the agent has another file name, function or URL than in suite {name}, so its "
                f"results are stored as a new suite. Add --baseline {earlier.id} to compare with "
                f"that suite, or --name {shlex.quote(name)} to continue its history"
            )
    return None


def _iter_candidates(record: Record) -> Iterator[Record]:
    """Yield the latest full evaluation of each suite whose name is similar to that of `record`."""
    files, own_segment = record.files, encode_path_segment(record.evaluation.suite)
    parent_prefix = get_suite_prefix(None, own_segment).rpartition("/")[0]
    stem = own_segment.partition("-")[0]  # a default name starts with the path of the cases
    segments = [
        segment
        for segment in files.list_names(parent_prefix)
        if segment != own_segment
        and segment.partition("-")[0] == stem
        and not segment.endswith(RERUN_SUFFIX)
    ]
    own_parts = set(own_segment.split("-"))
    segments.sort(key=lambda segment: len(own_parts.symmetric_difference(segment.split("-"))))
    for segment in segments[:MAX_CANDIDATE_SUITES]:
        ids = [id for id in files.list_names(f"{parent_prefix}/{segment}") if id < record.id]
        for id in reversed(ids[-MAX_CANDIDATE_EVALUATIONS:]):
            if (earlier := load_record(files, id)) and (verdict := earlier.verdict):
                if not verdict.estimate and verdict.cases.unknown < verdict.cases.total:
                    yield earlier
                    break


def _list_agent_sources(suite: Suite) -> list[object]:
    return [
        (agent.name, agent.settings.get("function"), agent.endpoint and agent.endpoint.url)
        for agent in suite.agents
    ]


def _has_shared_cases(earlier: Suite, suite: Suite) -> bool:
    """Return whether most cases in the first chunk of `suite` have the same id and first query."""
    earlier_keys, keys = (
        {(case.id, case.turns[0].query) for case in each.get_chunk(0).cases if case.turns}
        for each in (earlier, suite)
    )
    return 2 * len(keys & earlier_keys) > len(keys)
