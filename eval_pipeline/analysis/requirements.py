"""The effect of required cases and tag thresholds on the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from eval_pipeline.formats.validation import format_suggestion
from eval_pipeline.model import Case, Counts, Suite, Verdict
from eval_pipeline.model.requirements import RequiredCases, TagScore
from eval_pipeline.model.verdict import CaseOutcome, Outcome, restrict_outcome
from eval_pipeline.stats.formatting import format_count, format_name_list
from eval_pipeline.stats.summaries import Outcomes


def has_requirement(suite: Suite, case: Case) -> bool:
    """Return whether `case` is required, or has a tag with a threshold in `suite`."""
    return case.required or not suite.tag_thresholds.keys().isdisjoint(case.tags)


def validate_tag_thresholds(suite: Suite) -> Iterator[str]:
    """Yield an error for each tag that has a threshold and no case with a check."""
    if not suite.tag_thresholds:
        return
    known_tags = {tag for case in suite.cases if case.is_planned for tag in case.tags}
    for tag in suite.tag_thresholds:
        if tag in known_tags:
            continue
        if tag in suite.omissions.tag_counts:
            yield f"tag threshold: the filters omit every case that has the tag {tag!r}"
            continue
        names = sorted(known_tags)
        available = f"the tags are {format_name_list(names)}" if names else "the suite has no tags"
        yield (
            f"tag threshold: no case with a check has the tag {tag!r}; "
            f"{available}{format_suggestion(tag, names)}"
        )


class RequirementAccumulator:
    """Collects the ids of the cases that have a requirement, chunk by chunk."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._required_ids: list[str] = []
        self._ids_by_tag: dict[str, list[str]] = {tag: [] for tag in suite.tag_thresholds}
        self._omitted_counts = Counter(suite.omissions.tag_counts)

    def add_cases(self, cases: Sequence[Case]) -> None:
        self._required_ids += [case.id for case in cases if case.required]
        for case in cases if self._ids_by_tag else ():
            for tag in self._ids_by_tag.keys() & case.tags:
                self._ids_by_tag[tag].append(case.id)
                if self._suite.omissions.has_omitted_checks and not case.is_planned:
                    self._omitted_counts[tag] += 1

    def apply_requirements(self, verdict: Verdict, outcomes: Mapping[str, Outcomes]) -> Verdict:
        """Return `verdict` with the requirements' results. Its outcome can only become stricter.

        `outcomes` has the outcomes of each case's repeats, by agent and case id.
        """
        required_ids = self._group_required_ids(outcomes)
        tags = tuple(self._iter_tag_scores(outcomes))
        if count := sum(map(len, required_ids.values())):
            unknown_ids = (id for kind in _UNKNOWN_CAUSES for id in required_ids[kind])
            required = RequiredCases(count, tuple(required_ids["failed"]), tuple(unknown_ids))
            verdict = replace(verdict, required=required)
        verdict = replace(verdict, tags=tags)
        objections: list[tuple[Outcome, str]] = []
        if ids := required_ids["failed"]:
            objections.append(("failed", _describe_required(ids, "failed")))
        objections += [
            (tag.outcome, _describe_tag(tag, len(outcomes) > 1, self._omitted_counts[tag.tag]))
            for tag in tags
            if tag.outcome != "passed"
        ]
        objections += [
            ("inconclusive", _describe_required(ids, cause))
            for kind, cause in _UNKNOWN_CAUSES.items()
            if (ids := required_ids[kind])
        ]
        if verdict.outcome == "failed" or any(outcome == "failed" for outcome, _ in objections):
            objections = [objection for objection in objections if objection[0] == "failed"]
        if not objections:
            return verdict
        return restrict_outcome(verdict, objections[0][0], "; ".join(r for _, r in objections))

    def _group_required_ids(self, outcomes: Mapping[str, Outcomes]) -> dict[str, list[str]]:
        """Return the required ids under `passed`, `failed` and the keys of `_UNKNOWN_CAUSES`."""
        omissions = self._suite.omissions
        grouped = defaultdict(list, omitted=list(omissions.required_ids))
        for case_id in self._required_ids:
            found = {outcome for cases in outcomes.values() for outcome in cases.get(case_id, ())}
            if "failed" in found:
                kind = "failed"
            elif omissions.has_omitted_checks:
                kind = "filtered"
            else:
                kind = "unknown" if "unknown" in found else "passed" if found else "unplanned"
            grouped[kind].append(case_id)
        return grouped

    def _iter_tag_scores(self, outcomes: Mapping[str, Outcomes]) -> Iterator[TagScore]:
        for tag, threshold in self._suite.tag_thresholds.items():
            omitted: list[CaseOutcome] = ["unknown"] * self._omitted_counts[tag]
            for agent, cases in outcomes.items():
                found = [outcome for id in self._ids_by_tag[tag] for outcome in cases.get(id, ())]
                counts = Counts.from_outcomes(found + omitted * self._suite.repeats)
                if not counts.total:
                    continue
                outcome: Outcome = "inconclusive"
                if counts.best_possible < Fraction(threshold):
                    outcome = "failed"
                elif counts.score >= Fraction(threshold):
                    outcome = "passed"
                totals = counts.passed, counts.failed, counts.unknown
                yield TagScore(tag, agent, threshold, outcome, float(counts.score), *totals)


_UNKNOWN_CAUSES = {
    "unknown": "did not get a result",
    "unplanned": "had no check",
    "omitted": "did not run, because of a filter or `skip`",
    "filtered": "ran with --metrics, which omits checks",
}


def _describe_required(ids: Sequence[str], predicate: str) -> str:
    return f"{format_count(len(ids), 'required case')} {predicate}: {format_name_list(ids)}"


def _describe_tag(tag: TagScore, with_agent: bool, omitted_count: int) -> str:
    subject = f"the tag {tag.tag}" + (f" on {tag.agent}" if with_agent else "")
    counts = f"{subject} passed {tag.passed} of {tag.passed + tag.failed + tag.unknown}"
    if tag.outcome == "failed":
        return f"{counts}, short of its threshold {tag.threshold}"
    omitted = f" (a filter omits {format_count(omitted_count, 'case')})" if omitted_count else ""
    return f"{counts} with {tag.unknown} unknown{omitted}, and its threshold is {tag.threshold}"
