"""`eval-pipeline demo`."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from eval_pipeline.cli import dev
from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_json, add_store
from eval_pipeline.cli.verdict_output import print_verdict
from eval_pipeline.demo import serve_demo
from eval_pipeline.engine.evaluated import Evaluated
from eval_pipeline.formats.project import CLUSTER_VARIABLE, PROJECT_VARIABLE
from eval_pipeline.store import Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ui", action="store_true", help="leave the Dagster UI open afterwards")
    dev.add_port(parser)
    add_store(parser)
    add_json(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    store = Store(arguments.store)
    if arguments.ui:
        dev.check_ports(arguments.port)
    print("Evaluating the bundled bookshop agents through Dagster...", file=sys.stderr)
    from eval_pipeline.defs.local import open_local_home, run_suite_jobs

    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eval-pipeline-")))
        sources = stack.enter_context(serve_demo(directory))
        home = stack.enter_context(open_local_home(store)) if arguments.ui else None
        reports = dev.get_reports_url(arguments.port) if home else None
        for record in run_suite_jobs(sources, store, home, reports):
            print(file=sys.stderr)
            print_verdict(Evaluated(record), as_json=arguments.json)
        if not home:
            return PASSED  # the agents have weaknesses on purpose
        print(f"\nThe suites are in {directory}. Edit one and rerun a metric.", file=sys.stderr)
        project = stack.enter_context(dev.create_temporary_project(*sources))
        variables = {PROJECT_VARIABLE: str(project), CLUSTER_VARIABLE: ""}
        return dev.serve_ui(store, home, arguments.port, variables)
