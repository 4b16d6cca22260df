"""Selecting the evaluation that a step uses, which isolates concurrent runs of one suite."""

import contextlib
import dataclasses
import itertools
import traceback
from collections.abc import Collection, Iterator
from functools import cached_property

import dagster as dg

from eval_pipeline.defs import runs
from eval_pipeline.defs.resources import EvalStore, RunState
from eval_pipeline.defs.source import LoadedSuite, SuiteSource
from eval_pipeline.defs.spec import FAILED_CHECK_PREFIX, STAGE_ORDER, Stage, SuiteSpec
from eval_pipeline.defs.staleness import has_scoring_changed
from eval_pipeline.engine.agent_sources import find_changed_sources
from eval_pipeline.engine.rescore import create_rescore
from eval_pipeline.engine.resume import has_pending_trials, resume_evaluation
from eval_pipeline.engine.sharding import needs_suite_files
from eval_pipeline.engine.stages import create_evaluations
from eval_pipeline.model import EvalPipelineError, InputError, StoreError
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.store import Record, Store
from eval_pipeline.store.failed_starts import record_failed_start
from eval_pipeline.transport.secrets import scrub_secrets

MAX_ERROR_LINES = 50


class Step:
    """One asset of one suite, in one run."""

    def __init__(
        self,
        context: dg.AssetExecutionContext,
        spec: SuiteSpec,
        source: SuiteSource,
        resource: EvalStore,
    ) -> None:
        self.context, self.spec, self.resource = context, spec, resource
        self._source, self._instance = source, context.instance
        self._key = context.run.run_id, spec.slug

    @cached_property
    def store(self) -> Store:
        return self.resource.open_store()

    @cached_property
    def run(self) -> dg.DagsterRun:
        """The run, including the tags that earlier steps have added."""
        return self._instance.get_run_by_id(self.context.run.run_id) or self.context.run

    @property
    def has_partitions(self) -> bool:
        """False for a run that was launched through GraphQL and names no partition."""
        return bool(self.context.has_partition_key or self.context.has_partition_key_range)

    @property
    def selected_metrics(self) -> list[str]:
        """The partitions that a step of `metric_scores` materializes."""
        return list(self.context.partition_keys) if self.has_partitions else self.spec.partitions

    @contextlib.contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Convert exceptions to a `dagster.Failure` whose message has secrets masked."""
        try:
            yield
        except EvalPipelineError as error:
            lines = scrub_secrets(str(error)).splitlines()[:MAX_ERROR_LINES]
            failure_metadata: dict[str, bool | str] | None = None
            if isinstance(error, InputError):
                self.add_run_tags({runs.MAX_RETRIES_TAG: "0"})  # the same input would fail again
                failure_metadata = {
                    runs.BAD_INPUT_KEY: True,
                    runs.ERROR_TYPE_KEY: type(error).__name__,
                }
            raise dg.Failure("\n".join(lines), metadata=failure_metadata) from None
        except dg.DagsterError:
            raise
        except Exception:
            raise dg.Failure(scrub_secrets(traceback.format_exc())) from None

    def load_suite(self, *, calls_agents: bool) -> LoadedSuite:
        """Load the current suite, and register the plugins and secrets that it refers to."""
        # A run launched from the asset graph has none of the job's tags.
        self.add_run_tags({runs.SUITE_TAG: self.spec.title, **self._source.get_run_tags(self.spec)})
        self._restore_retries()
        loaded = self._source.load_suite(self.spec, self.context, calls_agents=calls_agents)
        if not self.spec.matches_suite(loaded.suite):
            raise InputError(f"{self.spec.title} has a new name or Platform; reload definitions")
        labels = {**loaded.labels, runs.RUN_LABEL: self.run.run_id}
        return dataclasses.replace(loaded, labels=labels)

    def record_failed_check(self) -> None:
        """Tag the run as concluded and disable run retries, which could replace the verdict."""
        self.add_run_tags({self.spec.failed_check_tag: self.run.run_id, runs.MAX_RETRIES_TAG: "0"})

    def start_evaluation(self) -> RunState:
        """Create an evaluation, or resume the one of an interrupted earlier attempt."""
        with self.record_start_errors():
            return self._create_or_resume_evaluation()

    @contextlib.contextmanager
    def record_start_errors(self) -> Iterator[None]:
        """If the block raises, store that the suite's latest run has no evaluation."""
        try:
            yield
        except Exception, dg.DagsterExecutionInterruptedError:
            if runs.CANDIDATE_TAG not in self.run.tags:
                with contextlib.suppress(StoreError):  # it must not replace the original error
                    record_failed_start(self.store, self.spec.platform, self.spec.name, "dagster")
            raise

    def _create_or_resume_evaluation(self) -> RunState:
        current = self.load_suite(calls_agents=True)
        previous = self._find_tagged_evaluation(
            [self.run, *self._ancestors, *self._parent_backfill_runs]
        )
        if previous and self.has_created(previous):
            # Only an automatic retry reuses a verdict, so that a low score is not sampled again.
            if previous.verdict and "dagster/retry_number" in self.run.tags:
                return self._claim_evaluation(previous, current)
            is_unchanged = previous.evaluation.fingerprint == current.suite.compute_fingerprint()
            if is_unchanged and not previous.verdict:
                if not find_changed_sources(previous):
                    return self._claim_evaluation(
                        resume_evaluation(self.store, previous, current.suite, current.origin),
                        current,
                    )
        return self._claim_evaluation(
            create_evaluations(self.store, [current.suite], current.origin, dict(current.labels))[
                0
            ],
            current,
        )

    def prepare_collection(self) -> RunState:
        """Return the run's evaluation, or a revision that retries its unknown cases."""
        if state := self.resource.run_states.get(self._key):
            return state
        current = self.load_suite(calls_agents=True)
        record = self._find_upstream_evaluation("responses")
        if record.verdict and self.has_created(record):
            return self._claim_evaluation(record, current)
        if not has_pending_trials(record):
            raise InputError(
                f"evaluation {record.id} has nothing left to collect; "
                "select manifest too, for a new one"
            )
        if record.evaluation.fingerprint != current.suite.compute_fingerprint():
            raise InputError(
                f"{self.spec.title} has changed since evaluation {record.id} began; "
                "select manifest too, for a new one"
            )
        return self._claim_evaluation(
            resume_evaluation(
                self.store, record, current.suite, current.origin, dict(current.labels)
            ),
            current,
        )

    def prepare_scoring(self, metrics: Collection[str]) -> RunState:
        """Return the run's evaluation, or a revision that rescores `metrics` of a finished one."""
        if state := self.resource.run_states.get(self._key):
            return state
        current = self.load_suite(calls_agents=False)
        record = self._find_upstream_evaluation("metric_scores")
        if record.verdict and not self.has_created(record):
            # A backfill's other runs share the revision, and may be given other metrics.
            rescored_metrics = None if runs.BACKFILL_TAG in self.run.tags else metrics
            revision = create_rescore(
                self.store,
                record,
                current.suite,
                current.origin,
                dict(current.labels),
                rescored_metrics,
            )
            return self._claim_evaluation(revision, current)
        return self._claim_current_evaluation(record, current)

    def prepare_verdict(self, stage: Stage) -> RunState:
        """Return the run's evaluation, or a revision if the scoring settings have changed."""
        if state := self.resource.run_states.get(self._key):
            return state
        return self._claim_current_evaluation(
            self._find_upstream_evaluation(stage), self.load_suite(calls_agents=False)
        )

    def reopen_evaluation(self, *, calls_agents: bool) -> RunState:
        """Return the evaluation that the `plan` step of a sharded asset claimed."""
        if state := self.resource.run_states.get(self._key):
            return state
        current = self.load_suite(calls_agents=calls_agents)
        return self._claim_evaluation(self._find_planned_evaluation(), current)

    def open_shard_evaluation(self, plan_id: str, *, calls_agents: bool) -> Record:
        """Like `reopen_evaluation`, but read the suite's files only if the store is not enough."""
        record = self._find_planned_evaluation()
        if self._source.prepare_shard(self.spec) and not needs_suite_files(record, plan_id):
            return record
        return self.reopen_evaluation(calls_agents=calls_agents).record

    def _find_planned_evaluation(self) -> Record:
        record = self._find_tagged_evaluation([self.run, *self._ancestors])
        if record is None:
            raise InputError(
                f"the evaluation of this run is not in {self.store.location}; "
                "every step of a sharded suite must use the same store"
            )
        return record

    def record_aggregated(self, record: Record) -> None:
        """Tell this run's later steps that `record` is scored and its results are stored."""
        self.add_run_tags({self.spec.aggregated_tag: self._format_aggregated_value(record)})

    def find_inherited_tag(self, key: str) -> str | None:
        """Return the tag `key` of this run, else of the nearest run that it re-executes."""
        return next(
            (run.tags[key] for run in (self.run, *self._ancestors) if key in run.tags), None
        )

    def has_created(self, record: Record) -> bool:
        """Return whether this run, an earlier attempt or its backfill created `record`."""
        return record.evaluation.labels.get(runs.RUN_LABEL) in self._related_run_ids

    def find_latest_revision(self, id: str) -> Record | None:
        """Return the latest finished revision of evaluation `id`, if any."""
        ids = self.store.list_suite_ids(self.spec.platform, self.spec.name)
        revisions = [other for other in ids[::-1] if get_original_id(other) == get_original_id(id)]
        return next(
            (record for record in self.store.iter_records(revisions) if record.verdict), None
        )

    @cached_property
    def _ancestors(self) -> list[dg.DagsterRun]:
        return runs.list_ancestor_runs(self._instance, self.run)

    @cached_property
    def _siblings(self) -> list[dg.DagsterRun]:
        return runs.list_sibling_runs(self._instance, self.run)

    @cached_property
    def _parent_backfill_runs(self) -> list[dg.DagsterRun]:
        return runs.get_parent_backfill_runs(self._instance, self.run, self.spec)

    @cached_property
    def _related_run_ids(self) -> set[str]:
        attempts = itertools.takewhile(
            lambda run: not runs.is_concluded(run, self.spec), self._ancestors
        )
        related = self.run, *attempts, *self._siblings, *self._parent_backfill_runs
        return {run.run_id for run in related}

    def _find_upstream_evaluation(self, stage: Stage) -> Record:
        """Search by run tag, else by backfill, else by upstream materialization."""
        related = [self.run, *self._ancestors, *self._siblings, *self._parent_backfill_runs]
        if record := self._find_tagged_evaluation(related):
            return record
        previous = STAGE_ORDER[STAGE_ORDER.index(stage) - 1]
        for id in runs.fetch_recent_verdicts(self._instance, self.spec.get_asset_key(previous)):
            record = self.store.get(id)
            if record and record.verdict:
                # Another revision may have used CLI flags, so its verdict is never reused.
                creates_revision = stage in ("responses", "metric_scores")
                return (creates_revision and self.find_latest_revision(id)) or record
            if record and not runs.list_evaluation_runs(self._instance, self.spec, id):
                return record
        raise InputError(
            f"{self.spec.title} has no {previous} in {self.store.location} yet; "
            f"launch {self.spec.job_name} first"
        )

    def _find_tagged_evaluation(self, candidates: list[dg.DagsterRun]) -> Record | None:
        for run in candidates:
            if id := run.tags.get(self.spec.evaluation_tag):
                record = self.store.get(id)
                header = record and (record.evaluation.platform, record.evaluation.suite)
                if header == (self.spec.platform, self.spec.name):
                    return record
        return None

    def _claim_current_evaluation(self, record: Record, current: LoadedSuite) -> RunState:
        """Claim `record`, or a revision of it under `current` if the scoring settings differ."""
        state = self._claim_evaluation(record, current)
        # The cluster publishes no rescore, so its unfinished evaluation keeps its settings.
        is_awaited = record.evaluation.origin == "cluster" and not record.verdict
        if is_awaited or not has_scoring_changed(record.suite, current.suite):
            return state
        labels = dict(current.labels)
        revision = create_rescore(
            self.store, record, current.suite, current.origin, labels, metrics=()
        )
        return self._claim_evaluation(revision, current)

    def _restore_retries(self) -> None:
        """Undo the `max_retries` of 0 that is inherited from a run whose check failed."""
        failed_run_ids = {
            run_id for tag, run_id in self.run.tags.items() if tag.startswith(FAILED_CHECK_PREFIX)
        }
        if failed_run_ids and self.run.run_id not in failed_run_ids:
            self.add_run_tags({runs.MAX_RETRIES_TAG: str(self._instance.run_retries_max_retries)})

    def _claim_evaluation(self, record: Record, current: LoadedSuite) -> RunState:
        self.add_run_tags({self.spec.evaluation_tag: record.id})
        if not record.verdict:
            oldest_run = next(
                iter(runs.list_evaluation_runs(self._instance, self.spec, record.id)), self.run
            )
            if oldest_run.run_id not in self._related_run_ids:
                raise InputError(
                    f"run {oldest_run.run_id} is still working on evaluation {record.id}"
                )
        state = self.resource.run_states[self._key] = RunState(record, current)
        if self.run.tags.get(self.spec.aggregated_tag) == self._format_aggregated_value(record):
            state.scored |= set(record.suite.get_metric_ids())
            record.aggregated_indexes |= set(range(record.count_chunks()))
        return state

    def _format_aggregated_value(self, record: Record) -> str:
        """Include the run id, because re-executions inherit tags."""
        return f"{self.run.run_id}:{record.id}"

    def add_run_tags(self, tags: dict[str, str]) -> None:
        runs.update_run_tags(self._instance, self.context.run.run_id, tags)
