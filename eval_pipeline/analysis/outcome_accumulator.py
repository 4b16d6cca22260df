"""The compact per-trial data from which a verdict is computed, accumulated chunk by chunk."""

import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from eval_pipeline.model import Case, Result, StoreError, Suite, Transcript, Usage
from eval_pipeline.model.verdict import (
    CaseOutcome,
    Latency,
    Spend,
    get_case_outcome,
    group_by_trial,
)
from eval_pipeline.stats.agreement import AgreementAccumulator
from eval_pipeline.stats.summaries import MetricAccumulator, Outcomes
from eval_pipeline.store import ChunkRecord


class SpendAccumulator:
    """Sums the tokens and costs of calls."""

    def __init__(self) -> None:
        self._usd, self._unpriced_count, self._usage = Decimal(0), 0, Usage()

    def add_call(self, usage: Usage | None, usd: Decimal | None) -> None:
        """Add one call. `usd` is None if the call has no known price."""
        self._usd += usd or 0
        self._unpriced_count += usd is None
        if usage:
            self._usage += usage

    def get_spend(self) -> Spend:
        return Spend(self._usd, self._unpriced_count, self._usage.prompt, self._usage.output)


class OutcomeAccumulator:
    """Outcomes, scores, costs and latencies. No value depends on the chunk boundaries."""

    def __init__(self, evaluation_id: str, suite: Suite) -> None:
        self._evaluation_id = evaluation_id
        agent_names = [agent.name for agent in suite.agents]
        self.answered_counts: Counter[str] = Counter()
        self.truncated_count = 0
        self.collected_at: datetime | None = None
        self.agent_spend, self.judge_spend = SpendAccumulator(), SpendAccumulator()
        self.simulator_spend = SpendAccumulator()
        self.metrics = MetricAccumulator()
        self.agreement = AgreementAccumulator(agent_names)
        self._outcomes: dict[str, dict[str, Sequence[CaseOutcome]]] = {n: {} for n in agent_names}
        self._interned_outcomes: dict[tuple[CaseOutcome, ...], tuple[CaseOutcome, ...]] = {}
        self._latencies = array("d")
        # Case ids by agent, repeat and metric.
        self._not_applicable: dict[str, dict[int, dict[str, list[str]]]] = {
            name: {} for name in agent_names
        }

    def add_chunk(self, chunk: ChunkRecord, results: Sequence[Result]) -> None:
        """Add the trials of `chunk`. Raises StoreError if a planned check is not in `results`."""
        results_by_trial, transcripts = group_by_trial(results), chunk.work_log.read_transcripts()
        outcomes: dict[tuple[str, str], list[CaseOutcome]] = defaultdict(list)
        for trial, _, case in chunk.suite.get_trials():
            trial_results = results_by_trial.get(trial, ())
            transcript = transcripts.get(trial)
            if len(trial_results) < len([*case.iter_applicable_checks(transcript)]):
                raise StoreError(
                    f"evaluation {self._evaluation_id} lacks results for case {case.id}"
                )
            outcomes[trial.agent, case.id].append(get_case_outcome(trial_results))
            if transcript:
                self._add_transcript(case, transcript)
        for (agent, case_id), values in outcomes.items():
            key = tuple(values)
            self._outcomes[agent][case_id] = self._interned_outcomes.setdefault(key, key)
        self.metrics.add_results(results)
        for result in results:
            if result.judgements:
                self.judge_spend.add_call(result.usage, result.cost)
                self.agreement.add_result(result)

    def add_confirmation_costs(self, chunk: ChunkRecord) -> None:
        """Add what the confirmation trials of `chunk` cost. They affect nothing else."""
        for transcript in chunk.confirmation_log.iter_transcripts():
            if transcript.simulator_usage is not None:
                self.simulator_spend.add_call(transcript.simulator_usage, transcript.simulator_cost)
            for reply in transcript.list_billed_replies():
                self.agent_spend.add_call(reply.usage, reply.cost.usd if reply.cost else None)
        for judgement in chunk.confirmation_log.iter_judgements():
            if judgement.judge:
                self.judge_spend.add_call(judgement.usage, judgement.cost)

    def get_outcomes(self) -> dict[str, Outcomes]:
        """Return the outcomes of each agent that has a trial, in the suite's order."""
        return {agent: cases for agent, cases in self._outcomes.items() if cases}

    def get_not_applicable(self) -> dict[str, tuple[str, ...]]:
        """Return the ids of the cases to which a metric did not apply, by metric."""
        merged: dict[str, list[str]] = defaultdict(list)
        for by_repeat in self._not_applicable.values():
            for repeat in sorted(by_repeat):
                for metric, case_ids in by_repeat[repeat].items():
                    merged[metric] += case_ids
        return {metric: tuple(dict.fromkeys(case_ids)) for metric, case_ids in merged.items()}

    def compute_latency(self) -> Latency | None:
        """Return the latency of the fetched replies, or None if there are none."""
        if not (latencies := sorted(self._latencies)):
            return None
        p95 = (
            statistics.quantiles(latencies, n=20, method="inclusive")[-1]
            if len(latencies) > 1
            else latencies[0]
        )
        return Latency(statistics.median(latencies), p95, latencies[-1])

    def _add_transcript(self, case: Case, transcript: Transcript) -> None:
        trial = transcript.trial
        replies = [reply for reply in transcript.replies if reply.assistant_messages]
        self.answered_counts[trial.agent] += bool(replies)
        if transcript.simulator_usage is not None:
            self.simulator_spend.add_call(transcript.simulator_usage, transcript.simulator_cost)
        if self.collected_at is None or transcript.started_at < self.collected_at:
            self.collected_at = transcript.started_at
        for turn, reply in zip(case.turns, transcript.replies, strict=False):
            for check in turn.checks:
                if not check.applies_to(reply):
                    by_metric = self._not_applicable[trial.agent].setdefault(trial.repeat, {})
                    by_metric.setdefault(check.metric, []).append(case.id)
        for billed in transcript.list_billed_replies():
            self.agent_spend.add_call(billed.usage, billed.cost.usd if billed.cost else None)
        for reply in replies:
            if not reply.recorded:
                for message in reply.assistant_messages:
                    self.truncated_count += message.stop_reason == "max_tokens"
                    if message.latency is not None:
                        self._latencies.append(message.latency)
