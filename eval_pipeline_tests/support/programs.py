"""Real programs for the tests, fetched from conda-forge on first use and run on loopback."""

import asyncio
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from eval_pipeline_tests.support.cli import wait_until

# Not under a home directory: PostgreSQL runs as `nobody` when the tests run as root.
CACHE_DIRECTORY = Path(os.environ.get("TEST_PROGRAMS") or tempfile.gettempdir())
CACHE_DIRECTORY /= f"eval-pipeline-test-programs-{os.getuid()}"


@contextlib.contextmanager
def acquire_process_lock(name):
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def install_environment(name, *packages):
    """Install conda-forge `packages` in the cached environment `name`; return its `bin` path."""
    prefix, expected = CACHE_DIRECTORY / name, "\n".join(packages)
    with acquire_process_lock("install"):
        marker = prefix / "packages.txt"
        if not marker.exists() or marker.read_text() != expected:
            asyncio.run(_install_packages(prefix, packages))
            marker.write_text(expected)
    return prefix / "bin"


async def _install_packages(prefix, packages):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], list(packages), virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(
        records, prefix, cache_dir=CACHE_DIRECTORY / "downloads", show_progress=False
    )


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ServerProcess:
    """A server in its own process group. It can be stopped and started again."""

    def __init__(self, command, log, is_ready, *, stop_signal=signal.SIGTERM, **popen_options):
        self._command, self._is_ready, self._popen_options = (
            list(map(str, command)),
            is_ready,
            popen_options,
        )
        self._stop_signal = stop_signal
        self.log = Path(log)
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._popen_options,
            )
        try:
            wait_until(self._poll_readiness, self._command[0], timeout_seconds=180)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self.process.pid, self._stop_signal)
            self.process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _poll_readiness(self):
        assert self.process.poll() is None, self.log.read_text(errors="replace")[-3000:]
        with contextlib.suppress(OSError):
            return self._is_ready()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()
