"""Time whole processes against the stub server."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from eval_pipeline_tests.support.programs import ServerProcess, find_free_port, is_listening

CLI_PATH = Path(sys.executable).with_name("eval-pipeline")
# The timer is a separate small process, because a child inherits its parent's peak memory.
_TIMER = """
import os, subprocess, sys, time
started = time.perf_counter()
usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=2).pid, 0)[2]
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


@contextlib.contextmanager
def start_stub_server(*options: object) -> Iterator[str]:
    """Start the stub server with the command-line `options`, and yield its URL."""
    port = find_free_port()
    command = [sys.executable, "-m", "benchmarks.stub", "--port", port, *options]
    with tempfile.NamedTemporaryFile() as log:
        with ServerProcess(command, log.name, lambda: is_listening(port)):
            yield f"http://127.0.0.1:{port}"


def measure_command(
    command: Sequence[object], directory: Path, environment: Mapping[str, str] | None = None
) -> Measurement:
    """Run `command` and return its wall time, CPU time, peak memory and output."""
    env = {**os.environ, "OPENAI_API_KEY": "unused", **(environment or {})}
    with tempfile.TemporaryFile("w+") as output:
        timer = [sys.executable, "-S", "-c", _TIMER, *map(str, command)]
        timer_output = subprocess.check_output(timer, cwd=directory, env=env, stderr=output)
        output.seek(0)
        seconds, cpu, megabytes = map(float, timer_output.split())
        return Measurement(seconds, cpu, megabytes, output.read())


def write_yaml(path: Path, *documents: object) -> Path:
    path.write_text(yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False))
    return path
