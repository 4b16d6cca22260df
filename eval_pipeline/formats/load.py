"""Loads suites from `Inputs`, dispatching on the input format."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from eval_pipeline.formats.case_lists import is_case_list
from eval_pipeline.formats.check_flags import remove_check_flags
from eval_pipeline.formats.chunking import chunk_suite
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.option_validation import (
    reject_inapplicable_flags,
    validate_options,
)
from eval_pipeline.formats.plugins import load_plugin
from eval_pipeline.formats.project import find_project, is_project, read_project
from eval_pipeline.formats.project_errors import locate_entry_errors
from eval_pipeline.formats.requirements import format_tag_thresholds, parse_tag_thresholds
from eval_pipeline.formats.suite_options import apply_options, is_worker_agent
from eval_pipeline.formats.traces.files import is_trace_source
from eval_pipeline.formats.validation import (
    ErrorCollector,
)
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.validation import collect_warnings
from eval_pipeline.model import Case, InputError, Suite
from eval_pipeline.runtime.interpreter import pause_gc

TABLE_SUFFIXES = {
    ".csv",
    ".tsv",
    ".xlsx",
    ".jsonl",
    ".parquet",
    ".xls",
    ".xlsm",
    ".ods",
    ".numbers",
}


def load_suites(inputs: Inputs) -> list[Suite]:
    """Return the suites that `inputs` selects, with its options applied.

    Raises:
        InputError: The files or options are invalid. It lists every error found.
    """
    project = resolve_project_file(inputs)
    suites = _load_project_suites(project, inputs) if project else _load_source_suites(inputs)
    uses_workers = any(is_worker_agent(a) or a.state_function for s in suites for a in s.agents)
    if inputs.agent_python and not uses_workers:
        raise InputError("--agent-python applies only to FILE.py:FUNCTION and MODULE:FUNCTION")
    return suites


def load_trace_settings(inputs: Inputs, cases: Iterable[Case] | None = None) -> Suite:
    """Return the suite of `inputs.traces` without reading them.

    Args:
        inputs: The options, whose checks replace those of `cases`.
        cases: Conversations that were read from traces earlier. Default: none.

    Raises:
        InputError: The options are invalid.
    """
    return _load_trace_suite(inputs, () if cases is None else cases)


def _load_trace_suite(inputs: Inputs, cases: Iterable[Case] | None) -> Suite:
    """Read the conversations, unless they are given as `cases`."""
    from eval_pipeline.formats.traces.suite import build_trace_suite, read_traces

    reject_inapplicable_flags(inputs, "traces")
    validate_options(inputs)
    load_plugins(inputs)
    suite = read_traces(inputs) if cases is None else build_trace_suite(inputs, cases)
    return apply_options(_add_check_warnings(suite), remove_check_flags(inputs))


def _load_source_suites(inputs: Inputs) -> list[Suite]:
    if inputs.traces or (inputs.files and _are_traces(inputs)):
        inputs = dataclasses.replace(inputs, files=(), traces=(*inputs.traces, *inputs.files))
        return [_load_trace_suite(inputs, None)]
    errors = ErrorCollector()
    suites: list[Suite] = []
    with errors:
        load_plugins(inputs)
        try:
            with pause_gc():
                suites = _read_suites(inputs)
        except MemoryError:
            source = ", ".join(map(str, inputs.files)) or inputs.eval_data or "the table"
            raise InputError(f"{source}: too large for the available memory; split it") from None
    with errors:
        validate_options(inputs)
    if inputs.name and len(suites) > 1:
        errors.append("--name applies to a single suite; select one with --suite")
    errors.raise_if_any()
    suites = [apply_options(_add_check_warnings(suite), inputs) for suite in suites]
    # The readers size their chunks for one trial of each case.
    return [chunk_suite(s) if len(s.agents) * s.repeats > 1 else s for s in suites]


def _are_traces(inputs: Inputs) -> bool:
    return not inputs.eval_data and any(map(is_trace_source, inputs.files))


def _add_check_warnings(suite: Suite) -> Suite:
    if not any(metric.warn for id in suite.get_metric_ids() if (metric := find_metric(id))):
        return suite
    return suite.replace_settings(warnings=(*suite.warnings, *collect_warnings(suite.cases)))


def resolve_project_file(inputs: Inputs) -> Path | None:
    """Return the project file that `inputs` names, or the default one if it names no source."""
    if len(inputs.files) == 1 and is_project(inputs.files[0]):
        return Path(inputs.files[0])
    return None if inputs.has_source else find_project()


def _load_project_suites(project: Path, flags: Inputs) -> list[Suite]:
    """Load every project entry. `flags` override each entry, except `--suite`, which filters."""
    validate_options(flags)
    defaults = vars(Inputs())
    overrides = {
        name: value
        for name, value in vars(flags).items()
        if name not in ("files", "suite")
        and (value is not None if defaults[name] is None else value)
    }
    errors, suites = ErrorCollector(), []
    for entry in read_project(project):
        with errors, locate_entry_errors(entry.document):
            inputs = _override_inputs(entry.build_inputs(), overrides)
            settings = load_trace_settings(inputs) if inputs.traces and flags.suite else None
            if settings and settings.name != flags.suite:
                suites.append(settings)  # only its name is needed
            else:
                suites += _load_source_suites(inputs)
    errors.raise_if_any()
    names = [suite.name for suite in suites]
    if flags.suite and flags.suite not in names:
        raise InputError(f"--suite: {project} has no {flags.suite!r}, only {', '.join(names)}")
    if len({(suite.platform, suite.name) for suite in suites}) < len(suites):
        raise InputError(f"{project}: two suites have the same name ({', '.join(names)})")
    return [suite for suite in suites if flags.suite in (None, suite.name)]


def _override_inputs(inputs: Inputs, overrides: dict[str, Any]) -> Inputs:
    """Return `inputs` with `overrides`, keeping the thresholds of the tags that they omit."""
    if items := overrides.get("tag_threshold"):
        validate_options(Inputs(tag_threshold=inputs.tag_threshold))
        thresholds = parse_tag_thresholds(inputs.tag_threshold) | parse_tag_thresholds(items)
        overrides = overrides | {"tag_threshold": format_tag_thresholds(thresholds)}
    return dataclasses.replace(inputs, **overrides)


def load_plugins(inputs: Inputs) -> None:
    """Execute each file or module in `inputs.plugin`. Raises InputError if one fails."""
    for plugin in inputs.plugin:
        load_plugin(plugin)


def _read_suites(inputs: Inputs) -> list[Suite]:
    if not inputs.has_source:
        raise InputError("nothing to evaluate: give an EvalSuite file, a table, or --eval-data")
    if projects := [file for file in inputs.files if is_project(file)]:
        raise InputError(f"{projects[0]}: a project file is run by itself, not among other files")
    if inputs.eval_data:
        reject_inapplicable_flags(inputs, "Lightspeed files")
        from eval_pipeline.formats.lightspeed import read_lightspeed

        return [read_lightspeed(inputs)]
    has_table_file = any(Path(file).suffix.lower() in TABLE_SUFFIXES for file in inputs.files)
    if inputs.frame is not None or has_table_file or is_case_list(inputs):
        reject_inapplicable_flags(inputs, "tables")
        from eval_pipeline.formats.table import read_table

        return [read_table(inputs)]
    reject_inapplicable_flags(inputs, "EvalSuite files")
    from eval_pipeline.formats.evalsuite.files import read_evalsuites

    return list(map(chunk_suite, read_evalsuites(inputs)))
