"""Builds a Suite from traces and their flags."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from eval_pipeline.formats.check_flags import read_check_flags
from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import read_document
from eval_pipeline.formats.export_settings import read_export_settings
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.naming import derive_suite_name
from eval_pipeline.formats.refusal_judges import assign_refusal_judges
from eval_pipeline.formats.settings import read_settings
from eval_pipeline.formats.table.system import read_controls, read_judges
from eval_pipeline.formats.traces.calls import convert_time
from eval_pipeline.formats.traces.checks import CheckSelector
from eval_pipeline.formats.traces.conversation import build_turn
from eval_pipeline.formats.traces.corruption import iter_day_spans
from eval_pipeline.formats.traces.days import get_read_window, parse_day
from eval_pipeline.formats.traces.files import iter_trace_files, starts_as_otlp
from eval_pipeline.formats.traces.otlp import iter_spans
from eval_pipeline.formats.traces.span_index import SpanIndex, open_span_index
from eval_pipeline.formats.validation import MAX_CASES
from eval_pipeline.model import Agent, Case, InputError, Suite
from eval_pipeline.model.suite import RECORDED_DRIVER, compute_digest
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.transport.prices import Prices

MAX_ID_LENGTH = 100


class NoConversationsError(InputError):
    """The traces are readable, but have no agent traffic to evaluate."""


def read_traces(inputs: Inputs) -> Suite:
    """Return a suite with one recorded case for each conversation in the traces of `inputs`.

    Raises:
        NoConversationsError: There is no conversation, or none on `inputs.day`.
        InputError: A flag or a file is invalid.
        StoreError: S3 or a temporary file cannot be accessed.
    """
    suite, selector = _read_settings(inputs)
    locations, day = (
        list(dict.fromkeys(inputs.traces)),
        parse_day(inputs.day) if inputs.day else None,
    )
    source = ", ".join(locations) + (f" on {day}" if day else "")
    failure_counts = Counter[str]()
    with open_span_index(day) as index:
        file_count, warnings = _index_files(index, locations, day)
        index.select_conversations(inputs.seed or 0)
        totals = f"{_format_count(index.span_count, 'span')} in {_format_count(file_count, 'file')}"
        if not index.conversation_count:
            raise NoConversationsError(
                f"{source}: no agent conversation among {totals}; expected OTLP JSON with the "
                "attribute gen_ai.operation.name or openinference.span.kind"
            )
        if min(index.conversation_count, inputs.sample or MAX_CASES + 1) > MAX_CASES:
            raise InputError(f"{source}: more than {MAX_CASES:,} conversations; pass --sample")
        forbidden_tools = read_check_flags(inputs).forbidden_tools or ()
        cases = _iter_cases(index, inputs.sample, Prices(suite.prices), forbidden_tools, bool(day))
        suite = _attach_cases(suite, selector, _count_failures(cases, failure_counts))
    conversations = _format_count(index.conversation_count, "conversation")
    notes = [f"read       {source} as traces: {totals}, {conversations}"]
    if len(suite.cases) < index.conversation_count:
        notes.append(f"sample     {len(suite.cases):,} conversations, seed {inputs.seed or 0}")
    if count := index.ignored_trace_count:
        notes.append(
            f"ignored    {_format_count(count, 'trace')} without agent, model or tool spans"
        )
    if failure_counts:
        causes = ", ".join(f"{count:,} {kind}" for kind, count in failure_counts.most_common())
        warnings.append(f"conversations that cannot be scored, and count as unknown: {causes}")
    return suite.replace_settings(
        notes=tuple(notes), warnings=tuple(f"{source}: {warning}" for warning in warnings)
    )


def build_trace_suite(inputs: Inputs, cases: Iterable[Case] = ()) -> Suite:
    """Return the suite of `inputs` without reading its traces.

    Args:
        inputs: The flags, which select the checks and judges.
        cases: Conversations that `read_traces` returned earlier. Their checks are replaced.

    Raises:
        InputError: A flag is invalid.
    """
    return _attach_cases(*_read_settings(inputs), cases)


def _read_settings(inputs: Inputs) -> tuple[Suite, CheckSelector]:
    system = read_document(inputs.system_config) if inputs.system_config else None
    settings, panel = read_settings(system), read_judges(inputs.judge, system)
    location = inputs.traces[0].removesuffix(".gz")
    if "://" in location:  # the bucket and the whole prefix, as the name of one file
        location = "-".join(Path(location).parts[1:]) + ".json"
    suite = Suite(
        derive_suite_name(location, (), inputs),
        (),
        (Agent(RECORDED_DRIVER, RECORDED_DRIVER),),
        panel=panel,
        prices=settings.build_price_table(),
        controls=read_controls(settings, system),
        outputs=read_export_settings(system),
    )
    return suite, CheckSelector(inputs, bool(panel.judges))


def _attach_cases(suite: Suite, selector: CheckSelector, cases: Iterable[Case]) -> Suite:
    suite = replace(suite, cases=collect_cases(map(selector.apply_checks, cases)))
    return assign_refusal_judges(suite, suite.panel)


def _index_files(
    index: SpanIndex, locations: Sequence[str], day: date | None
) -> tuple[int, list[str]]:
    """Add the spans under `locations`. Return the number of files read, and warnings."""
    modified_since = convert_time(get_read_window(day)[0]) if day else None
    file_count, skipped_files, corrupt_count, first_error = 0, [], 0, ""

    def count_corrupt_part(error: str) -> None:
        nonlocal corrupt_count, first_error
        corrupt_count, first_error = corrupt_count + 1, first_error or error

    for location in locations:
        for file in iter_trace_files(location, modified_since):
            with file.open_stream() as stream:
                if file.is_required or starts_as_otlp(stream):
                    index.add_spans(
                        iter_day_spans(stream, file, day, count_corrupt_part)
                        if day
                        else iter_spans(stream, file.location)
                    )
                    file_count += 1
                else:
                    skipped_files.append(file.location)
    warnings = []
    if skipped_files:
        files = _format_count(len(skipped_files), "file")
        warnings.append(f"not OTLP JSON, so not read: {files}, such as {skipped_files[0]}")
    if corrupt_count:
        parts = _format_count(corrupt_count, "corrupt part")
        warnings.append(f"skipped {parts} with spans of other days, such as {first_error}")
    return file_count, warnings


def _iter_cases(
    index: SpanIndex,
    sample_size: int | None,
    prices: Prices,
    forbidden_tools: Collection[str],
    is_one_day: bool,
) -> Iterator[Case]:
    # Earlier turns may belong to an earlier day, so only a forbidden call needs its spans.
    earlier_tools = forbidden_tools if is_one_day else None
    # Without a conversation id, each earlier turn is a case of its own, unless its trace is lost.
    lost_tools = [name for name in forbidden_tools if not index.has_tool_span(name)]
    agent_tools = index.find_agent_tools()
    for id, has_id, traces in index.iter_conversations(sample_size):
        turn = build_turn(id, traces, prices, earlier_tools if has_id else lost_tools, agent_tools)
        case_id = sanitize_line(id).strip()[:MAX_ID_LENGTH]
        yield Case(case_id if case_id == id else f"{case_id} {compute_digest(id)[:12]}", (turn,))


def _count_failures(cases: Iterable[Case], counts: Counter[str]) -> Iterator[Case]:
    for case in cases:
        if (reply := case.turns[0].supplied) and reply.failure and not reply.failure.unusable:
            counts[reply.failure.kind] += 1
        yield case


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
