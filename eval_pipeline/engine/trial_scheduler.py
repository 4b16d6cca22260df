"""Choosing which trials to run, in what order and how many at once."""

import asyncio
from collections.abc import Callable, Iterable, Sequence, Set
from functools import cached_property

from eval_pipeline.analysis.simulation_cost import iter_conversation_costs
from eval_pipeline.engine.metric_scheduler import MetricScheduler
from eval_pipeline.engine.planner import PlannedTrial
from eval_pipeline.engine.stage_context import StageContext, StageSession
from eval_pipeline.engine.trial_runner import run_trial
from eval_pipeline.model import Agent, Case, Failure, Suite, Trial
from eval_pipeline.model.stop_reason import StopReason
from eval_pipeline.model.suite import DEFAULT_CONCURRENCY, RECORDED_DRIVER
from eval_pipeline.store.work_log import WorkLog
from eval_pipeline.transport.errors import Stopped
from eval_pipeline.transport.prices import load_price_list

DEFAULT_TIMED_CONCURRENCY = 4
RECORDED_TRIALS_PER_STOP_CHECK = 500


async def run_and_score_trials(
    session: StageSession, suite: Suite, work_log: WorkLog, trials: Sequence[PlannedTrial]
) -> None:
    """Run and score `trials` of `suite` apart from the stage's progress and stop reason."""
    context = StageContext(session.detach_progress(), suite, work_log)
    with work_log.journal.flush_in_background():
        async with MetricScheduler(context).start_workers() as metric_scheduler:
            await TrialScheduler(context, metric_scheduler, trials).run_all(score=True)


