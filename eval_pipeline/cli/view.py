"""`eval-pipeline view`."""

import argparse
import contextlib
import threading

from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_store
from eval_pipeline.cli.reports_server import HOST, serve_reports
from eval_pipeline.store import Store

DEFAULT_PORT = 3001  # the reports port of `dev`, so that links in Dagster's history stay valid


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_store(parser)
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help=f"the port on {HOST}; 0 for any free one (default: {DEFAULT_PORT})",
    )


def execute_command(arguments: argparse.Namespace) -> int:
    store = Store(arguments.store)
    with serve_reports(store, HOST, arguments.port) as url, contextlib.suppress(KeyboardInterrupt):
        print(f"The overview of {store.location} is at {url}/ (Ctrl-C stops it)", flush=True)
        threading.Event().wait()
    return PASSED
