"""Run each export back end in its own thread, so that a slow or hung one blocks nothing else."""

import contextlib
import logging
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence

from eval_pipeline.exports.backend import Backend, describe_backend, open_backend
from eval_pipeline.exports.rows import Conversation, Run
from eval_pipeline.exports.spool import ConversationSpool, SpooledBatch, SpooledRun
from eval_pipeline.model import EvalPipelineError, Json, Suite
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.runtime import clock
from eval_pipeline.transport.secrets import scrub_secrets

log = logging.getLogger(__name__)

Runs = Mapping[Run, SpooledRun]

BATCH_SIZE = 50  # conversations
RETRY_DELAY_SECONDS = 1.0
MAX_FINAL_ATTEMPTS = 3
MAX_ERROR_LENGTH = 300

# One lock per evaluation and back end: under Dagster, one step's worker can still be writing when
# the next step's worker starts.
_write_locks: weakref.WeakValueDictionary[tuple[str, str], threading.Lock]
_write_locks = weakref.WeakValueDictionary()


class ExportWorker:
    """Writes conversations from `spool` to one back end, retrying after errors."""

    def __init__(
        self, entry: Json, suite: Suite, evaluation: str, spool: ConversationSpool
    ) -> None:
        self.name = describe_backend(entry)
        self._entry, self._suite, self._spool = entry, suite, spool
        self._write_lock = _write_locks.setdefault((evaluation, self.name), threading.Lock())
        self._backend: Backend | None = None
        self._pending: deque[SpooledBatch] = deque()
        self._written_hashes: dict[Run, dict[str, int]] = {}  # of the rows, by case id
        self._final_state: tuple[Runs, bool] | None = None
        self._wake_event = threading.Event()
        self._is_stopped = self._is_done = False
        self._error_message: str | None = None
        self._finish_requested_at = 0.0
        self._final_attempts_left, self._has_warned = MAX_FINAL_ATTEMPTS, False
        self._thread = threading.Thread(target=self._run_thread, name=self.name, daemon=True)
        self._thread.start()

    def enqueue_batch(self, batch: SpooledBatch) -> None:
        """Queue finished conversations. Never blocks."""
        self._pending.append(batch)
        self._wake_event.set()

    def finish_runs(self, runs: Runs, is_complete: bool) -> None:
        """Queue the final state of all `runs`, and finalize them once it is written."""
        # The final state supersedes the batches that are still queued.
        self._pending = deque(batch for run in runs.values() for batch in run.batches)
        self._finish_requested_at = clock.get_time()
        self._final_state = runs, is_complete
        self._wake_event.set()

    def wait_for_flush(self, idle_timeout: float, deadline: float) -> str | None:
        """Wait for the final write. Return the error message if it failed, else None.

        Waiting ends after `idle_timeout` seconds without progress, or at `deadline`, a
        `clock.get_time()` value.
        """
        while self._thread.is_alive():
            active_at = max(
                self._finish_requested_at, self._backend.last_active_at if self._backend else 0
            )
            if (remaining := min(active_at + idle_timeout, deadline) - clock.get_time()) <= 0:
                return None if self._is_done else self._error_message or "it did not answer in time"
            self._thread.join(clock.to_real_seconds(remaining))
        return None if self._is_done else self._error_message

    def stop_thread(self) -> None:
        """Make the thread exit before its next batch."""
        self._is_stopped = True
        self._wake_event.set()

    def _run_thread(self) -> None:
        import tenacity  # imported late, because every run imports this module

        retrying = tenacity.Retrying(
            stop=lambda _: self._final_attempts_left == 0,
            wait=tenacity.wait_fixed(clock.to_real_seconds(RETRY_DELAY_SECONDS)),
            retry_error_callback=lambda _: self.stop_thread(),
        )
        while not (self._is_done or self._is_stopped):
            self._wake_event.wait()
            retrying(self._try_flush)
        if self._backend:
            with contextlib.suppress(Exception):
                self._backend.close()

    def _try_flush(self) -> None:
        """Flush once. Only failures after `finish_runs` count toward `MAX_FINAL_ATTEMPTS`."""
        self._wake_event.clear()
        if self._is_stopped:
            return
        final_state = self._final_state
        try:
            self._flush_pending(final_state)
        except Exception as error:  # drivers and SDKs share no narrower base class
            self._error_message = describe_export_error(error)
            if final_state and isinstance(error, EvalPipelineError):
                self._final_attempts_left = 0
            elif final_state:
                self._final_attempts_left -= 1
            elif not self._has_warned:
                self._has_warned = True
                log.warning("cannot export to %s for now: %s", self.name, self._error_message)
            raise

    def _flush_pending(self, final_state: tuple[Runs, bool] | None) -> None:
        backend = self._backend = self._backend or open_backend(self._entry, self._suite)
        while pending := self._pending:
            run = pending[0].run
            for batch in backend.iter_batches(self._spool.read_batch(pending[0]), BATCH_SIZE):
                with self._write_lock:
                    if self._is_stopped:
                        return
                    self._write_batch(backend, run, batch)
            pending.popleft()
        if final_state:
            runs, is_complete = final_state
            for [run] in backend.iter_batches(runs, 1):
                backend.finalize_run(run, runs[run], is_complete)
            self._is_done = True
        self._error_message = None

    def _write_batch(self, backend: Backend, run: Run, batch: Sequence[Conversation]) -> None:
        written_hashes = self._written_hashes.setdefault(run, {})
        hashes = {report.trial.case: hash(tuple(rows)) for report, rows in batch}
        changed_ids = {id for id, value in hashes.items() if written_hashes.get(id) != value}
        if changed_ids:
            backend.write(run, [item for item in batch if item.report.trial.case in changed_ids])
        written_hashes |= hashes


def describe_export_error(error: Exception) -> str:
    """Return a short one-line description of `error`, with secrets redacted."""
    cause = getattr(error, "orig", None) or error  # the driver's error omits the SQL statement
    prefix = "" if isinstance(cause, EvalPipelineError) else f"{type(cause).__name__}: "
    return sanitize_line(scrub_secrets(f"{prefix}{cause}")).strip()[:MAX_ERROR_LENGTH]
