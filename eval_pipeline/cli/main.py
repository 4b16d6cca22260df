"""`eval-pipeline`: parses the command line, runs the command and sets the exit code."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, cast

from eval_pipeline import __version__
from eval_pipeline.cli.parser import CommandParser
from eval_pipeline.cli.stale_reports import invalidate_on_usage_error, invalidate_output_directory
from eval_pipeline.runtime.interpreter import configure_dedicated_process, relax_gc
from eval_pipeline.runtime.supervisor import fork_supervised
from eval_pipeline.runtime.worker import stop_worker

PASSED, FAILED, BAD_INPUT, INCONCLUSIVE = 0, 1, 2, 3
MAX_DISPLAYED_ERRORS = 200

COMMANDS = {
    "demo": "evaluate bundled agents through Dagster, with no key, cluster or network",
    "init": "create a small example project",
    "run": "evaluate a table of cases, EvalSuites, Lightspeed files or traces",
    "validate": "check the inputs of `run`, and print the plan and cost; calls no model",
    "dev": "open the Dagster UI and daemon over these suites, or over the cluster's",
    "list": "list the evaluations in the store",
    "show": "show an evaluation's verdict and failing cases",
    "view": "serve the store's suites, trends and reports on loopback",
    "rescore": "score stored transcripts again, with no agent call",
    "compare": "test whether one evaluation is better or worse than another",
    "calibrate": "measure the judges against human labels",
    "cases": "write an evaluation's cases, or its failures, as tests for a live agent",
    "export": "send a stored evaluation to files, databases, Langfuse or MLflow",
    "gate": "exit 0 only if a cluster's suite has passed for what is deployed now",
    "request": "request a run of a cluster's suite; needs no permission to edit the suite",
    "prune": "delete old evaluations from the store",
}


def main() -> None:
    supervised = sys.argv[1:2] in (["run"], ["rescore"], ["validate"])  # these load plugins
    run_as_process(lambda: run_command(sys.argv[1:]), supervised=supervised)


def run_as_process(execute: Callable[[], int], *, supervised: bool = True) -> None:
    """Run a command as the whole of this process, and exit with its code.

    If `supervised`, a process that ends before `execute` returns exits with INCONCLUSIVE.
    """
    configure_dedicated_process()
    sys.modules.setdefault("httpx._main", cast(Any, None))  # skips httpx's CLI: 60 ms
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` leaves it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    set_exit_code = fork_supervised(INCONCLUSIVE) if supervised else lambda code: None
    if "--json" in sys.argv:  # redirect user code's and subprocesses' stdout to stderr
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may not be UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        with relax_gc():
            code = execute()
    except SystemExit as parser_exit:  # only argparse raises it outside the command
        code = BAD_INPUT if parser_exit.code else PASSED
    set_exit_code(code)
    stop_worker()
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    # A remaining thread, from user code or a background import, must not block the exit.
    exit_timer = threading.Timer(0.5 if code == INCONCLUSIVE else 3, os._exit, [code])
    exit_timer.daemon = True
    exit_timer.start()
    sys.exit(code)


def run_command(argv: Sequence[str]) -> int:
    return run_with_error_handling(parse_arguments(argv))


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(
        prog="eval-pipeline",
        description="Is this version of an LLM agent good enough to release?",
        epilog="Exit codes: 0 passed, 1 failed, 2 bad input, 3 inconclusive or could not finish.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            module = importlib.import_module(f"eval_pipeline.cli.{name}")
            module.configure_parser(command)
            command.set_defaults(execute=module.execute_command, argv=[parser.prog, *argv])
    with invalidate_on_usage_error([parser.prog, *argv]):
        return parser.parse_args(argv)


def run_with_error_handling(arguments: argparse.Namespace) -> int:
    """Run the parsed command and return its exit code, printing any exception as an error.

    No exception gives exit code 1, which is reserved for a failed verdict.
    """
    from eval_pipeline.transport.scrubbed_stream import scrub_standard_error

    arguments.is_output_reset = False  # a command sets it once `--output-dir` is its own
    with scrub_standard_error():
        code = _execute_command(arguments)
        if code in (BAD_INPUT, INCONCLUSIVE) and not arguments.is_output_reset:
            invalidate_output_directory(arguments.argv)
    return code


def _execute_command(arguments: argparse.Namespace) -> int:
    from eval_pipeline.model import EvalPipelineError, InputError
    from eval_pipeline.model.text import sanitize_line
    from eval_pipeline.transport.secrets import scrub_secrets

    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        level = os.environ.get("EVAL_PIPELINE_LOG", "WARNING").upper()
        if level not in logging.getLevelNamesMapping():
            raise InputError("EVAL_PIPELINE_LOG must be debug, info, warning or error")
        logging.getLogger("eval_pipeline").setLevel(level)
        return int(arguments.execute(arguments))
    except InputError as error:
        for message in error.problems[:MAX_DISPLAYED_ERRORS]:
            print(f"error: {sanitize_line(scrub_secrets(message))}", file=sys.stderr)
        if len(error.problems) > MAX_DISPLAYED_ERRORS:
            print(
                f"and {len(error.problems) - MAX_DISPLAYED_ERRORS} more problems", file=sys.stderr
            )
        return BAD_INPUT
    except EvalPipelineError as error:
        print(f"error: {sanitize_line(scrub_secrets(str(error)))}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception, SystemExit:
        print(scrub_secrets(traceback.format_exc()), file=sys.stderr)
    return INCONCLUSIVE
