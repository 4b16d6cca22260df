"""`lightspeed-eval`: `run --exit-zero`, under the name and defaults that existing CI jobs call."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from eval_pipeline.cli import run
from eval_pipeline.cli.main import run_as_process, run_with_error_handling
from eval_pipeline.cli.parser import CommandParser
from eval_pipeline.cli.stale_reports import invalidate_on_usage_error
from eval_pipeline.cli.verdicts import run_evaluations
from eval_pipeline.engine.exporting import get_export_entries
from eval_pipeline.model import Status


def main() -> None:
    run_as_process(lambda: run_command(sys.argv[1:]))


def run_command(argv: Sequence[str]) -> int:
    parser = CommandParser(
        prog="lightspeed-eval",
        description="Evaluate Lightspeed files. To exit with the verdict, use `eval-pipeline run`.",
        epilog="Exit codes: 0 finished, whatever the results; 2 bad input; 3 could not finish.",
    )
    run.configure_parser(parser)
    parser.set_defaults(
        system_config="config/system.yaml",
        eval_data="config/evaluation_data.yaml",
        exit_zero=True,
        execute=execute_command,
        argv=[parser.prog, *argv],
    )
    with invalidate_on_usage_error([parser.prog, *argv]):
        arguments = parser.parse_args(argv)
    return run_with_error_handling(arguments)


def execute_command(arguments: argparse.Namespace) -> int:
    [record] = run.open_run_records(arguments)
    code = run_evaluations([record], arguments)
    status_counts = Counter(result.status for result in record.iter_results())
    counts = ", ".join(f"{status_counts[status]} {status}" for status in get_args(Status))
    entries = get_export_entries(record.suite, arguments.output_dir, implied=True)
    directory = next(entry["output_dir"] for entry in entries if entry["type"] == "file")
    print(f"Results: {counts}\nReports: {directory}", file=sys.stderr if arguments.json else None)
    return code
