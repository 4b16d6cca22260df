"""The entry point of the processes that the fault tests fork."""

import sys

from eval_pipeline.cli.main import run_command
from eval_pipeline.runtime.clock import use_clock
from eval_pipeline_tests.support.manual_clock import ManualClock


def run_and_exit(arguments):
    """Run the CLI and exit with its code; `multiprocessing` discards a target's return value."""
    with use_clock(ManualClock(speedup=20)):  # frequent flushes, so that kills interrupt writes
        sys.exit(run_command(arguments))
