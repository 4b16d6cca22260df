"""Deciding which alerts a finished run causes, and writing their text."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import dagster as dg

from eval_pipeline.defs import runs
from eval_pipeline.defs.alerts.state import Status, SuiteState
from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.defs.spec import STAGE_ORDER, SuiteSpec
from eval_pipeline.model import StoreError
from eval_pipeline.model.text import truncate_text
from eval_pipeline.reports.masking import Mask
from eval_pipeline.transport.secrets import scrub_secrets
from eval_pipeline.transport.webhook import escape_slack_text

MAX_LINE_LENGTH = 500


def iter_run_messages(
    instance: dg.DagsterInstance, store: EvalStore, run: dg.DagsterRun, suites: Iterable[SuiteState]
) -> Iterator[str]:
    """Yield the alerts of the finished `run`, and update the state of each suite that it covers."""
    if runs.CANDIDATE_TAG in run.tags:  # it did not test the deployed agent
        return
    selected_suites = [suite for suite in suites if _list_selected_keys(run, suite.spec)]
    if not selected_suites:
        return
    events = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
    materializations = {m.asset_key: m for event in events if (m := event.asset_materialization)}
    for suite in selected_suites:
        if score := materializations.get(suite.spec.get_asset_key("score")):
            yield from _process_verdict(instance, store, run, suite, score)
        elif not (run.is_success or runs.is_retried(run)):
            if _list_selected_keys(run, suite.spec) - materializations.keys():
                yield _process_missing_verdict(instance, run, suite)


def format_load_errors_message(error_count: int) -> str:
    """Return an alert without the errors' text: a suite that did not load has no mask."""
    return (
        f"Suites did not load, and will not run. Errors: {error_count}. "
        "The asset suites_not_loaded in Dagster lists them."
    )


def _list_selected_keys(run: dg.DagsterRun, spec: SuiteSpec) -> set[dg.AssetKey]:
    keys = set(map(spec.get_asset_key, STAGE_ORDER))
    if run.asset_selection:
        return keys.intersection(run.asset_selection)
    return keys if run.job_name == spec.job_name else set()


def _process_verdict(
    instance: dg.DagsterInstance,
    store: EvalStore,
    run: dg.DagsterRun,
    suite: SuiteState,
    score: dg.AssetMaterialization,
) -> Iterator[str]:
    values: dict[str, Any] = {name: value.value for name, value in score.metadata.items()}
    status, evaluation_id = values.get("verdict"), values.get("evaluation", "")
    sort_key = score.partition or "", evaluation_id
    is_stale_pass = status == "passed" and runs.has_failed_check(run, suite.spec)
    if not status or is_stale_pass or sort_key < suite.sort_key:
        return
    previous = suite.status or _find_earlier_verdict(instance, score.asset_key, evaluation_id)
    suite.status, suite.sort_key = status, sort_key
    if status != (previous or "passed"):
        day = f" for {score.partition}" if score.partition else ""
        change = f"was {previous}" if previous else "first verdict"
        lines = [_format_line(f"{suite.spec.title}: {status.upper()}{day} ({change})")]
        yield "\n".join([*lines, *_describe_evaluation(store, evaluation_id)])


def _process_missing_verdict(
    instance: dg.DagsterInstance, run: dg.DagsterRun, suite: SuiteState
) -> str:
    """The message omits the run's error, which may quote a reply or a case."""
    day = run.tags.get("dagster/partition", "") if suite.sort_key[0] else ""
    sort_key = day, "" if day else run.tags.get(suite.spec.evaluation_tag, "")
    if day >= suite.sort_key[0]:
        suite.status, suite.sort_key = "no verdict", max(suite.sort_key, sort_key)
    if run.status == dg.DagsterRunStatus.CANCELED:
        cause = "was cancelled"
    elif any(
        (failure := event.get_dagster_event().step_failure_data.user_failure_data)
        and runs.BAD_INPUT_KEY in failure.metadata
        for event in instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE)
    ):
        cause = "failed on invalid input"
    else:
        cause = "failed"
    return f"{_format_line(suite.spec.title)}: NO VERDICT\nDagster run {run.run_id} {cause}."


def _find_earlier_verdict(
    instance: dg.DagsterInstance, key: dg.AssetKey, evaluation_id: str
) -> Status | None:
    """Return the verdict that precedes `evaluation_id`, from before alerts were enabled."""
    verdicts: dict[str, Any] = runs.fetch_recent_verdicts(instance, key)
    return verdicts.get(max((id for id in verdicts if id < evaluation_id), default=""))


def _describe_evaluation(store: EvalStore, evaluation_id: str) -> list[str]:
    """Return no details if the store is unavailable, so that its outage delays no alert."""
    with contextlib.suppress(StoreError):
        record = store.open_store().get(evaluation_id)
        if record and (verdict := record.verdict):
            reason = Mask(record.suite).text(verdict.reason)
            url, purpose = store.get_report_url(record), record.evaluation.purpose
            return [
                _format_line(f"Score {verdict.display_score}: {reason}"),
                f"Evaluation {record.id}"
                + (f" ({purpose})" if purpose != "run" else "")
                + (f" <{url}|Report>" if url else ""),
            ]
    return []


def _format_line(text: str) -> str:
    return escape_slack_text(truncate_text(scrub_secrets(text), MAX_LINE_LENGTH))
