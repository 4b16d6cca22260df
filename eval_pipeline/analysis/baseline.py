"""Selection of a suite's baseline evaluation."""

import logging
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from eval_pipeline.model import InputError, Result, Suite
from eval_pipeline.model.evaluation import CANDIDATE_LABEL, get_original_id
from eval_pipeline.model.regressions import has_regressed
from eval_pipeline.model.statistics import LAST_PASSED
from eval_pipeline.model.verdict import get_case_outcome, group_by_trial
from eval_pipeline.reports.saved_report import SavedReport, load_baseline_report
from eval_pipeline.stats.pairing import match_agents
from eval_pipeline.store import Record, Store
from eval_pipeline.store.revisions import iter_revisions
from eval_pipeline.store.store import LAST, is_abbreviation

log = logging.getLogger(__name__)

type _CheckKey = tuple[str, str | None, str]  # agent, turn id and metric id

_ESTIMATE_CAUSE = "that evaluation stopped early, and an estimate cannot be a baseline"
_DISJOINT_CAUSE = "that evaluation scored none of these cases for the same agent and metric"
NO_BASELINE_REASON = (
    "no earlier evaluation of these cases has passed, so only the threshold applies"
)


def resolve_baseline(
    store: Store, suite: Suite, origin: str, revises: Record | None = None
) -> Suite:
    """Return `suite` with its baseline resolved to an evaluation id.

    `last-passed` is kept if no eligible evaluation exists. Raises InputError if the baseline is
    invalid, or if a margin or a regression limit is set without one.
    """
    if suite.baseline is None:
        if suite.margin is not None:
            raise InputError(f"{suite.name}: a margin needs a baseline; add --baseline")
        if suite.max_regressions is not None:
            raise InputError(f"{suite.name}: --max-regressions needs a baseline; add --baseline")
        return suite
    if suite.controls.stop_early:
        log.warning("%s: with a baseline, only a failing run stops early", suite.name)
    if suite.baseline_directory:
        return replace(suite, baseline=_open_baseline_directory(suite, revises).evaluation_id)
    if suite.baseline != LAST_PASSED:
        return replace(suite, baseline=_load_baseline(store, suite, suite.baseline).id)
    before = get_original_id(revises.id) if revises else None
    for record in store.iter_passed_records(suite.platform, suite.name, before):
        if _is_baseline_eligible(record, origin) and _has_shared_case(record, suite):
            return replace(suite, baseline=record.id)
    log.warning("%s: no baseline: %s", suite.name, NO_BASELINE_REASON)
    return suite


def save_baseline_snapshot(record: Record, revises: Record | None = None) -> None:
    """Copy the baseline directory of a new `record` into the store, if it has one.

    Later stages, shards and resumes read the copy. Raises InputError or StoreError.
    """
    suite = record.suite
    if suite.baseline_directory and not _is_inherited_directory(suite, revises):
        report = SavedReport.from_directory(suite.baseline_directory, suite.name, is_baseline=True)
        report.save_snapshot(record)


def prepare_resumed_suite(store: Store, record: Record, suite: Suite, origin: str) -> Suite:
    """Return `suite` with the baseline, margin and regression limit that `record` started with.

    Resuming an estimate disables early stopping. Raises InputError if `suite` sets different
    ones.
    """
    original_suite = record.suite
    if record.verdict and record.verdict.estimate:
        suite = replace(suite, controls=replace(suite.controls, stop_early=False))
    stored_baseline = original_suite.baseline or ""
    if (
        suite.baseline
        and not original_suite.baseline_directory
        and not suite.baseline_directory
        and stored_baseline not in ("", LAST_PASSED)
        and not store.get(stored_baseline)
    ):
        return resolve_baseline(store, suite, origin, record)  # it has been deleted
    requested_baseline = suite.baseline or stored_baseline
    is_same_baseline = requested_baseline in (
        stored_baseline,
        original_suite.baseline_directory,
    ) or (
        stored_baseline
        and not original_suite.baseline_directory
        and (
            requested_baseline in (LAST, LAST_PASSED)
            or is_abbreviation(requested_baseline, stored_baseline)
        )
    )
    if (
        not is_same_baseline
        or suite.margin not in (None, original_suite.margin)
        or suite.max_regressions not in (None, original_suite.max_regressions)
    ):
        raise InputError(
            f"{suite.name}: evaluation {record.id} began with another baseline or margin, or "
            "another --max-regressions; resume it with the original ones, then change them with "
            "`eval-pipeline rescore`"
        )
    return replace(
        suite,
        baseline=original_suite.baseline,
        baseline_directory=original_suite.baseline_directory,
        margin=original_suite.margin,
        max_regressions=original_suite.max_regressions,
    )


def _is_inherited_directory(suite: Suite, revises: Record | None) -> bool:
    """Whether the baseline of `suite` is the copy of a directory that `revises` has."""
    return revises is not None and (suite.baseline, suite.baseline_directory) == (
        revises.suite.baseline,
        revises.suite.baseline_directory,
    )


