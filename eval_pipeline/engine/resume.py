"""Reopening evaluations to run their unknown cases."""

import contextlib
import logging
from collections.abc import Sequence
from operator import eq

from msgspec.structs import replace

from eval_pipeline.analysis.baseline import prepare_resumed_suite
from eval_pipeline.engine.agent_sources import find_changed_sources
from eval_pipeline.engine.confirmation_log import copy_confirmation_trials
from eval_pipeline.engine.locking import acquire_lock
from eval_pipeline.engine.planner import Labels
from eval_pipeline.engine.preflight import validate_suite
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.callables import get_callable_metric_ids
from eval_pipeline.model import InputError, Judgement, Suite
from eval_pipeline.store import Record, Store
from eval_pipeline.store.revisions import get_latest_attempt

log = logging.getLogger(__name__)


def resume_evaluations(
    store: Store, suites: Sequence[Suite], origin: str, resume: str | bool
) -> list[Record]:
    """Resume the evaluation whose id is `resume`, or each suite's latest if `resume` is True.

    The returned records are locked: pass them to `release_locks_on_exit`. Raises InputError if
    there is nothing to resume, or another process holds a lock.
    """
    targets = _find_targets(store, suites, resume)
    is_by_id = resume not in (True, "last")
    _require_unfinished([target for target, _ in targets], is_by_id)
    with contextlib.ExitStack() as stack:
        for target, _ in targets:
            acquire_lock(target)
            stack.callback(target.lock.release)
        # The previous lock holder may have finished or revised them since they were read.
        latest = [get_latest_attempt(store.find(target.id)) for target, _ in targets]
        _require_unfinished(latest, is_by_id)
        records = []
        for record, (target, suite) in zip(latest, targets, strict=True):
            records.append(resume_evaluation(store, record, suite, origin))
            records[-1].lock = target.lock
        stack.pop_all()
    return records


def has_pending_trials(record: Record) -> bool:
    """Return whether `record` is unfinished, or finished without the outcome of a trial."""
    return record.verdict is None or record.verdict.has_unknown_trials


def resume_evaluation(
    store: Store, record: Record, suite: Suite | None, origin: str, labels: Labels = None
) -> Record:
    """Return `record` if it is unfinished, and otherwise a new revision that continues it.

    A complete pass is revised too, so that its agents are verified before it counts again. Any
    other complete evaluation is returned unchanged. With a metric that was passed as a callable,
    the result is always a new revision, which has none of that metric's judgements.

    `suite` is the suite as loaded now, and may differ only in settings that its fingerprint omits,
    such as concurrency. Raises InputError if the suite or the agent's source code has changed.
    """
    if suite and suite.compute_fingerprint() != record.evaluation.fingerprint:
        raise InputError(
            f"{suite.name}: its {_describe_changes(record.suite, suite)} changed since evaluation "
            f"{record.id}, so resuming would mix two versions; run without --resume, or finish "
            f"it as it was with `eval-pipeline run --resume {record.id}` and no files"
        )
    suite = prepare_resumed_suite(store, record, suite or record.suite, origin)
    verdict = record.verdict
    outdated_ids = _list_unversioned_metric_ids()
    if verdict and not (
        verdict.has_unknown_trials
        or verdict.outcome == "passed"
        or verdict.has_stale_replies
        or outdated_ids
    ):
        return record
    if changed_paths := find_changed_sources(record):
        raise InputError(
            f"{suite.name}: {', '.join(changed_paths)} changed since evaluation {record.id}, so "
            "resuming would mix two versions of the agent; start a new evaluation"
        )
    if suite.controls.stop_early and record.count_chunks() > 1:
        stored = record.suite.controls  # its cases are in sampling order only if these say so
        if not stored.stop_early:
            message = "%s: --stop-early is ignored, as %s began without it"
            log.warning(message, suite.name, record.id)
        controls = replace(suite.controls, stop_early=stored.stop_early, seed=stored.seed)
        suite = replace(suite, controls=controls)
    validate_suite(suite)
    if verdict is None and not outdated_ids:
        record.apply_settings(suite)
        return record
    revision = store.create_revision(
        record,
        replace(suite, cases=record.suite.cases),  # keeps the chunks of the stored rows
        lambda chunk: (
            row
            for row in record.get_chunk(chunk.index).work_log.iter_rows()
            if not (isinstance(row, Judgement) and row.metric in outdated_ids)
        ),
        "resume",
        origin,
        labels,
    )
    copy_confirmation_trials(record, revision, outdated_metrics=outdated_ids)
    return revision


def _list_unversioned_metric_ids() -> list[str]:
    """No digest covers the globals, files and services that a callable reads, so none is kept."""
    metrics = {id: find_metric(id) for id in get_callable_metric_ids()}
    return [id for id, metric in metrics.items() if not (metric and metric.judged)]


def _find_targets(
    store: Store, suites: Sequence[Suite], resume: str | bool
) -> list[tuple[Record, Suite | None]]:
    """Return each evaluation to resume, with its suite as loaded now if there is one."""
    if suites and not isinstance(resume, str):
        return [(_get_latest_record(store, suite), suite) for suite in suites]
    record = store.find(resume if isinstance(resume, str) else "last")
    header = record.evaluation
    matches = [s for s in suites if (s.platform, s.name) == (header.platform, header.suite)]
    if suites and not matches:
        raise InputError(f"{record.id} is an evaluation of {header.suite}")
    return [(get_latest_attempt(record), matches[0] if matches else None)]


def _get_latest_record(store: Store, suite: Suite) -> Record:
    for record in store.iter_history(suite.platform, suite.name):
        return record
    raise InputError(f"nothing to resume: {store.location} has no evaluation of {suite.name}")


def _require_unfinished(records: Sequence[Record], is_by_id: bool) -> None:
    """Raise InputError if a resume could only repeat stored verdicts.

    A verdict other than `passed` opens no gate, so it is repeated for a caller that names its id.
    """
    for record in records:
        if verdict := record.verdict:
            if verdict.has_unknown_trials or verdict.has_stale_replies:
                return
            if is_by_id and verdict.outcome != "passed":
                return
        elif is_by_id or record.evaluation.purpose != "rescore":  # a rescore calls no agent
            return
    id = records[-1].id
    raise InputError(
        f"nothing to resume: evaluation {id} has no case left to run; run without --resume for a "
        f"new one, or see it with `eval-pipeline show {id}`"
    )


def _describe_changes(old: Suite, new: Suite) -> str:
    has_same_cases = len(old.cases) == len(new.cases) and all(
        map(eq, old.cases, new.cases, strict=True)
    )
    changed_fields = [] if has_same_cases else ["cases"]
    fields = "threshold", "tag_thresholds", "repeats", "prices"
    changed_fields += [field for field in fields if getattr(old, field) != getattr(new, field)]
    return ", ".join(changed_fields) or "agents, endpoints or judges"
