"""Counts an evaluation's human labels, and derives the corrected pass rate from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eval_pipeline.model import Result
from eval_pipeline.model.labels import CorrectedRate, LabelSummary
from eval_pipeline.model.verdict import group_by_trial
from eval_pipeline.stats.correction import Stratum, estimate_pass_rate
from eval_pipeline.stats.random_sample import RandomSample, depends_on_judge
from eval_pipeline.store import Record


class _SampledTrial(NamedTuple):
    judge_passed: bool
    label_passed: bool | None  # None: its labels do not decide its outcome


class LabelAccumulator:
    """Takes results with their labels applied. `sample_size` is 0 if there is no random sample."""

    def __init__(self, record: Record, sample_size: int) -> None:
        self._repeats, self._sample_size = record.suite.repeats, sample_size
        self._sample = RandomSample[_SampledTrial](record.id, sample_size)
        self._label_count = 0
        self._change_counts: Counter[str] = Counter()  # by the new status
        # By agent, then by whether the trial depends on a judge and whether it passed unlabelled.
        self._trial_counts: dict[str, Counter[tuple[bool, bool]]] = defaultdict(Counter)

    def add_results(self, results: Sequence[Result]) -> None:
        """Add `results`. All results of a trial must be added in one call."""
        for result in results:
            if judged := result.judge_result:
                self._label_count += 1
                self._change_counts[result.status] += result.status != judged.status
        for trial, trial_results in group_by_trial(results).items() if self._sample_size else ():
            judge_passed = all(r.judge_status == "PASS" for r in trial_results)
            self._trial_counts[trial.agent][depends_on_judge(trial_results), judge_passed] += 1
            sampled = _SampledTrial(judge_passed, _get_labeled_outcome(trial_results))
            self._sample.add_trial(trial_results, sampled)

    def build_summary(self) -> LabelSummary | None:
        """Return None if no result has a label. Only a complete sample gives a corrected rate."""
        if not self._label_count:
            return None
        corrected = tuple(
            self._estimate_rate(agent, trials)
            for agent, trials in self._sample.iter_agents()
            if all(trial.label_passed is not None for trial in trials)
        )
        changes = self._change_counts
        return LabelSummary(self._label_count, changes["PASS"], changes["FAIL"], corrected)

    def describe_incomplete_samples(self) -> list[str]:
        """Return a note for each agent whose random sample has a case without labels."""
        return [
            f"no corrected pass rate for {agent}: {missing_count} of the {len(trials)} cases of "
            "the random sample lack a label, and omitting them would bias it"
            for agent, trials in self._sample.iter_agents()
            if (missing_count := sum(trial.label_passed is None for trial in trials))
        ]

    def _estimate_rate(self, agent: str, trials: Sequence[_SampledTrial]) -> CorrectedRate:
        counts, sample_counts = self._trial_counts[agent], Counter(trials)
        strata = [
            Stratum(
                count / self._repeats,
                passed,
                (
                    sample_counts[_SampledTrial(passed, True)],
                    sample_counts[_SampledTrial(passed, False)],
                )
                if is_judged
                else None,
            )
            for (is_judged, passed), count in sorted(counts.items())
        ]
        judged_rate = (counts[True, True] + counts[False, True]) / counts.total()
        return CorrectedRate(agent, len(trials), judged_rate, *estimate_pass_rate(strata))


def _get_labeled_outcome(results: Iterable[Result]) -> bool | None:
    """Return False if a label fails the trial, True if labels pass every judged result."""
    labels = {r.status if r.judge_result else None for r in results if r.judgements}
    if "FAIL" in labels:
        return False
    return None if None in labels else True
