"""Runs evaluations to their verdicts, and prints the results and how to resume."""

import argparse
import asyncio
import contextlib
import shlex
import sys
from collections.abc import Iterable, Sequence

from eval_pipeline.cli.main import INCONCLUSIVE, PASSED
from eval_pipeline.cli.parser import set_flag
from eval_pipeline.cli.progress import show_progress
from eval_pipeline.cli.verdict_output import get_exit_code, print_verdict
from eval_pipeline.engine.evaluated import Evaluated
from eval_pipeline.engine.exporting import stream_exports
from eval_pipeline.engine.locking import release_locks_on_exit
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.stages import ResultsCallback
from eval_pipeline.model import StoreError, Suite, Verdict
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.reports import Report
from eval_pipeline.reports.output_directory import (
    copy_reports,
    reset_output_directory,
    reset_subdirectories,
)
from eval_pipeline.store import Record
from eval_pipeline.store.layout import encode_path_segment
from eval_pipeline.transport.scrubbed_stream import scrub_standard_error


def run_evaluations(records: Sequence[Record], arguments: argparse.Namespace) -> int:
    """Run and export each of `records`, print its verdict, and return the exit code."""
    with release_locks_on_exit(records):
        return _run_records(records, arguments)


def _run_records(records: Sequence[Record], arguments: argparse.Namespace) -> int:
    outputs = _reset_output_directories(records, arguments.output_dir)
    arguments.is_output_reset = True
    outcomes, has_export_failure = [], False
    for record, output in zip(records, outputs, strict=True):
        with stream_exports(record, output, implied=True) as exported:
            try:
                report = _run_with_progress(record, exported.on_results)
            except KeyboardInterrupt, StoreError:
                print(
                    f"Stopped. To continue:\n  {_build_resume_command(records, arguments)}",
                    file=sys.stderr,
                )
                if output:
                    with contextlib.suppress(StoreError):
                        copy_reports(record, output)
                raise
            print_verdict(Evaluated(record, output), as_json=arguments.json, report=report)
        verdict = report.verdict
        is_resumable = record.evaluation.purpose != "rescore" and not verdict.has_stale_replies
        if (verdict.cases.unknown and is_resumable) or verdict.needs_confirmation_trials:
            print(
                f"{_describe_next_step(verdict)}:\n  {_build_resume_command([record], arguments)}",
                file=sys.stderr,
            )
        outcomes.append(verdict.outcome)
        has_export_failure = has_export_failure or bool(exported.failures)
    code = PASSED if arguments.exit_zero else get_exit_code(outcomes)
    return code or (INCONCLUSIVE if has_export_failure else PASSED)


def _run_with_progress(record: Record, on_results: ResultsCallback | None) -> Report:
    # User code may print, and standard output is reserved for results.
    with (
        show_progress(record.evaluation.suite) as progress,
        scrub_standard_error(),  # before the progress bar's proxy wraps a long line
        contextlib.redirect_stdout(sys.stderr),
    ):
        return asyncio.run(run_evaluation(record, progress, on_results))


def _reset_output_directories(records: Sequence[Record], root: str | None) -> Sequence[str | None]:
    """Reset and return each record's output directory: subdirectories if there are several."""
    if not root:
        return [None] * len(records)
    if len(records) == 1:
        return [reset_output_directory(root)]
    return reset_subdirectories(root, [_get_subdirectory(record, records) for record in records])


def _get_subdirectory(record: Record, records: Sequence[Record]) -> str:
    header = record.evaluation
    has_duplicate_name = sum(other.evaluation.suite == header.suite for other in records) > 1
    names = (header.platform, header.suite) if has_duplicate_name else (header.suite,)
    return "/".join(map(encode_path_segment, names))


def print_warnings(suites: Iterable[Suite]) -> None:
    for suite in suites:
        for warning in suite.warnings:
            print(sanitize_line(f"warning: {suite.name}: {warning}"), file=sys.stderr)


def _describe_next_step(verdict: Verdict) -> str:
    if verdict.stop_kind == "cost_cap":
        return "To continue, raise --max-cost (it includes the amount already spent) and run"
    if verdict.needs_confirmation_trials and not verdict.cases.unknown:
        return "To run the missing confirmation trials"
    return "To run the remaining cases" if verdict.estimate else "To retry the unknown cases"


def _build_resume_command(records: Sequence[Record], arguments: argparse.Namespace) -> str:
    """Return the original command with `--resume`, so it keeps settings that are not stored."""
    resume_flags = ["--resume", records[0].id] if len(records) == 1 else ["--resume"]
    if not hasattr(arguments, "resume"):
        return shlex.join(
            ["eval-pipeline", "run", *resume_flags, "--store", records[0].store_location]
        )
    evaluation_id = records[0].id if len(records) == 1 else None
    return shlex.join(set_flag(arguments.argv, "--resume", evaluation_id))
