"""`eval-pipeline show`."""

import argparse

from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_json, add_store
from eval_pipeline.cli.verdict_output import print_verdict
from eval_pipeline.engine.evaluated import Evaluated
from eval_pipeline.model import EvalPipelineError
from eval_pipeline.reports.output_directory import reset_output_directory
from eval_pipeline.store import Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", help="an id, a unique prefix or suffix of one, or `last`"
    )
    parser.add_argument("--all", action="store_true", help="list every case that did not pass")
    parser.add_argument("--output-dir", metavar="DIR", help="copy its reports here")
    add_store(parser)
    add_json(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    record = Store(arguments.store).find(arguments.id)
    if record.verdict is None:
        count = sum(chunk.work_log.count_transcripts() for chunk in record.iter_chunks())
        suite = record.suite
        unit = "cases" if suite.repeats == 1 == len(suite.agents) else "tries"
        raise EvalPipelineError(
            f"evaluation {record.id} has not finished "
            f"({count} of {suite.count_trials()} {unit} "
            f"collected); `eval-pipeline run --resume {record.id}` continues it"
        )
    output_directory = arguments.output_dir and reset_output_directory(arguments.output_dir)
    arguments.is_output_reset = True
    evaluated = Evaluated(record, output_directory)
    print_verdict(evaluated, as_json=arguments.json, every_case=arguments.all)
    return PASSED