def _open_baseline_directory(suite: Suite, revises: Record | None) -> SavedReport:
    """Return the report that is the baseline of `suite`. Raises InputError if it is unusable."""
    assert suite.baseline_directory
    if revises and _is_inherited_directory(suite, revises):
        if inherited := load_baseline_report(revises):
            return inherited
    try:
        report = SavedReport.from_directory(suite.baseline_directory, suite.name, is_baseline=True)
        results = (saved.results for saved in report.iter_trials(with_text=False))
        if report.is_estimate:
            raise InputError(f"{report.location}: {_ESTIMATE_CAUSE}")
        if revises and get_original_id(report.evaluation_id) == get_original_id(revises.id):
            raise InputError(f"{report.location} has the reports of the evaluation to rescore")
        if not _has_shared_check(report.agent_names, results, suite):
            raise InputError(f"{report.location}: {_DISJOINT_CAUSE}")
    except InputError as error:
        raise InputError(f"{suite.name}: baseline: {error}") from None
    return report


def _load_baseline(store: Store, suite: Suite, baseline_id: str) -> Record:
    try:
        record = store.find(baseline_id)
    except InputError:
        record = None
    return require_usable_baseline(record, suite, baseline_id)


def require_usable_baseline(record: Record | None, suite: Suite, baseline_id: str) -> Record:
    """Return `record`, or raise InputError if it cannot be the baseline of `suite`."""
    # One message for all three causes, so that a tenant learns nothing about other tenants.
    if not record or record.evaluation.platform != suite.platform:
        scope = (
            f" of Platform {suite.platform}"
            if suite.platform
            else " without a Platform, nor a directory"
        )
        cause = f"it is not the id of exactly one evaluation{scope}"
    elif not record.verdict:
        cause = "that evaluation has not finished"
    elif record.verdict.estimate:
        cause = _ESTIMATE_CAUSE
    elif not _has_shared_case(record, suite):
        cause = _DISJOINT_CAUSE
    else:
        return record
    raise InputError(f"{suite.name}: baseline {baseline_id!r}: {cause}")


def _is_baseline_eligible(record: Record, origin: str) -> bool:
    """Whether `record` is a full run that neither is nor resumes a rescore or a candidate.

    It must not have regressed from its own baseline. If `origin` is `cluster`, every attempt
    must also have run in the cluster.
    """
    if not record.verdict or record.verdict.estimate:
        return False
    if record.verdict.baseline and has_regressed(record.verdict.baseline):
        return False
    for attempt in iter_revisions(record):
        header = attempt.evaluation
        if header.purpose == "rescore" or CANDIDATE_LABEL in header.labels:
            return False
        if origin == "cluster" and header.origin != "cluster":
            return False
        if header.revises is None:
            return True
    return False


def _has_shared_case(record: Record, suite: Suite) -> bool:
    """Whether `record` scored a check that `suite` plans for the same case and agent."""
    results = (chunk.results for chunk in record.iter_chunks())
    return _has_shared_check(_list_agent_names(record.suite), results, suite)


def _has_shared_check(
    agent_names: Sequence[str], batches: Iterable[Sequence[Result]], suite: Suite
) -> bool:
    """`batches` are the results of an evaluation of `agent_names`, with no trial divided."""
    earlier = match_agents(agent_names, _list_agent_names(suite))
    scored_checks: dict[str, frozenset[_CheckKey]] = {}
    interned: dict[frozenset[_CheckKey], frozenset[_CheckKey]] = {}
    for results in batches:
        for case_id, keys in _group_scored_checks(results).items():
            frozen_keys = scored_checks.get(case_id, frozenset()).union(keys)
            scored_checks[case_id] = interned.setdefault(frozen_keys, frozen_keys)
    return any(
        (earlier.get(trial.agent), case.get_turn_id(index), check.metric) in scored_checks[case.id]
        for chunk_suite in suite.iter_chunks()
        for trial, _, case in chunk_suite.get_trials()
        if case.id in scored_checks
        for index, check in case.iter_checks()
    )


def _group_scored_checks(results: Sequence[Result]) -> dict[str, list[_CheckKey]]:
    """Return the checks of the trials with a known outcome, by case id."""
    grouped: dict[str, list[_CheckKey]] = {}
    for trial, trial_results in group_by_trial(results).items():
        if get_case_outcome(trial_results) != "unknown":
            keys = grouped.setdefault(trial.case, [])
            keys += [(trial.agent, result.turn, result.metric) for result in trial_results]
    return grouped


def _list_agent_names(suite: Suite) -> list[str]:
    """Return the names of the agents that have a planned trial."""
    selections = [agent_names for agent_names, _ in suite.summary.planned_counts]
    return [agent.name for agent in suite.agents if any(map(agent.is_selected_by, selections))]
