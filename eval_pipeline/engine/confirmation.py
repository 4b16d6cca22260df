"""Running further trials of the cases that may have regressed from the baseline.

These confirmation trials have their own work log in each chunk, so they never change a score.
"""

import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.analysis.baseline_gate import load_baseline_side
from eval_pipeline.analysis.regressions import list_confirmable_agents
from eval_pipeline.analysis.side_loading import load_comparison_side
from eval_pipeline.engine.agent_sources import find_changed_sources, track_sources
from eval_pipeline.engine.confirmation_log import compute_confirmation_results
from eval_pipeline.engine.metric_executor import MetricExecutor
from eval_pipeline.engine.metric_scheduler import MetricScheduler
from eval_pipeline.engine.stage_context import StageContext, StageSession, open_stage
from eval_pipeline.engine.trial_scheduler import TrialScheduler
from eval_pipeline.engine.verdict import compute_verdict
from eval_pipeline.model import Result, Trial
from eval_pipeline.model.stop_reason import INTERRUPTED
from eval_pipeline.stats.case_trials import CaseKey, TrialTally
from eval_pipeline.stats.confirmation import CONFIRMATION_TRIAL_COUNT, compute_p_value_bounds
from eval_pipeline.store import ChunkRecord, Record

log = logging.getLogger(__name__)


def needs_confirmation(record: Record) -> bool:
    """Return whether confirmation trials could matter to `record`, whose results are stored.

    They cannot if it has already failed, has stopped early or has no suspected regression.
    """
    suite = record.suite
    if not list_confirmable_agents(suite) or suite.repeats >= CONFIRMATION_TRIAL_COUNT:
        return False
    if record.verdict or record.stop_reason not in (None, INTERRUPTED):
        return False
    comparison = compute_verdict(record).baseline
    return bool(comparison and comparison.confirmation)


async def confirm_regressions(record: Record) -> None:
    """Run and score the confirmation trials that `record` lacks, after `needs_confirmation`.

    A rescore calls no agent, and only scores the trials that it inherited. Raises StoreError.
    """
    suite = record.suite
    calls_agents = record.evaluation.purpose != "rescore"
    if calls_agents and (changed_paths := find_changed_sources(record)):
        log.warning("%s: no confirmation trial runs, as %s changed", suite.name, changed_paths[0])
        calls_agents = False
    async with open_stage(record, exclusive=True) as session:
        if calls_agents:
            session.calls.exit_stack.enter_context(track_sources(record, session.calls.sources))
        # A cached judgement of an identical reply would repeat a judge's error in every trial.
        controls = replace(suite.controls, reuse_judgements=False, keep_judgements=False)
        with contextlib.ExitStack() as stack:
            session.executor = MetricExecutor(
                suite.replace_settings(controls=controls), session.calls, record.files, stack
            )
            await _ConfirmationRunner(record, session, calls_agents).run_rounds()


class _ConfirmationRunner:
    """Gives each undecided case one more trial in each round."""

    def __init__(self, record: Record, session: StageSession, calls_agents: bool) -> None:
        self._record, self._session, self._calls_agents = record, session, calls_agents
        self._chunk_indexes: dict[str, int] = {}  # by case id
        suite = record.suite
        self._tally = TrialTally(
            load_baseline_side(record),
            load_comparison_side(record, self._index_results),
            suite.repeats,
            list_confirmable_agents(suite),
        )
        for chunk in record.iter_chunks():
            self._tally.add_results(compute_confirmation_results(chunk))
        case_counts = (summary.case_count for summary in suite.chunk_summaries)
        self._case_offsets = [0, *itertools.accumulate(case_counts)]

    async def run_rounds(self) -> None:
        """Run the suspected cases, then the others only for as long as they affect the finding."""
        repeats = range(self._record.suite.repeats + 1, CONFIRMATION_TRIAL_COUNT + 1)
        for is_suspected, repeat in itertools.product((True, False), repeats):
            cases = dict(self._tally.iter_cases())
            if not is_suspected and not compute_p_value_bounds(cases.values()).is_undecided:
                return
            keys_by_chunk: dict[int, list[CaseKey]] = defaultdict(list)
            for key, case in cases.items():
                is_selected = case.is_informative and case.is_suspected == is_suspected
                if is_selected and self._tally.get_outcome(key, repeat) == "unknown":
                    keys_by_chunk[self._chunk_indexes[key[1]]].append(key)
            for index, keys in keys_by_chunk.items():
                if self._session.stop_reason:
                    return
                await self._run_trials(self._record.get_chunk(index), keys, repeat)

    async def _run_trials(self, chunk: ChunkRecord, keys: Sequence[CaseKey], repeat: int) -> None:
        suite, work_log = chunk.suite, chunk.confirmation_log
        agents = {agent.name: agent for agent in suite.agents}
        cases = {case.id: case for case in suite.cases}
        trials = [Trial(agent_name, repeat, case_id) for agent_name, case_id in keys]
        pending = [
            (
                trial,
                agents[trial.agent].variants.get(trial.case, agents[trial.agent]),
                cases[trial.case],
            )
            for trial in (trials if self._calls_agents else ())
            if not ((transcript := work_log.get_transcript(trial)) and transcript.complete)
        ]
        context = StageContext(self._session, suite, work_log)
        with work_log.journal.flush_in_background():
            async with MetricScheduler(context).start_workers() as metric_scheduler:
                offset = self._case_offsets[chunk.index]
                scheduler = TrialScheduler(context, metric_scheduler, pending, offset)
                await scheduler.run_all(score=False)
                for transcript in filter(None, map(work_log.get_transcript, trials)):
                    metric_scheduler.submit_transcript(cases[transcript.trial.case], transcript)
        self._tally.add_results(compute_confirmation_results(chunk))

    def _index_results(self, chunk: ChunkRecord) -> Sequence[Result]:
        self._chunk_indexes.update((case.id, chunk.index) for case in chunk.suite.cases)
        return chunk.results
