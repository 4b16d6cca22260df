"""Builds a Suite from a table and its flags."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from urllib.parse import urlsplit

from eval_pipeline.formats.agent_specs import parse_agent_specs
from eval_pipeline.formats.check_flags import read_check_flags
from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import read_document
from eval_pipeline.formats.export_settings import read_export_settings
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.naming import derive_suite_name
from eval_pipeline.formats.refusal_judges import assign_refusal_judges
from eval_pipeline.formats.settings import read_settings
from eval_pipeline.formats.table.agents.agent import AGENT_FORMS, may_use_retrieval, read_agents
from eval_pipeline.formats.table.agents.history_support import require_history_support
from eval_pipeline.formats.table.case_filter import CaseFilter
from eval_pipeline.formats.table.cases import iter_cases
from eval_pipeline.formats.table.dialects.table import open_case_table
from eval_pipeline.formats.table.readers.header import describe_columns, format_headers
from eval_pipeline.formats.table.readers.rows import Table
from eval_pipeline.formats.table.row_groups import RowGroups
from eval_pipeline.formats.table.schema import columns
from eval_pipeline.formats.table.schema.checks import CORRECTNESS, EQUALS, TurnBuilder
from eval_pipeline.formats.table.schema.optional_fields import list_optional_fields, may_use_field
from eval_pipeline.formats.table.system import assign_embedding, read_controls, read_judges
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.expected import EQUALS_RULE
from eval_pipeline.metrics.refusal import REFUSAL
from eval_pipeline.model import Agent, Case, Check, InputError, Panel, Suite

MAX_DISPLAYED_ROWS = 10


def read_table(inputs: Inputs) -> Suite:
    """Return the suite for the table in `inputs`. Raises InputError listing every error found."""
    if len(inputs.files) > 1:
        raise InputError("give one table, and no other file with it")
    errors = ErrorCollector()
    system, settings, panel = None, read_settings(None), Panel()
    with errors:
        system = read_document(inputs.system_config) if inputs.system_config else None
        settings, panel = read_settings(system), read_judges(inputs.judge, system)
    table = groups = None
    cases: Sequence[Case] = ()
    case_filter = CaseFilter(inputs.tags, inputs.metrics)
    with errors:
        source = inputs.files[0] if inputs.files else inputs.frame
        has_metadata, optional_fields = _has_plugin_metric(inputs), list_optional_fields(inputs)
        has_agent = inputs.agent is not None or inputs.has_agent_replies
        table, rows = open_case_table(
            source,
            inputs.column,
            inputs.sheet,
            keep_unknown=has_metadata,
            optional_fields=optional_fields,
            has_agent=has_agent,
        )
        groups = RowGroups(table, rows, has_agent, optional_fields)
        errors += columns.find_header_errors(table, inputs.column, has_metadata)
        live = groups.is_live
        if groups.repeat_count > 1 and inputs.repeat not in (None, groups.repeat_count):
            errors.append(f"--repeat: {table.source} records {groups.repeat_count} tries")
        if live and inputs.agent is None and not inputs.no_agent_calls:
            errors.append(_describe_missing_agent(table))
        specs = parse_agent_specs(inputs.agent)
        has_retrieval = may_use_retrieval(inputs.api)
        is_chat_endpoint = specs and all(spec.is_url for spec in specs) and not has_retrieval
        may_report_contexts = not is_chat_endpoint if live else "contexts" in groups.fields
        turn_builder = TurnBuilder(
            inputs.metrics,
            bool(panel.judges),
            live,
            groups.fields,
            may_report_contexts,
            read_check_flags(inputs),
        )
        cases = collect_cases(
            case_filter.filter_cases(table.source, iter_cases(table, groups, turn_builder))
        )
    with errors:
        agents = read_agents(inputs, settings, case_filter.has_conversations)
        if case_filter.has_history and inputs.agent is not None:
            agents = tuple(map(require_history_support, agents))
    if groups and errors:  # which metrics apply is not known, so report every invalid cell
        errors += chain.from_iterable(groups.deferred_errors.values())
    errors.raise_if_any()
    assert table and groups

    suite = Suite(
        _build_suite_name(inputs, agents),
        cases,
        agents,
        repeats=groups.repeat_count,
        panel=panel,
        prices=settings.build_price_table(),
        controls=read_controls(settings, system),
        outputs=read_export_settings(system),
        omissions=case_filter.omitted.build_omissions(
            has_omitted_checks=turn_builder.has_omitted_checks
        ),
    )
    suite = assign_embedding(assign_refusal_judges(suite, panel))
    metrics = sorted({id.partition("#")[0] for id in suite.get_metric_ids()})
    for field, messages in groups.deferred_errors.items():
        if may_use_field([*metrics, *inputs.metrics], field, has_metadata):
            errors += messages
        else:
            table.warnings.append(f"{messages[0]} (ignored, as no check reads this column)")
    errors.raise_if_any()
    ErrorCollector(
        _find_ineffective_options(table, suite, metrics, inputs, turn_builder)
    ).raise_if_any()
    warnings = (*table.warnings, *_iter_warnings(table, groups, case_filter, inputs))
    warnings += tuple(_find_unapplied_checks(table, case_filter, turn_builder))
    if system and system.data.get("metrics_metadata"):
        warnings += (system.format_error(["metrics_metadata"], "is not applied to a table"),)
    return suite.replace_settings(
        warnings=warnings, notes=tuple(_iter_notes(table, groups.row_count, metrics, panel))
    )


def _has_plugin_metric(inputs: Inputs) -> bool:
    """Only a plugin can read unknown columns, so they are otherwise neither stored nor hashed."""
    modules = (
        getattr(metric.batch or metric.function, "__module__", None) or ""
        for id in inputs.metrics
        if (metric := find_metric(id))
    )
    return bool(inputs.added_metrics) or any(
        not module.startswith("eval_pipeline.metrics.") for module in modules
    )


def _describe_missing_agent(table: Table) -> str:
    return (
        f"{table.source}: pass --agent ({AGENT_FORMS}), or to score answers that are in the table, "
        f"--column response=HEADER; {describe_columns(table.header)}"
    )


def _build_suite_name(inputs: Inputs, agents: Sequence[Agent]) -> str:
    """Name the suite by its cases, agent and metrics, since only such runs are comparable."""
    locations = [
        _get_agent_location(agent, spec.target) if not spec.name else None
        for agent, spec in zip(agents, parse_agent_specs(inputs.agent), strict=False)
    ]
    agent_parts = sorted(zip_longest((agent.name for agent in agents), locations))
    parts = [inputs.sheet, *(part for pair in agent_parts for part in reversed(pair))]
    return derive_suite_name(
        inputs.files[0] if inputs.files else "frame", list(filter(None, parts)), inputs
    )


def _get_agent_location(agent: Agent, target: object) -> str | None:
    if agent.driver == "function" and isinstance(target, str):
        return Path(target.rpartition(":")[0]).name.removesuffix(".py")
    if agent.endpoint and agent.driver != "http":
        return urlsplit(agent.endpoint.url).netloc
    return None


def _find_ineffective_options(
    table: Table,
    suite: Suite,
    metrics: list[str],
    inputs: Inputs,
    turn_builder: TurnBuilder,
) -> Iterator[str]:
    """Yield an error for each flag that would have no effect, or if there is nothing to check."""
    for id in inputs.metrics:
        if id.partition("#")[0] not in metrics:
            cause = turn_builder.list_check_errors(Check(id), suite.cases[0].turns[0])
            yield f"--metrics: no row has what {id} needs" + (f" ({cause[0]})" if cause else "")
    if not metrics and not inputs.metrics:
        yield (
            f"{table.source}: no row has anything to check; fill a column such as expected or "
            f"contains, map one with --column expected=HEADER, or let any answer pass with "
            f"--metrics assert:answered; {describe_columns(table.header)}"
        )
    elif (
        inputs.judge
        and not (suite.summary.has_simulations and not inputs.simulator)
        and not any((m := find_metric(id)) and (m.judged or m.variant) for id in metrics)
    ):
        yield (
            "--judge has nothing to judge; add an expected column, or name a judged metric "
            f"with --metrics; {describe_columns(table.header)}"
        )


def _iter_warnings(
    table: Table, groups: RowGroups, case_filter: CaseFilter, inputs: Inputs
) -> Iterator[str]:
    ignored = [] if _has_plugin_metric(inputs) else columns.list_unused_headers(table)
    offline = not groups.is_live
    if not offline:
        unused_fields = (*columns.RECORDED_FIELDS, "repeat")
        ignored += [table.columns[field] for field in unused_fields if field in table.columns]
    if offline or "goal" not in table.columns:
        simulation_fields = "goal", "persona", "max_turns"
        ignored += [table.columns[field] for field in simulation_fields if field in table.columns]
    if ignored:
        yield f"{table.source}: columns not used: {format_headers(ignored)}"
    if not offline and inputs.agent is None:
        yield _describe_missing_agent(table)
    if unchecked_rows := case_filter.unchecked_rows:
        row_list = _format_row_numbers(unchecked_rows)
        yield f"{table.source}: nothing to check, so not run and not counted: {row_list}"
    try_counts = case_filter.try_counts.items()
    if count := sum(cases for tries, cases in try_counts if tries < groups.repeat_count):
        yield (
            f"{table.source}: fewer than {groups.repeat_count} tries of {count:,} "
            f"case{'s' * (count > 1)}; each missing try counts as unknown"
        )
    if offline and (unanswered_rows := case_filter.unanswered_rows):
        yield f"{table.source}: no response, so cannot pass: {_format_row_numbers(unanswered_rows)}"


def _find_unapplied_checks(
    table: Table, case_filter: CaseFilter, turn_builder: TurnBuilder
) -> Iterator[str]:
    """Warn of the columns that `--metrics` replaces, and the rows that its metrics skip."""
    if headers := [table.columns.get(f, f) for f in turn_builder.list_replaced_fields()]:
        names = format_headers(headers)
        yield f"{table.source}: not checked, as --metrics omits their metrics: {names}"
    for id, row_numbers in case_filter.skipped_rows.items():
        if row_numbers:
            yield f"{table.source}: {id} does not apply to {_format_row_numbers(row_numbers)}"


def _iter_notes(table: Table, row_count: int, metrics: list[str], panel: Panel) -> Iterator[str]:
    rows = f"{row_count} row{'s' * (row_count > 1)}"
    yield f"read       {table.source} as {table.description}: {rows}"
    for field, header in table.columns.items():
        yield f"column     {field} from {header!r}"
    if EQUALS in metrics and "expected" in table.columns:
        yield f"expected   {EQUALS_RULE}; for free text use --judge or a contains column"
    if REFUSAL in metrics and panel.judges:
        yield f"refusal    decided by {', '.join(judge.id for judge in panel.get_judges(REFUSAL))}"
    if CORRECTNESS in metrics and panel.judges:
        judges = ", ".join(judge.id for judge in panel.get_judges(CORRECTNESS))
        vote = f" ({panel.strategy})" if len(panel.judges) > 1 else ""
        yield f"expected   compared with the reply by {judges}{vote}"


def _format_row_numbers(numbers: Sequence[int]) -> str:
    suffix = (
        f" and {len(numbers) - MAX_DISPLAYED_ROWS} more"
        if len(numbers) > MAX_DISPLAYED_ROWS
        else ""
    )
    return (
        f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:MAX_DISPLAYED_ROWS]))}{suffix}"
    )
