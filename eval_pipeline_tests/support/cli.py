"""Run the CLI in this process (fast) or in a subprocess (for signals and exit handling)."""

import contextlib
import io
import json
import subprocess
import sys
import time
from dataclasses import dataclass

from eval_pipeline.cli.main import run_command


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        [line] = self.lines
        return line


def cli(*arguments):
    """Run `eval-pipeline ARGUMENTS` in this process and return its exit code and output."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = run_command([str(word) for word in arguments])
        except SystemExit as exit:
            code = exit.code
    return CliResult(code, out.getvalue(), err.getvalue())


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "eval_pipeline", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_until(condition, description="the condition", timeout_seconds=60):
    """Poll `condition` and return its first truthy value. Fail the test on timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)
    return value
