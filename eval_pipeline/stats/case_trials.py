"""The trial outcomes of two evaluations, counted for the confirmation test."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from eval_pipeline.model import Result
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome, group_by_trial
from eval_pipeline.stats.comparison_side import ComparisonSide, ScoreRow
from eval_pipeline.stats.confirmation import CONFIRMATION_TRIAL_COUNT, CaseTrials
from eval_pipeline.stats.pairing import match_agents

type CaseKey = tuple[str, str]  # the later side's agent name, and the case id
type _CheckKeys = frozenset[tuple[str | None, str]]  # turn ids and metric ids


@dataclass(slots=True)
class _CaseOutcomes:
    shared_checks: _CheckKeys
    baseline: Sequence[CaseOutcome]
    later: list[CaseOutcome]  # by repeat, including the confirmation trials

    def count_trials(self) -> CaseTrials:
        counts = [
            side.count(o) for side in (self.baseline, self.later) for o in ("passed", "failed")
        ]
        return CaseTrials._make([*counts, self.later.count("unknown")])


class TrialTally:
    """The outcomes of the shared cases that did not pass throughout, on their shared checks.

    Args:
        before: The baseline.
        after: The later evaluation.
        repeats: The number of repeats that `after` planned.
        agent_names: The agents of `after` to include.
    """

    def __init__(
        self,
        before: ComparisonSide,
        after: ComparisonSide,
        repeats: int,
        agent_names: Collection[str],
    ) -> None:
        self._cases: dict[CaseKey, _CaseOutcomes] = {}
        earlier_names = match_agents(before.agents, after.agents)
        pairs = [(new, old) for new, old in earlier_names.items() if new in agent_names]
        unrun: list[CaseOutcome] = ["unknown"] * (CONFIRMATION_TRIAL_COUNT - repeats)
        interned: dict[_CheckKeys, _CheckKeys] = {}
        for case_id, case in after.cases.items():
            if not (old_case := before.cases.get(case_id)):
                continue
            for agent, old_agent in pairs:
                old = [trial.rows for trial in old_case.trials if trial.agent == old_agent]
                new = [trial.rows for trial in case.trials if trial.agent == agent]
                shared = _get_check_keys(old) & _get_check_keys(new)
                baseline = [_get_shared_outcome(rows, shared) for rows in old]
                later = [_get_shared_outcome(rows, shared) for rows in new]
                is_known = shared and baseline.count("unknown") < len(baseline)
                if is_known and later.count("passed") <= baseline.count("failed"):
                    shared = interned.setdefault(shared, shared)
                    self._cases[agent, case_id] = _CaseOutcomes(shared, baseline, later + unrun)

    def add_results(self, results: Iterable[Result]) -> None:
        """Add the results of confirmation trials. One call has all the results of a trial."""
        for trial, rows in group_by_trial(results).items():
            if case := self._cases.get((trial.agent, trial.case)):
                case.later[trial.repeat - 1] = _get_shared_outcome(rows, case.shared_checks)

    def iter_cases(self) -> Iterator[tuple[CaseKey, CaseTrials]]:
        return ((key, case.count_trials()) for key, case in self._cases.items())

    def get_outcome(self, key: CaseKey, repeat: int) -> CaseOutcome:
        """Return the later side's outcome of a case from `iter_cases`. Repeats count from 1."""
        return self._cases[key].later[repeat - 1]


def _get_check_keys(trials: Iterable[Sequence[ScoreRow]]) -> _CheckKeys:
    return frozenset([(row.turn, row.metric) for rows in trials for row in rows])


def _get_shared_outcome(rows: Sequence[ScoreRow | Result], shared: _CheckKeys) -> CaseOutcome:
    selected = [row for row in rows if row.unusable_reply or (row.turn, row.metric) in shared]
    return get_case_outcome(cast("Sequence[Result]", selected))
