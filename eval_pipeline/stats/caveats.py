"""Describes the differences between two evaluations that weaken their comparison."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse

from eval_pipeline.stats.comparison_side import (
    ComparisonSide,
)
from eval_pipeline.stats.formatting import format_count, format_name_list


def iter_caveats(before: ComparisonSide, after: ComparisonSide) -> Iterator[str]:
    """Yield a message for each difference in agents, cases, metrics, judges, labels or repeats."""
    yield from (f"in {side.name}, {side.labels}" for side in (before, after) if side.labels)
    if len(before.agents) > 1 or len(after.agents) > 1:
        yield from _describe_unmatched("agent", before.agents, after.agents)
    yield from _describe_unmatched(
        "case", before.list_ids_missing_from(after), after.list_ids_missing_from(before)
    )
    yield from _describe_unmatched("metric", [*before.metrics], [*after.metrics])
    changed_cases, changed_checks = [], set()
    for case_id, new in after.cases.items():
        if old := before.cases.get(case_id):
            changed_checks.update(_find_changed_keys(old.get_thresholds(), new.get_thresholds()))
            hashes = old.question_hash, new.question_hash
            if None in hashes:
                hashes = old.text_hash, new.text_hash
            if None not in hashes and hashes[0] != hashes[1]:
                changed_cases.append(case_id)
            if (old.checks, old.option_hashes) != (new.checks, new.option_hashes):
                changed_checks.update(
                    _find_changed_keys(old.get_option_hashes(), new.get_option_hashes())
                )
    if changed_cases:
        names = format_name_list(changed_cases)
        yield f"the queries or expectations of these cases differ: {names}"
    if metrics := sorted({metric for _, metric in changed_checks}):
        yield f"the thresholds or options of these metrics differ: {format_name_list(metrics)}"
    if before.judges and after.judges:
        if before.judges.keys() != after.judges.keys():
            yield f"the judges differ: {', '.join(before.judges)}, then {', '.join(after.judges)}"
        elif before.judges != after.judges or before.strategy != after.strategy:
            yield "the judges' settings or strategy differ"
    repeats = before.repeat_count, after.repeat_count
    if repeats[0] != repeats[1]:
        yield (
            f"the repeats differ ({repeats[0]}, then {repeats[1]}); "
            f"only the first {min(repeats)} of each case can be compared"
        )
    for side_name, side in (("earlier", before), ("later", after)):
        if side.unknown_count:
            count = format_count(side.unknown_count, "case")
            yield f"{count} with unknown outcomes in the {side_name} run"


def _describe_unmatched(noun: str, before: Sequence[str], after: Sequence[str]) -> Iterator[str]:
    for side_name, names, other_names in (("earlier", before, after), ("later", after, before)):
        if unmatched := list(filterfalse(set(other_names).__contains__, names)):
            count = format_count(len(unmatched), noun)
            yield f"{count} only in the {side_name} run, left out: {format_name_list(unmatched)}"


def _find_changed_keys[K](before: Mapping[K, object], after: Mapping[K, object]) -> list[K]:
    return [key for key, value in after.items() if before.get(key, value) != value]
