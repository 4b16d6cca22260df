"""Sending an evaluation to its export back ends, while it runs and when it ends."""

import asyncio
import contextlib
import importlib
import logging
import os
import shlex
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from eval_pipeline.engine.reducer import Reducer
from eval_pipeline.engine.stages import ResultsCallback
from eval_pipeline.engine.trial_poller import TrialPoller
from eval_pipeline.engine.worker_jobs import write_export_files
from eval_pipeline.exports.backend import describe_backend
from eval_pipeline.exports.rows import RowBuilder, Run, iter_run_batches
from eval_pipeline.exports.spool import ConversationSpool, SpooledBatch, SpooledRun
from eval_pipeline.exports.worker import ExportWorker, describe_export_error
from eval_pipeline.model import Json, StoreError, Suite
from eval_pipeline.model.base import Location
from eval_pipeline.reports import Report
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.report import TrialReport
from eval_pipeline.runtime import clock
from eval_pipeline.runtime.interpreter import pause_gc
from eval_pipeline.runtime.worker import Job, is_worker_running, stop_worker
from eval_pipeline.store import Record
from eval_pipeline.store.revisions import iter_revisions
from eval_pipeline.transport.secrets import mask_references

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
FLUSH_TIMEOUT_SECONDS = 30.0  # a back end fails after this long without progress
SHORT_TIMEOUT_SECONDS = 5.0  # after Ctrl-C


@dataclass
class ExportOutcome:
    """The outcome of the exports. Its lists are complete when the `stream_exports` block ends."""

    delivered: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # each includes the command to retry
    on_results: ResultsCallback | None = None  # pass this to `finalize_evaluation`


def get_export_entries(suite: Suite, output_dir: Location | None, implied: bool) -> list[Json]:
    """Return the `storage` entries to export. `implied` includes the CLI's default files."""
    entries = [e for e in suite.outputs.get("storage", ()) if implied or not e.get("implied")]
    overrides = {"output_dir": os.fspath(output_dir)} if output_dir else {}
    return [entry | overrides if entry["type"] == "file" else entry for entry in entries]


def load_exporters(suite: Suite) -> None:
    """Import the file exporters' slow libraries, if `suite` has a file export."""
    if any(entry["type"] == "file" for entry in suite.outputs.get("storage", ())):
        importlib.import_module("eval_pipeline.exports.files")


@contextlib.contextmanager
def stream_exports(
    record: Record,
    output_dir: Location | None = None,
    *,
    implied: bool = False,
    chunk_indexes: Iterable[int] | None = None,
) -> Iterator[ExportOutcome]:
    """Send conversations to the back ends as they finish within the block.

    If the block ends with a verdict or an exception, all results so far are exported. A failed
    export is logged and added to `failures`, and raises no exception.

    A shard passes its `chunk_indexes`. It then sends only those chunks' finished conversations and
    does no final export, because other processes are still writing the other chunks' rows.
    """
    exported, entries = ExportOutcome(), get_export_entries(record.suite, output_dir, implied)
    if not entries:
        yield exported
        return
    with _ExportSession(record, entries, exported) as export:
        if chunk_indexes is not None:
            with export.stream_finished_trials(chunk_indexes):
                yield exported
            return
        exported.on_results = export.start_file_exports
        try:
            with export.stream_finished_trials(range(record.count_chunks())):
                yield exported
        except BaseException:
            export.finish_exports(deadline=clock.get_time() + SHORT_TIMEOUT_SECONDS)
            raise
        if record.verdict:
            export.finish_exports()


