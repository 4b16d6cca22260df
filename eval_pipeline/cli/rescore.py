"""`eval-pipeline rescore`."""

import argparse
import contextlib
import sys

from eval_pipeline.cli.options import add_inputs, add_outputs, build_inputs
from eval_pipeline.cli.verdicts import run_evaluations
from eval_pipeline.engine.selection import open_label_revision, open_rescore
from eval_pipeline.store import Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the evaluation whose transcripts to score")
    parser.add_argument(
        "--labels", metavar="FILE", help="human labels that override the judges; calls no judge"
    )
    add_inputs(parser)
    add_outputs(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    store = Store(arguments.store)
    earlier = store.find(arguments.id)
    inputs = build_inputs(arguments, no_agent_calls=True)
    with contextlib.redirect_stdout(sys.stderr):
        if arguments.labels is None:
            record = open_rescore(store, earlier, inputs, "cli")
        else:
            record = open_label_revision(store, earlier, inputs, arguments.labels, "cli")
    return run_evaluations([record], arguments)
