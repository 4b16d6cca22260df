"""Resolving the user's inputs to the suites and records that a run or a rescore uses."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from eval_pipeline.analysis.requirements import has_requirement, validate_tag_thresholds
from eval_pipeline.engine.agent_sources import find_changed_sources
from eval_pipeline.engine.rescore import create_rescore
from eval_pipeline.engine.resume import resume_evaluations
from eval_pipeline.engine.stages import create_evaluations
from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_plugins, load_suites, resolve_project_file
from eval_pipeline.formats.option_validation import format_flag
from eval_pipeline.formats.suite_options import apply_options
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import InputError, Suite
from eval_pipeline.model.evaluation import RERUN_SUFFIX
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.model.verdict import get_case_outcome, group_by_trial
from eval_pipeline.reports import Report
from eval_pipeline.store import Record, Store

log = logging.getLogger(__name__)

_OPTIONS_REQUIRING_FILES = (
    *("system_config", "endpoint", "api", "route", "api_key_env", "max_tokens"),
    *("metrics", "tags", "conv_ids", "agent", "judge", "day", "sample"),
)


def select_suites(inputs: Inputs, store: Store, resume: str | bool) -> list[Suite]:
    """Load the suites that `inputs` names, or for a resume without files, the stored suite."""
    if inputs.only_failed:
        return [_select_failed_cases(load_suites(inputs), store.find(inputs.only_failed))]
    if inputs.has_source or not resume or (resume is True and resolve_project_file(inputs)):
        return load_suites(inputs)
    _reject_file_options(inputs)
    load_plugins(inputs)
    return [apply_options(store.find("last" if resume is True else resume).suite, inputs)]


def open_records(
    store: Store, suites: Sequence[Suite], origin: str, resume: str | bool = False
) -> list[Record]:
    """Return a new evaluation for each suite, or with `resume` the evaluations to continue.

    Pass the records to `release_locks_on_exit`. Raises InputError if a suite is invalid or cannot
    be resumed.
    """
    if resume:
        return resume_evaluations(store, suites, origin, resume)
    return create_evaluations(store, suites, origin)


def open_rescore(store: Store, earlier: Record, inputs: Inputs, origin: str) -> Record:
    """Create a rescore of `earlier` with the files and options of `inputs`. Raises InputError."""
    if inputs.has_source:
        is_live = any(agent.driver != RECORDED_DRIVER for agent in earlier.suite.agents)
        suites = load_suites(dataclasses.replace(inputs, has_agent_replies=is_live))
        suite = _find_matching_suite(earlier, suites)
        if not is_live and suite.repeats > earlier.suite.repeats:
            raise InputError(
                f"the cases record {suite.repeats} tries, but evaluation {earlier.id} has "
                f"{earlier.suite.repeats}; use `run` to score them all"
            )
        # Omitting a flag must not remove a requirement. A threshold of 0 does.
        tag_thresholds = earlier.suite.tag_thresholds | suite.tag_thresholds
        suite = suite.replace_settings(tag_thresholds=tag_thresholds)
    else:
        _reject_file_options(inputs)
        load_plugins(inputs)
        suite = apply_options(earlier.suite, inputs)
    names_other_agent = (inputs.agent or inputs.endpoint) and (
        _get_agent_locations(suite) != _get_agent_locations(earlier.suite)
    )
    if names_other_agent or find_changed_sources(earlier):
        log.warning(
            "the agent has changed since evaluation %s. A rescore uses the stored replies, so its "
            "verdict is about the earlier agent; use `run` to evaluate the current one",
            earlier.id,
        )
    if inputs.state and _get_state_functions(suite) != _get_state_functions(earlier.suite):
        log.warning("--state is not called: a rescore uses the states stored in %s", earlier.id)
    if inputs.simulator and suite.get_simulator() != earlier.suite.get_simulator():
        log.warning("--simulator is not called: a rescore uses the conversations in %s", earlier.id)
    return create_rescore(store, earlier, suite, origin)


def open_label_revision(
    store: Store, earlier: Record, inputs: Inputs, labels: Any, origin: str
) -> Record:
    """Create and return a revision of `earlier` with human labels applied.

    Args:
        store: The store of `earlier`.
        earlier: The evaluation that was reviewed.
        inputs: The options, of which only `plugin` and `no_agent_calls` may be set.
        labels: The table of labels.
        origin: The interface that creates the revision, as in `Evaluation.origin`.

    Raises:
        InputError: The labels are invalid, or `inputs` has a source or another option.
    """
    from eval_pipeline.engine.label_revision import create_label_revision

    defaults = Inputs(plugin=inputs.plugin, no_agent_calls=inputs.no_agent_calls)
    other_flags = [
        format_flag(name)
        for name, default in vars(defaults).items()
        if name not in ("files", "frame") and getattr(inputs, name) not in (default, [])
    ]
    if other_flags or inputs.has_source:
        raise InputError(
            f"--labels cannot be combined with {', '.join(other_flags) or 'new cases'}, because it "
            "scores nothing again; apply the labels, then rescore the new revision"
        )
    load_plugins(inputs)
    return create_label_revision(store, earlier, labels, origin)


def _get_state_functions(suite: Suite) -> set[object]:
    return {agent.state_function.get("function") for agent in suite.agents if agent.state_function}


def _get_agent_locations(suite: Suite) -> list[object]:
    return [
        agent.settings.get("function") or (agent.endpoint and agent.endpoint.url)
        for agent in suite.agents
    ]


def _reject_file_options(inputs: Inputs) -> None:
    """Raise InputError for options that apply only while files are loaded."""
    if option_names := [name for name in _OPTIONS_REQUIRING_FILES if getattr(inputs, name)]:
        flags = ", ".join(format_flag(name) for name in option_names)
        raise InputError(f"with {flags}, also give the file that has the cases")


def _find_matching_suite(earlier: Record, suites: list[Suite]) -> Suite:
    name = earlier.evaluation.suite.removesuffix(RERUN_SUFFIX)
    for suite in suites:
        if len(suites) == 1 or suite.name in (name, earlier.evaluation.suite):
            return suite
    raise InputError(f"the files contain no suite named {name}")


def _select_failed_cases(suites: list[Suite], earlier: Record) -> Suite:
    """Return the cases that did not pass, renamed so that their verdict is not the suite's.

    They include every required case, and the cases with a tag threshold that `earlier` lacks.
    """
    suite = _find_matching_suite(earlier, suites)
    failed_ids = set(_iter_failed_case_ids(Report.from_record(earlier)))
    ErrorCollector(f"{suite.name}: {e}" for e in validate_tag_thresholds(suite)).raise_if_any()
    if not any(case.id in failed_ids for case in suite.cases):
        raise InputError(
            f"--only-failed: {suite.name} has no failed or unknown case in {earlier.id}"
        )
    known_ids = {
        result.trial.case
        for result in (earlier.iter_results() if suite.tag_thresholds else ())
        if result.status == "PASS"
    }
    selected = (
        case
        for case in suite.cases
        if case.id in failed_ids
        or case.required
        or (has_requirement(suite, case) and case.id not in known_ids)
    )
    cases = collect_cases(selected, len(suite.agents) * suite.repeats)
    tags = {tag for case in cases if case.is_planned for tag in case.tags}
    return replace(
        suite,
        name=suite.name + RERUN_SUFFIX,
        cases=cases,
        baseline=None,
        baseline_directory=None,
        margin=None,
        max_regressions=None,
        tag_thresholds={tag: x for tag, x in suite.tag_thresholds.items() if tag in tags},
    )


def _iter_failed_case_ids(report: Report) -> Iterator[str]:
    """Yield the case id of each trial that did not pass, unless early stopping skipped it."""
    for chunk in report.record.iter_chunks():
        for trial, results in group_by_trial(chunk.results).items():
            if get_case_outcome(results) != "passed" and (
                not report.verdict.estimate or chunk.work_log.has_transcript(trial)
            ):
                yield trial.case
