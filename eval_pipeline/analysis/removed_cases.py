"""The effect on the verdict of failing cases that were deleted since the baseline."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from msgspec.structs import replace

from eval_pipeline.model import Counts, Suite, Verdict
from eval_pipeline.model.statistics import Comparison
from eval_pipeline.stats.comparison_side import ComparisonSide
from eval_pipeline.stats.formatting import format_count, format_name_list
from eval_pipeline.stats.pairing import match_agents


def apply_removed_cases(
    comparison: Comparison, baseline: ComparisonSide, verdict: Verdict, suite: Suite
) -> Comparison:
    """Return `comparison`, made doubtful if `verdict` passes only because cases were deleted.

    A filter such as `--tags` selects cases on purpose, so a run is exempt if its filters omit
    enough cases to account for every missing one that was failing.
    """
    is_open = verdict.outcome == "passed" and comparison.finding != "worse"
    is_filtered = suite.omissions.case_count >= len(comparison.removed_failing)
    if not (is_open and comparison.removed_failing) or is_filtered:
        return comparison
    if not (reason := next(_iter_objections(comparison, baseline, verdict, suite), None)):
        return comparison
    reason += "; to accept the removal, run without --baseline"
    return replace(comparison, finding="inconclusive", reason=reason, doubtful=True)


def _iter_objections(
    comparison: Comparison, baseline: ComparisonSide, verdict: Verdict, suite: Suite
) -> Iterator[str]:
    """Yield each requirement that `verdict` would miss if the removed cases kept their results."""
    if ids := [id for id in comparison.removed_failing if baseline.cases[id].is_required]:
        subject = format_count(len(ids), "failing required case")
        yield f"this run lacks {subject} ({format_name_list(ids)})"
    earlier_names = match_agents(baseline.agents, [agent.agent for agent in verdict.agents])

    def compute_score(agent: str, counts: Counts, case_ids: Iterable[str]) -> Fraction:
        passed, total = Fraction(counts.passed), counts.total
        for case_id in case_ids if agent in earlier_names else ():
            earlier = Counts.from_outcomes(baseline.list_outcomes(case_id, earlier_names[agent]))
            if known_count := earlier.passed + earlier.failed:
                passed += Fraction(earlier.passed * suite.repeats, known_count)
                total += suite.repeats
        return passed / total if total else Fraction(1)

    subject = format_count(len(comparison.removed_failing), "failing case")
    prefix = f"this run lacks {subject}, and with the removed cases' earlier results"
    scores = (compute_score(each.agent, each.cases, comparison.removed) for each in verdict.agents)
    if (score := min(scores, default=1)) < Fraction(suite.threshold):
        yield f"{prefix} the score is {float(score):.4f}"
    for tag in verdict.tags:
        tagged_ids = (id for id in comparison.removed if tag.tag in baseline.cases[id].tags)
        score = compute_score(tag.agent, Counts(tag.passed, tag.failed, tag.unknown), tagged_ids)
        if score < Fraction(tag.threshold):
            yield (
                f"{prefix} the tag {tag.tag} scores {float(score):.4f}, "
                f"short of its threshold {tag.threshold}"
            )
