"""A worker's main loop. It exchanges JSON lines with the evaluation over an inherited socket.

It sends `sources` whenever project modules load, and `data_files` whenever other project files are
opened. It sends `parameters` or `load_error` once, and after that an `outcome` for each request's
`id` and a `heartbeat` at intervals. Variables that the agent sets or reads from a `.env` file are
sent as `environment`, so that keys can be masked.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import json
import os
import queue
import select
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .calling import (
    LoadError,
    bind_arguments,
    check_state_parameters,
    encode_error,
    encode_result,
    encode_state,
    inspect_parameters,
    needs_event_loop,
)
from .data_files import DataFileMonitor
from .importing import import_function, watch_imports
from .sources import ModuleScanner

ENVIRONMENT_MARKER = b"\0environment\0"  # in the output pipe, precedes a JSON line of variables
HEARTBEAT_SECONDS = 0.05
MAX_EXECUTOR_THREADS = 4096  # the highest concurrency, so `asyncio.to_thread` never queues

_Encoder = Callable[[Any], dict[str, str]]


class _Server:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._socket = socket.socket(fileno=config["socket"])
        self._socket.set_inheritable(False)
        os.register_at_fork(after_in_child=self._close_in_child)
        self._send_lock = threading.RLock()
        self._scanner = ModuleScanner()
        self._output_descriptor = os.dup(2)  # the agent may redirect its standard error
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_EXECUTOR_THREADS))
        self._tasks: set[asyncio.Task[None]] = set()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def serve_requests(self) -> None:
        asyncio.set_event_loop(self._loop)
        watch_imports(self._send_sources)
        self._install_audit_hook()
        try:
            self._function = import_function(self._config["function"], self._send_sources)
            state_reference = self._config["state_function"]
            is_state_only = state_reference == self._config["function"]
            self._parameters = (True, []) if is_state_only else inspect_parameters(self._function)
            if state_reference:
                self._state_function = import_function(state_reference, self._send_sources)
                check_state_parameters(self._state_function)
        except LoadError as error:
            self._send_message({"load_error": str(error)})
            return
        self._send_sources(self._scanner.scan_modules())
        self._send_message({"parameters": self._parameters[1], "cpu": time.process_time()})
        threading.Thread(target=self._read_requests, daemon=True).start()
        self._schedule_heartbeat()
        self._loop.run_forever()

    def _close_in_child(self) -> None:
        """Let the evaluation see end-of-file when the worker dies, even if its forks survive."""
        self._send_lock = threading.RLock()
        if self._socket.fileno() >= 0:
            os.close(self._socket.detach())

    def _send_message(self, message: dict[str, Any]) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._send_lock, contextlib.suppress(OSError):
            self._socket.sendall(line)

    def _send_sources(self, digests: dict[str, str]) -> None:
        if digests:
            self._send_message({"sources": digests})

    def _send_variables(self, variables: dict[str, str]) -> None:
        """Use both channels, so that a key arrives before any reply or output that contains it."""
        self._send_message({"environment": variables})
        for name, value in variables.items():
            line = ENVIRONMENT_MARKER + json.dumps({name: value}).encode() + b"\n"
            if len(line) <= select.PIPE_BUF:  # a longer write is not atomic
                with contextlib.suppress(OSError):
                    os.write(self._output_descriptor, line)

    def _install_audit_hook(self) -> None:
        location = self._config["function"].rpartition(":")[0]
        monitor = DataFileMonitor(
            filter(None, (os.getcwd(), os.path.dirname(location))),
            lambda digests: self._send_message({"data_files": digests}),
            self._send_variables,
        )

        def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in monitor.EVENTS:
                monitor.handle_event(event, arguments)
            elif event == "os.putenv":
                name, value = map(os.fsdecode, arguments)
                self._send_variables({name: value})

        sys.addaudithook(handle_event)

    def _schedule_heartbeat(self) -> None:
        """Report an interval only if the event loop and the interpreter lock were available."""
        started_at, cpu_start = time.monotonic(), time.process_time()

        def send_heartbeat() -> None:
            elapsed = time.monotonic() - started_at
            if elapsed < 2 * HEARTBEAT_SECONDS and time.process_time() - cpu_start < elapsed / 4:
                self._send_message({"heartbeat": elapsed})
            self._schedule_heartbeat()

        self._loop.call_later(HEARTBEAT_SECONDS, send_heartbeat)

    def _read_requests(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as lines:
            for line in lines:
                self._dispatch_request(json.loads(line))
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _bind_request(self, request: dict[str, Any]) -> tuple[functools.partial[Any], _Encoder]:
        """A request whose `messages` is None is for the state function."""
        messages, conversation_id = request["messages"], request["conversation_id"]
        if messages is None:
            return functools.partial(self._state_function, conversation_id), encode_state
        question, reply_keys = messages[-1]["content"], self._config["reply_keys"]
        call = bind_arguments(self._function, self._parameters, messages, conversation_id)
        return call, lambda value: encode_result(value, question, *reply_keys)

    def _dispatch_request(self, request: dict[str, Any]) -> None:
        call_id, (call, encode) = request["id"], self._bind_request(request)
        if needs_event_loop(call.func):
            self._loop.call_soon_threadsafe(self._create_task, call_id, encode, call)
            return
        self._jobs.put(functools.partial(self._call_blocking, call_id, encode, call))
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._run_jobs, daemon=True).start()

    def _run_jobs(self) -> None:
        while True:
            contextvars.Context().run(self._jobs.get())
            self._idle_threads.release()

    def _call_blocking(self, call_id: int, encode: _Encoder, call: functools.partial[Any]) -> None:
        try:
            value = asyncio.run(call()) if inspect.iscoroutinefunction(call) else call()
            if inspect.isawaitable(value):
                self._loop.call_soon_threadsafe(self._create_task, call_id, encode, lambda: value)
                return
            outcome = encode(value)
        except BaseException as error:
            outcome = encode_error(error)
        self._send_outcome(call_id, outcome)

    def _create_task(
        self, call_id: int, encode: _Encoder, call: Callable[[], Awaitable[Any]]
    ) -> None:
        task = self._loop.create_task(self._call_async(call_id, encode, call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _call_async(
        self, call_id: int, encode: _Encoder, call: Callable[[], Awaitable[Any]]
    ) -> None:
        try:
            outcome = encode(await call())
        except BaseException as error:
            outcome = encode_error(error)
        self._send_outcome(call_id, outcome)

    def _send_outcome(self, call_id: int, outcome: dict[str, str]) -> None:
        self._send_sources(self._scanner.scan_modules())
        self._send_message({"id": call_id, "outcome": outcome, "cpu": time.process_time()})


def main() -> None:
    """Serve the function that the JSON in the first argument names, until the socket closes."""
    config = json.loads(sys.argv.pop(1))
    sys.path[:] = config["path"] or sys.path
    _Server(config).serve_requests()
