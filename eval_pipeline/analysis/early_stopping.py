"""The state of early stopping: which cases are sampled, and the verdict that they support."""

from collections.abc import Callable, Iterable

from eval_pipeline.analysis.requirements import has_requirement
from eval_pipeline.model import Case, Trial
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.model.verdict import CaseOutcome, Outcome
from eval_pipeline.stats.sampling import AgentSample, decide_from_samples, shuffle_by_hash
from eval_pipeline.store import ChunkRecord, Record


class ChunkSample:
    """The planned cases of `chunk` in sampling order, each with all its agents and repeats."""

    def __init__(self, chunk: ChunkRecord, seed: int) -> None:
        self.chunk = chunk
        self.cases = {case.id: case for case in chunk.suite.cases}
        self.trials: dict[str, dict[str, list[Trial]]] = {}  # by case id and agent
        for trial, _, _ in chunk.suite.get_trials():
            self.trials.setdefault(trial.case, {}).setdefault(trial.agent, []).append(trial)
        self.order = shuffle_by_hash(self.trials, seed)
        self.drawn_count = 0

    def get_trials(self, case_ids: Iterable[str]) -> list[Trial]:
        return [trial for id in case_ids for trials in self.trials[id].values() for trial in trials]

    def list_mandatory_ids(self) -> list[str]:
        """Return the cases that run whatever the sample shows, because they have a requirement."""
        return [id for id in self.order if has_requirement(self.chunk.suite, self.cases[id])]


class CaseSampler:
    """Accumulates the sample, which is a prefix of a seeded order of the cases.

    An evaluation of several chunks stores its cases in that order: see `arrange_chunks`. So each
    chunk must be drawn completely before the next.
    """

    def __init__(self, record: Record) -> None:
        self._record = record
        # A new seed for each evaluation: with a fixed one, fixing only the failures that a
        # sample showed would make the next sample pass.
        seed = record.suite.controls.seed
        self.seed = (
            int(compute_digest(get_original_id(record.id))[:7], 16) if seed is None else seed
        )
        self.agents: dict[str, AgentSample] = {}
        self.case_count = self.drawn_count = 0
        for agent_names, count in record.suite.summary.planned_counts:
            agents = [agent for agent in record.suite.agents if agent.is_selected_by(agent_names)]
            self.case_count += count if agents else 0
            for agent in agents:
                self.agents.setdefault(agent.name, AgentSample(0)).population += count

    def draw_cases(
        self,
        sample: ChunkSample,
        get_outcome: Callable[[Trial, Case], CaseOutcome],
        up_to: int | None = None,
    ) -> None:
        """Add the next cases of `sample`, up to index `up_to` or the first that has not run."""
        work_log = sample.chunk.work_log
        for case_id in sample.order[sample.drawn_count : up_to]:
            if not all(map(work_log.has_transcript, sample.get_trials([case_id]))):
                return
            for agent, trials in sample.trials[case_id].items():
                outcomes = [get_outcome(trial, sample.cases[case_id]) for trial in trials]
                transcripts = filter(None, map(work_log.get_transcript, trials))
                self.agents[agent].add_case(outcomes, any(t.replies for t in transcripts))
            sample.drawn_count += 1
            self.drawn_count += 1

    def draw_stored_cases(self, get_outcome: Callable[[Trial, Case], CaseOutcome]) -> set[str]:
        """Draw from every chunk, up to the first case that has not run. Return the drawn ids."""
        drawn_ids = set[str]()
        for chunk in self._record.iter_chunks():
            sample = ChunkSample(chunk, self.seed)
            self.draw_cases(sample, get_outcome)
            drawn_ids.update(sample.order[: sample.drawn_count])
            if sample.drawn_count < len(sample.order):
                break
        return drawn_ids

    def decide_outcome(self) -> Outcome | None:
        """Return the verdict that the sample supports, or None if more cases are needed."""
        suite = self._record.suite
        outcome = decide_from_samples(list(self.agents.values()), float(suite.threshold))
        # A sample that meets the threshold is too small to exclude a drop from the baseline.
        return None if outcome == "passed" and suite.baseline else outcome
