"""The verdicts that a finished run was expected to produce.

A missing verdict replaces the suite's earlier pass.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import dagster as dg

from eval_pipeline.cluster.publishing import Publisher, ResultDestination
from eval_pipeline.cluster.resolution import PendingError
from eval_pipeline.cluster.result import Reason, RunResult
from eval_pipeline.defs.cluster import runs
from eval_pipeline.defs.runs import (
    BACKFILL_TAG,
    BAD_INPUT_KEY,
    ERROR_TYPE_KEY,
    get_end_time,
    is_concluded,
    list_ancestor_runs,
    list_sibling_runs,
)
from eval_pipeline.defs.spec import MERGE_OP, STAGE_ORDER, SuiteSpec, get_node_name


@dataclass(frozen=True)
class ExpectedVerdict:
    """One suite's verdict, expected from the run in `record`."""

    instance: dg.DagsterInstance
    record: dg.RunRecord
    spec: SuiteSpec

    @cached_property
    def evaluation_id(self) -> str:
        """The evaluation's id, or "" if the run ended before it created one."""
        run, tag = self.record.dagster_run, self.spec.evaluation_tag
        id = run.tags.get(tag, "")
        ancestor_runs = (
            () if is_concluded(run, self.spec) else list_ancestor_runs(self.instance, run)
        )
        is_inherited = any(
            is_concluded(other, self.spec) and other.tags.get(tag) == id for other in ancestor_runs
        )
        return "" if is_inherited else id

    def classify_failure(self) -> tuple[Reason, str]:
        """Return the reason and the message for a missing verdict.

        Tenants read the message, so it includes no crash details and no other suite's errors.
        """
        run = self.record.dagster_run
        if runs.DEADLINE_TAG in run.tags and get_end_time(self.record) >= float(
            run.tags[runs.DEADLINE_TAG]
        ):
            return "Overdue", "the run passed its deadline"
        if run.status == dg.DagsterRunStatus.CANCELED or _is_backfill_cancelled(run):
            return "Cancelled", "the run was cancelled"
        suite_steps = set(map(self.spec.get_step_name, STAGE_ORDER))
        for entry in self.instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE):
            failure = entry.get_dagster_event().step_failure_data.user_failure_data
            is_suite_step = get_node_name(entry.step_key or "") in suite_steps
            if is_suite_step and failure and BAD_INPUT_KEY in failure.metadata:
                error_type = failure.metadata.get(ERROR_TYPE_KEY)
                is_pending = error_type and error_type.value == PendingError.__name__
                return "Pending" if is_pending else "Invalid", failure.description or ""
        return "Crashed", "the run ended without a verdict"

    def publish_failure(self, publisher: Publisher, reason: Reason, message: str) -> None:
        """Replace the suite's earlier result with `reason` and `message`."""
        run, spec, first_record = self.record.dagster_run, self.spec, self.record
        # A retry uses the start time and suite version of its evaluation's first run.
        if self.evaluation_id:
            attempts = dg.RunsFilter(tags={spec.evaluation_tag: self.evaluation_id})
            [first_record] = self.instance.get_run_records(attempts, limit=1, ascending=True)
        result = RunResult(
            reason,
            f"{message} (Dagster run {run.run_id})",
            datetime.fromtimestamp(first_record.start_time or get_end_time(first_record), UTC),
            datetime.fromtimestamp(get_end_time(self.record), UTC),
            self.evaluation_id,
        )
        request = None if reason == "Unpublished" else run.tags.get(runs.REQUEST_TAG)
        suite = (
            spec.namespace or "",
            spec.name,
            first_record.dagster_run.tags.get(runs.get_version_tag(spec)),
        )
        publisher.write_result(
            result, ResultDestination(*suite, runs.CANDIDATE_TAG not in run.tags, request)
        )


def list_expected_verdicts(
    instance: dg.DagsterInstance, record: dg.RunRecord
) -> list[ExpectedVerdict]:
    """Return one entry for each suite that the run in `record` should have scored."""
    run = record.dagster_run
    suites = runs.list_run_suites(run)
    if not run.asset_selection:
        return [
            ExpectedVerdict(instance, record, spec)
            for spec in suites
            if spec.job_name == run.job_name
        ]
    # Dagster splits a launch from the asset graph into several runs, and any of them can fail.
    backfill = instance.get_backfill(run.tags[BACKFILL_TAG]) if BACKFILL_TAG in run.tags else None
    launched_keys = {*run.asset_selection, *((backfill and backfill.asset_selection) or ())}
    scored_suites = [
        spec
        for spec in suites
        if {spec.get_asset_key("manifest"), spec.get_asset_key("score")} <= launched_keys
    ]
    unfinished = _find_unfinished_steps(instance, run, scored_suites)
    if _is_backfill_cancelled(run):
        started = {
            key for other in list_sibling_runs(instance, run) for key in other.asset_selection or ()
        }
        unfinished |= {
            spec.get_step_name("score")
            for spec in scored_suites
            if spec.get_asset_key("score") not in started
        }
    return [
        ExpectedVerdict(instance, record, spec)
        for spec in scored_suites
        if spec.get_asset_key("score") in run.asset_selection
        or not unfinished.isdisjoint(map(spec.get_step_name, STAGE_ORDER))
    ]


def _is_backfill_cancelled(run: dg.DagsterRun) -> bool:
    return run.tags.get(runs.CANCELLED_BACKFILL_TAG) == run.run_id


def _find_unfinished_steps(
    instance: dg.DagsterInstance, run: dg.DagsterRun, suites: list[SuiteSpec]
) -> set[str]:
    if run.is_success:
        return set()
    planned = run.step_keys_to_execute or [
        spec.get_step_name(stage)
        for spec in suites
        for stage in STAGE_ORDER
        if spec.get_asset_key(stage) in (run.asset_selection or ())
    ]
    succeeded = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_SUCCESS)
    finished = {(entry.step_key or "").removesuffix(f".{MERGE_OP}") for entry in succeeded}
    return set(map(get_node_name, planned)) - finished
