"""Starting and ending the process in which a function agent runs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from eval_pipeline.agents import worker
from eval_pipeline.agents.reply_parser import REPLY_FIELDS, TEXT_KEYS
from eval_pipeline.agents.worker_output import relay_output
from eval_pipeline.model import InputError, Json
from eval_pipeline.transport.secrets import register_environment_secrets

IMPORT_TIMEOUT_SECONDS = 300
SHUTDOWN_GRACE_SECONDS = 2
OUTPUT_DRAIN_SECONDS = 0.5  # a descendant outside the process group may keep the pipe open

# The working directory is dropped from `sys.path`, where it could shadow the standard library.
_BOOTSTRAP = """\
import sys
if sys.version_info < (3, 10): sys.exit("a function agent needs Python 3.10 or later")
sys.path[:] = filter(None, sys.path)
package = sys.modules["_eval_pipeline_worker"] = type(sys)("_eval_pipeline_worker")
package.__path__ = [sys.argv.pop(1)]
from _eval_pipeline_worker.server import main
main()
"""
# Its standard input closes when this process ends, even by SIGKILL. It is a separate process
# because a worker that is stuck in native code could not react.
_WATCHDOG = "/bin/sh", "-c", "read line; kill -s KILL 0"


def get_interpreter(settings: Json) -> str:
    """Return the agent's `python`, else the active virtual environment's, else this process's."""
    if python := settings.get("python"):
        return str(python)
    environment = os.environ.get("VIRTUAL_ENV")
    if environment and os.path.realpath(environment) != os.path.realpath(sys.prefix):
        return os.path.join(environment, "bin", "python")
    return sys.executable


class WorkerProcess:
    """A worker and its descendants, in a process group that cannot outlive this process.

    Attributes:
        socket: Carries the protocol. The worker's output is masked and sent to standard error.
        sources: The digests, by path, of the project modules that the import loaded.
        data_files: The digests, by path, of the other project files that it opened.
        parameters: The optional parameters that the function takes; None until it is imported.
        cpu_seconds: The worker's CPU time, as last reported.
    """

    def __init__(self, settings: Json) -> None:
        """Start importing the function in `settings`. Raises InputError if Python cannot start."""
        self._function, self._python = settings["function"], get_interpreter(settings)
        self.sources: dict[str, str] = {}
        self.data_files: list[dict[str, str | None]] = []
        self.parameters: list[str] | None = None
        self.cpu_seconds = 0.0
        self.socket, worker_socket = socket.socketpair()
        config = {
            "function": self._function,
            "state_function": settings.get("state_function"),
            "socket": worker_socket.fileno(),
            "path": list(map(str, sys.path)) if self._python == sys.executable else None,
            "reply_keys": [TEXT_KEYS, REPLY_FIELDS],
        }
        with worker_socket:
            try:
                self._process = subprocess.Popen(
                    [self._python, "-u", "-c", _BOOTSTRAP, worker.__path__[0], json.dumps(config)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    pass_fds=[worker_socket.fileno()],
                    process_group=0,
                )
            except OSError as error:
                self.socket.close()
                raise InputError(
                    f"cannot start the interpreter {self._python}: {error.strerror}; "
                    "choose one with --agent-python"
                ) from None
        self._watchdog = subprocess.Popen(
            _WATCHDOG,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self._process.pid,
        )
        register_environment_secrets()
        self._relay_thread = threading.Thread(
            target=relay_output, args=[self._process.stdout], daemon=True
        )
        self._relay_thread.start()

    def wait_until_ready(self) -> None:
        """Block until the function is imported. Kills the worker and raises InputError if not."""
        try:
            self.socket.settimeout(IMPORT_TIMEOUT_SECONDS)
            # Unbuffered, so that no later message is consumed.
            with self.socket.makefile("rb", buffering=0) as lines:
                while self.parameters is None:
                    self.handle_startup_message(json.loads(lines.readline() or "null"))
        except TimeoutError:
            self.kill_group()
            raise self.create_timeout_error() from None
        except BaseException:
            self.kill_group()
            raise

    def handle_startup_message(self, message: dict[str, Any] | None) -> None:
        """Apply a message sent during the import; None is end-of-file. Raises InputError."""
        if message is None:
            raise InputError(
                f"{self._python} {self.describe_exit()} while importing {self._function}"
            )
        register_environment_secrets(message.get("environment", {}))
        if "load_error" in message:
            raise InputError(message["load_error"])
        if "data_files" in message:
            self.data_files.append(message["data_files"])
        elif "sources" in message:
            self.sources = message["sources"] | self.sources
        self.parameters, self.cpu_seconds = message.get("parameters"), message.get("cpu", 0.0)

    def create_timeout_error(self) -> InputError:
        """Return the error for an import that does not finish."""
        return InputError(f"importing {self._function} took over {IMPORT_TIMEOUT_SECONDS} s")

    def describe_exit(self) -> str:
        """Return how the worker ended, after its socket has closed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        self.kill_group()
        code = self._process.returncode
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with code {code}"

    def request_exit(self) -> float:
        """Let the worker run its exit handlers. Returns the monotonic deadline for them."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        return time.monotonic() + SHUTDOWN_GRACE_SECONDS

    def is_running(self) -> bool:
        """Return whether the worker has not exited."""
        return self._process.poll() is None

    def kill_group(self) -> None:
        """Kill the worker and its descendants. The caller closes `socket`."""
        if self._watchdog.returncode is None:  # until it is reaped, the group id cannot be reused
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._watchdog.communicate()
            self._process.wait()
            self._relay_thread.join(OUTPUT_DRAIN_SECONDS)
