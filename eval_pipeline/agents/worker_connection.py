"""Concurrent calls to one worker process."""

import asyncio
import contextlib
import json
import time
from typing import Any, NamedTuple

from eval_pipeline.agents.worker.calling import MAX_REPLY_CHARACTERS
from eval_pipeline.agents.worker_process import IMPORT_TIMEOUT_SECONDS, WorkerProcess
from eval_pipeline.model import InputError
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.secrets import register_environment_secrets
from eval_pipeline.transport.sources import SourceVersions

MAX_MESSAGE_BYTES = 32 * MAX_REPLY_CHARACTERS  # two texts, of up to 12 bytes per character
MIN_RESPONSIVE_SHARE = 0.8  # of a call's time, for its timeout not to be attributed to others


class InterferenceError(Exception):
    """The call did not finish, and another call in the same worker may be the cause."""


class CallResult(NamedTuple):
    outcome: dict[str, str]
    latency: float
    cpu_seconds: float = 0.0  # of the whole worker


class WorkerConnection:
    """A worker's protocol state.

    Attributes:
        started: Resolves when the import ends, to None or to the error.
        is_alive: False once the process has ended.
        is_retired: A call was abandoned and may still be running, so the worker must be replaced.
        is_exclusive: The pool has reserved the worker for one conversation's call.
        lease_count: The number of calls that the pool has assigned to it.
    """

    def __init__(self, process: WorkerProcess, sources: SourceVersions) -> None:
        self.process = process
        self.started: asyncio.Future[InputError | None] = asyncio.Future()
        self.is_alive, self.is_retired, self.is_exclusive = True, False, False
        self.lease_count = 0
        self._sources = sources
        self._pending: dict[int, asyncio.Future[dict[str, Any] | None]] = {}
        self._call_count = 0
        self._responsive_seconds = 0.0
        self._reader_task = asyncio.create_task(self._read_messages())

    async def call_function(
        self, messages: list[dict[str, str]] | None, conversation_id: str | None, timeout: float
    ) -> CallResult:
        """Call the function once `started` has resolved; the state function if `messages` is None.

        Raises:
            TimeoutError: The call itself took longer than `timeout` seconds.
            CallError: The call itself ended the worker.
            InterferenceError: The worker ended or stalled while it also ran other calls.
        """
        if not self.is_alive:
            raise InterferenceError
        self._call_count = call_id = self._call_count + 1
        was_shared = bool(self._pending) or self.is_retired
        future = self._pending[call_id] = asyncio.Future()
        responsive_start, cpu_start = self._responsive_seconds, self.process.cpu_seconds
        request = {"id": call_id, "messages": messages, "conversation_id": conversation_id}
        started_at = time.monotonic()
        self._writer.write(json.dumps(request).encode() + b"\n")
        try:
            async with asyncio.timeout(timeout):
                message = await future
        except TimeoutError:
            self.is_retired = True
            was_stalled = (
                self._responsive_seconds - responsive_start < MIN_RESPONSIVE_SHARE * timeout
            )
            if was_stalled and (was_shared or self._call_count > call_id):
                raise InterferenceError from None
            raise
        except asyncio.CancelledError:
            self.is_retired = True
            raise
        finally:
            del self._pending[call_id]
        if message:
            latency = message["received_at"] - started_at
            return CallResult(message["outcome"], latency, message["cpu"] - cpu_start)
        if was_shared or self._call_count > call_id:
            raise InterferenceError
        raise CallError("Function", f"the function's process {self._exit_description}")

    def kill_worker(self) -> None:
        """Kill the process. It must have no call in flight."""
        self.is_alive = False
        self.process.kill_group()

    async def wait_until_closed(self) -> None:
        """Release the socket of a killed worker."""
        self._reader_task.cancel()
        await asyncio.wait([self._reader_task])
        self.process.socket.close()

    async def _read_messages(self) -> None:
        process = self.process
        reader, self._writer = await asyncio.open_connection(
            sock=process.socket, limit=MAX_MESSAGE_BYTES
        )
        try:
            async with asyncio.timeout(IMPORT_TIMEOUT_SECONDS):
                while process.parameters is None:
                    process.handle_startup_message(await _read_message(reader))
            self._sources.record_digests(process.sources)
            for digests in process.data_files:
                self._sources.record_data_files(digests)
            self.started.set_result(None)
            while message := await _read_message(reader):
                self._handle_message(message)
        except TimeoutError:
            self.started.set_result(process.create_timeout_error())
        except InputError as error:
            self.started.set_result(error)
        finally:
            self.is_alive = False
            self._exit_description = process.describe_exit()
            self._writer.transport.abort()
            for future in self._pending.values():
                if not future.done():
                    future.set_result(None)

    def _handle_message(self, message: dict[str, Any]) -> None:
        if "heartbeat" in message:
            self._responsive_seconds += message["heartbeat"]
        elif "environment" in message:
            register_environment_secrets(message["environment"])
        elif "sources" in message:
            self._sources.record_digests(message["sources"])
        elif "data_files" in message:
            self._sources.record_data_files(message["data_files"])
        else:
            self.process.cpu_seconds = message["cpu"]
            future = self._pending.get(message["id"])
            if future and not future.done():
                future.set_result(message | {"received_at": time.monotonic()})


async def _read_message(reader: asyncio.StreamReader) -> Any:
    """Return None at end-of-file, including after a line that the worker's death truncated."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(await reader.readline())
    return None