class TrialScheduler:
    """Runs a chunk's `pending` trials until they are finished or the session has a stop reason.

    `case_offset` is the index of the chunk's first case in the whole suite.
    """

    def __init__(
        self,
        context: StageContext,
        metric_scheduler: MetricScheduler,
        pending: Sequence[PlannedTrial],
        case_offset: int = 0,
    ) -> None:
        self._context, self._metric_scheduler, self._pending = context, metric_scheduler, pending
        self._suite, self._work_log = context.suite, context.work_log
        self._session, self._calls = context.session, context.session.calls
        self._case_offset = case_offset
        self._case_indexes = {case.id: index for index, case in enumerate(self._suite.cases)}
        # Created before any call, since importing its client would add to a measured latency.
        is_simulated = self._suite.summary.has_simulations and any(
            c.simulation for *_, c in pending
        )
        self._simulator = self._session.get_simulator() if is_simulated else None
        if self._suite.is_timed and any(map(_is_timed, pending)):
            load_price_list()  # loading it later would add to a measured latency

    async def run_all(
        self,
        *,
        score: bool,
        excluded: Set[Trial] = frozenset(),
        on_started: Callable[[], None] = lambda: None,
    ) -> None:
        """Run every pending trial.

        Args:
            score: Also submit every transcript for scoring, except those of `excluded`.
            excluded: Trials that are not pending here, and whose stored transcripts are skipped.
            on_started: Called, at least once, when only scripted trials are left to start.
        """
        untimed = await self._run_timed_trials(self._pending)
        if score:
            self._metric_scheduler.preload_metrics()
        await self._run_recorded_trials(list(filter(_is_instant, untimed)))
        remaining = [planned for planned in untimed if not _is_instant(planned)]
        if score:
            await self._metric_scheduler.submit_stored({t for t, _, _ in remaining} | excluded)
        await self._run_trials(remaining, DEFAULT_CONCURRENCY, score, on_started)
        on_started()

    async def run_round(self, trials: Sequence[Trial]) -> None:
        """Run those of `trials` that are pending, and wait until all are scored."""
        pending = self._pending_by_trial
        untimed = await self._run_timed_trials([pending.pop(t) for t in trials if t in pending])
        untimed_trials = {trial for trial, _, _ in untimed}
        self.submit_stored(trial for trial in trials if trial not in untimed_trials)
        await self._run_trials(untimed, DEFAULT_CONCURRENCY, score=True)
        await self._metric_scheduler.wait_until_idle()

    def submit_stored(self, trials: Iterable[Trial]) -> None:
        """Submit the stored transcripts of `trials` for scoring."""
        for trial in trials:
            if transcript := self._work_log.get_transcript(trial):
                case = self._suite.cases[self._case_indexes[trial.case]]
                self._metric_scheduler.submit_transcript(case, transcript)

    @cached_property
    def _pending_by_trial(self) -> dict[Trial, PlannedTrial]:
        return {planned[0]: planned for planned in self._pending}

    async def _run_timed_trials(self, trials: Sequence[PlannedTrial]) -> list[PlannedTrial]:
        """Run the trials that have a latency limit, with no other load. Return the others."""
        timed: list[PlannedTrial] = []
        untimed: list[PlannedTrial] = []
        for planned in trials:
            (timed if _is_timed(planned) else untimed).append(planned)
        await self._run_trials(timed, DEFAULT_TIMED_CONCURRENCY, score=False)
        return untimed

    async def _run_recorded_trials(self, trials: Sequence[PlannedTrial]) -> None:
        for index, planned in enumerate(trials):
            if index % RECORDED_TRIALS_PER_STOP_CHECK == 0 and not await self._wait_for_store():
                return
            await self._run_trial(*planned, score=False)

    async def _run_trials(
        self,
        trials: Sequence[PlannedTrial],
        default_concurrency: int,
        score: bool,
        on_started: Callable[[], None] = lambda: None,
    ) -> None:
        """Trials with scripts run last and by default serially, as they share one environment."""
        unscripted = [planned for planned in trials if not has_scripts(planned)]
        await self._run_worker_group(unscripted, default_concurrency, score, on_started)
        await self._run_worker_group(list(filter(has_scripts, trials)), 1, score)

    async def _run_worker_group(
        self,
        trials: Sequence[PlannedTrial],
        default_concurrency: int,
        score: bool,
        on_started: Callable[[], None] = lambda: None,
    ) -> None:
        queue = iter(trials)

        async def run_worker() -> None:
            for trial, agent, case in queue:
                bounds = iter_conversation_costs(
                    self._calls.prices, agent, case, self._session.simulator_model
                )
                async with (
                    self._session.conversation_slots,
                    self._calls.budget.reserve_conversation(bounds, agent.name),
                ):
                    if not await self._wait_for_store():
                        return
                    await self._run_trial(trial, agent, case, score)
            on_started()

        concurrency = self._suite.controls.concurrency or default_concurrency
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(trials))):
                workers.create_task(run_worker())

    async def _run_trial(self, trial: Trial, agent: Agent, case: Case, score: bool) -> None:
        case_index = self._case_offset + self._case_indexes[case.id]
        score_turn = self._metric_scheduler.score_turn
        previous = self._work_log.get_transcript(trial)
        transcript = await run_trial(
            trial, agent, case, case_index, self._calls, score_turn, self._simulator, previous
        )
        self._work_log.add_row(transcript)
        if score:
            self._metric_scheduler.submit_transcript(case, transcript)
        if transcript.failure:
            self._update_stop_reason(agent, transcript.failure)
        self._session.add_progress(1)

    def _update_stop_reason(self, agent: Agent, failure: Failure) -> None:
        """Stop if the agent's circuit is open or its call was not made. The first reason stays."""
        current, was_attempted = self._session.trial_stop_reason, failure.kind != "Stopped"
        if message := agent.endpoint and self._calls.get_client(agent.endpoint).open_reason:
            # A cancelled trial can finish before the one whose failure opened the circuit.
            if current in (None, StopReason("circuit_open", message)):
                failure_kind = failure.kind if was_attempted else None
                self._session.trial_stop_reason = StopReason("circuit_open", message, failure_kind)
        elif not current and not was_attempted:
            self._session.trial_stop_reason = StopReason("other", failure.message)

    async def _wait_for_store(self) -> bool:
        """Wait until the work log is writable, then return whether another trial may start."""
        await asyncio.sleep(0)  # recorded trials never suspend, and must still be cancellable
        try:
            await self._context.wait_until_writable()
        except Stopped as error:
            self._session.trial_stop_reason = self._session.trial_stop_reason or StopReason(
                "other", error.failure.message
            )
        return not self._session.stop_reason


def _is_timed(planned: PlannedTrial) -> bool:
    _, agent, case = planned
    return agent.driver != RECORDED_DRIVER and case.is_timed


def _is_instant(planned: PlannedTrial) -> bool:
    """Return whether the trial calls no agent, and no judge between its turns."""
    _, agent, case = planned
    return agent.driver == RECORDED_DRIVER and not case.skip_on_failure


def has_scripts(planned: PlannedTrial) -> bool:
    """Return whether the trial runs a setup, cleanup or verify script."""
    _, agent, case = planned
    return agent.driver != RECORDED_DRIVER and case.has_scripts
