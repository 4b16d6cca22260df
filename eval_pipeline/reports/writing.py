"""Write the six report files in one pass over an evaluation's trials."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO, Protocol

from eval_pipeline.reports.html import HtmlWriter
from eval_pipeline.reports.json_files import ResultsWriter, ScoreWriter
from eval_pipeline.reports.junit import JunitWriter
from eval_pipeline.reports.last_known import LastKnownWriter
from eval_pipeline.reports.markdown import render_markdown
from eval_pipeline.reports.overview import OVERVIEW_FILE, Overview, OverviewAccumulator
from eval_pipeline.reports.parquet import ParquetWriter
from eval_pipeline.reports.report import Report
from eval_pipeline.reports.trial_entry import TrialEntry, iter_entry_batches
from eval_pipeline.runtime.background import open_serial_executor
from eval_pipeline.runtime.interpreter import pause_gc


class ReportWriter(Protocol):
    """Writes one report to `file`. `stack` closes its resources, before `file` is closed."""

    def __init__(self, report: Report, file: IO[bytes], stack: ExitStack) -> None: ...

    def add_entries(self, entries: Sequence[TrialEntry]) -> None: ...

    def finish_file(self, overview: Overview) -> None: ...


_WRITER_TYPES: dict[str, type[ReportWriter]] = {
    "results.parquet": ParquetWriter,
    "score.json": ScoreWriter,
    "results.json": ResultsWriter,
    "junit.xml": JunitWriter,
    "report.html": HtmlWriter,
}


def write_reports(report: Report) -> None:
    """Store the report files and set `report.overview`. Raises StoreError.

    Each file is replaced atomically, so an error leaves no incomplete file.
    """
    record = report.record
    with pause_gc(), ExitStack() as stack:
        accumulator = OverviewAccumulator(report, stack)
        last_known_writer = LastKnownWriter(report, stack)
        writers = []
        for name, writer_type in _WRITER_TYPES.items():
            file_stack = stack.enter_context(ExitStack())
            file = file_stack.enter_context(record.reports.open_writer(name))
            writers.append((writer_type(report, file, file_stack), file_stack))
        for entries in iter_entry_batches(report):
            accumulator.add_entries(entries)
            last_known_writer.add_entries(entries)
            for writer, _ in writers:
                writer.add_entries(entries)
        report.overview = overview = accumulator.build_overview()
        with open_serial_executor() as submit:  # syncs or uploads one file while the next renders
            for writer, file_stack in writers:
                writer.finish_file(overview)
                submit(file_stack.close)
            record.reports.write_file("summary.md", render_markdown(report))
            if record.count_chunks() > 1:
                record.write_json(OVERVIEW_FILE, overview)
    del report.history  # closes its temporary database