@contextlib.asynccontextmanager
async def stream_exports_async(
    record: Record, output_dir: Location | None = None
) -> AsyncIterator[ExportOutcome]:
    """Like `stream_exports`, but the final wait for the back ends does not block the loop."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(stream_exports(record, output_dir))
        await asyncio.to_thread(stack.pop_all().close)


def export_stored_results(record: Record, output_dir: Location | None = None) -> ExportOutcome:
    """Export the stored results of an evaluation, whether or not it is finished."""
    exported = ExportOutcome()
    with _ExportSession(
        record, get_export_entries(record.suite, output_dir, True), exported
    ) as export:
        export.finish_exports()
    return exported


class _ExportSession(contextlib.AbstractContextManager["_ExportSession"]):
    def __init__(self, record: Record, entries: Sequence[Json], exported: ExportOutcome) -> None:
        self._record, self._exported = record, exported
        *_, self._first_attempt = iter_revisions(record, through="resume")
        self._report: Report | None = None
        self._file_entries = [entry for entry in entries if entry["type"] == "file"]
        self._files_job: Job[bool] | None = None
        self._spool = ConversationSpool()
        self._workers = [
            ExportWorker(entry, record.suite, record.id, self._spool)
            for entry in entries
            if entry["type"] != "file"
        ]

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop_thread()
        self._spool.close()

    @contextlib.contextmanager
    def stream_finished_trials(self, chunk_indexes: Iterable[int]) -> Iterator[None]:
        record = self._record
        # Reading chunks from the store would add to the latency of timed cases.
        if (
            record.verdict
            or not self._workers
            or (record.suite.is_timed and record.count_chunks() > 1)
        ):
            yield
            return
        done = threading.Event()
        poller = threading.Thread(
            target=self._poll_finished_trials,
            args=[TrialPoller(record, chunk_indexes), done],
            name="exports",
            daemon=True,
        )
        poller.start()
        try:
            yield
        finally:
            done.set()
            poller.join()

    def start_file_exports(self, report: Report) -> None:
        """Submit the file exports to the worker process, if it is running and all are local.

        An evaluation of several chunks is exported later by this process, to limit memory.
        """
        self._report = report
        record, suite, entries = self._record, self._record.suite, self._file_entries
        if not (entries and is_worker_running()) or any("://" in e["output_dir"] for e in entries):
            return
        if record.count_chunks() > 1:
            return
        # The worker keeps the working directory in which it was started.
        entries = [
            entry | {"output_dir": os.path.abspath(os.path.expanduser(entry["output_dir"]))}
            for entry in entries
        ]
        if not (suite.summary.unplanned_ids or suite.summary.forbidden_strings):
            suite = replace(suite, cases=())  # the trials include their cases
        trials, finished_at = list(report.iter_trials()), report.verdict.finished_at
        self._files_job = Job(write_export_files, entries, suite, trials, finished_at)

    def finish_exports(self, deadline: float = float("inf")) -> None:
        with pause_gc():
            spool_error = self._finish_runs() if self._workers else None
            is_written = self._wait_for_files(deadline)
            for entry in self._file_entries:
                error_message = None if is_written else self._write_files(entry)
                self._record_outcome(describe_backend(entry), error_message)
        for worker in self._workers:
            self._record_outcome(
                worker.name, spool_error or worker.wait_for_flush(FLUSH_TIMEOUT_SECONDS, deadline)
            )

    def _finish_runs(self) -> str | None:
        """Queue the final state of all runs for the back ends. Return an error message or None."""
        verdict, runs = self._record.verdict, dict[Run, SpooledRun]()
        try:
            for batch in self._spool_trials(self._iter_trials()):
                runs.setdefault(batch.run, SpooledRun(self._spool)).batches.append(batch)
        except (OSError, StoreError) as error:
            return describe_export_error(error)
        is_complete = bool(verdict and (verdict.estimate or not verdict.stop_kind))
        for worker in self._workers:
            worker.finish_runs(runs, is_complete)
        return None

    def _wait_for_files(self, deadline: float) -> bool:
        """Return whether the worker process wrote all files. If it did not, it is stopped."""
        if self._files_job is None:
            return False
        timeout = min(max(deadline - clock.get_time(), 0), threading.TIMEOUT_MAX)
        if not (is_written := bool(self._files_job.get_result(timeout))):
            stop_worker()
        return is_written

    def _iter_trials(self) -> Iterator[TrialReport]:
        if not self._record.verdict:
            return _iter_partial_trials(self._record)
        if not (self._report and self._report.verdict is self._record.verdict):
            self._report = Report.from_record(self._record)
        return self._report.iter_trials()

    def _write_files(self, entry: Json) -> str | None:
        """Write one file export, and return its error message or None."""
        from eval_pipeline.exports.files import write_files

        verdict, amend = self._record.verdict, entry is self._file_entries[0]
        finished_at = verdict.finished_at if verdict else datetime.now(UTC)
        try:
            write_files(entry, self._record.suite, self._iter_trials(), finished_at, amend=amend)
        except Exception as error:  # the other exports still run
            return describe_export_error(error)
        return None

    def _record_outcome(self, name: str, error_message: str | None) -> None:
        if error_message is None:
            return self._exported.delivered.append(name)
        record, storage = self._record, self._record.suite.outputs["storage"]
        command = ["eval-pipeline", "export", record.id, "--store", record.store_location]
        command += ["--system-config", "FILE"] if mask_references(storage) != storage else []
        hint = f"To fill it from the store: {shlex.join(command)}"
        self._exported.failures.append(f"the export to {name} failed: {error_message}\n  {hint}")
        log.error("%s", self._exported.failures[-1])

    def _spool_trials(self, trials: Iterable[TrialReport]) -> Iterator[SpooledBatch]:
        header = self._first_attempt.evaluation
        for (agent, repeat), conversations in iter_run_batches(RowBuilder(), trials):
            run = Run(header.id, header.created_at, agent, repeat)
            yield self._spool.append_batch(run, conversations)

    def _poll_finished_trials(self, poller: TrialPoller, done: threading.Event) -> None:
        interval_seconds = min_interval = clock.to_real_seconds(POLL_INTERVAL_SECONDS)
        while not done.wait(interval_seconds):
            started_at = time.thread_time()
            # `finish_exports` sends whatever an error omits here.
            with contextlib.suppress(OSError, StoreError):
                for batch in self._spool_trials(poller.iter_finished_trials(done)):
                    for worker in self._workers:
                        worker.enqueue_batch(batch)
            interval_seconds = max(min_interval, 10 * (time.thread_time() - started_at))


def _iter_partial_trials(record: Record) -> Iterator[TrialReport]:
    """Yield the masked trials of an unfinished evaluation, in case order."""
    mask = Mask(record.suite)
    for chunk in record.iter_chunks():
        reducer = Reducer(chunk.suite, chunk.work_log, record.stop_reason)
        case_indexes = {case.id: index for index, case in enumerate(chunk.suite.cases)}
        for trial, _, case in sorted(chunk.suite.get_trials(), key=lambda t: case_indexes[t[2].id]):
            if results := reducer.reduce_trial(trial, case):
                transcript = chunk.work_log.get_transcript(trial)
                yield TrialReport.from_results(mask, case, transcript, results)
