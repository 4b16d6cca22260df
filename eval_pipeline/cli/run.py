"""`eval-pipeline run`."""

import argparse
import contextlib
import sys

from eval_pipeline.cli.options import add_inputs, add_outputs, build_inputs
from eval_pipeline.cli.parser import set_flag
from eval_pipeline.cli.verdicts import print_warnings, run_evaluations
from eval_pipeline.engine.selection import open_records, select_suites
from eval_pipeline.engine.worker_jobs import prestart_worker, prestart_worker_for_file
from eval_pipeline.store import Record, Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    add_outputs(parser)
    parser.add_argument(
        "--only-failed",
        metavar="ID",
        help="run just the cases that did not pass in this evaluation",
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="ID",
        help="continue an evaluation, keeping its finished work (default: the suite's latest)",
    )


def execute_command(arguments: argparse.Namespace) -> int:
    return run_evaluations(open_run_records(arguments), arguments)


def open_run_records(arguments: argparse.Namespace) -> list[Record]:
    prestart_worker_for_file(arguments.eval_data)
    store = Store(arguments.store)
    if arguments.only_failed:  # in the command that resumes this run, `last` would mean this run
        evaluation_id = store.find(arguments.only_failed).id
        arguments.argv = set_flag(arguments.argv, "--only-failed", evaluation_id)
    with contextlib.redirect_stdout(sys.stderr):
        suites = select_suites(build_inputs(arguments), store, arguments.resume)
    prestart_worker(suites)
    print_warnings(suites)
    return open_records(store, suites, "cli", arguments.resume)
