"""The stored state of one evaluation."""

from collections.abc import Iterator
from functools import cache, cached_property

import msgspec
from msgspec.structs import replace

from eval_pipeline.model import Evaluation, Result, StoreError, Suite, Verdict
from eval_pipeline.model.stop_reason import StopKind, StopReason
from eval_pipeline.store.chunk_record import ChunkRecord
from eval_pipeline.store.evaluation_lock import EvaluationLock
from eval_pipeline.store.layout import get_header_key, get_suite_prefix
from eval_pipeline.store.object_store import ObjectStore, read_json
from eval_pipeline.store.report_files import ReportFiles
from eval_pipeline.store.suite_files import attach_cases, read_chunk_summaries

# Earlier releases stored a stop reason as a message alone. These are the messages' prefixes.
_LEGACY_STOP_PREFIXES: dict[str, StopKind] = {
    "the verdict was settled": "settled",
    "the cost cap was reached": "cost_cap",
    "the run was interrupted": "interrupted",
}


class Record:
    """An evaluation's header, suite, chunks, verdict and stop reason.

    Each is read on first use and then cached. Reads and writes can raise StoreError.
    """

    def __init__(self, files: ObjectStore, evaluation: Evaluation) -> None:
        self.files = files
        self.evaluation = evaluation
        self.id = evaluation.id
        self.prefix = f"{get_suite_prefix(evaluation.platform, evaluation.suite)}/{evaluation.id}"
        # The chunks whose stored results this process knows to be up to date.
        self.aggregated_indexes: set[int] = set()
        self.reports = ReportFiles(files, f"{self.prefix}/reports")
        self.lock = EvaluationLock(files, evaluation)

    @property
    def store_location(self) -> str:
        """The value of `--store` that selects this evaluation's store."""
        return self.files.locate("").rstrip("/")

    @cached_property
    def suite(self) -> Suite:
        suite = self._read_required("suite.json", Suite)
        if self.evaluation.format == 1:
            return suite
        return attach_cases(self.files, self.prefix, suite)

    def apply_settings(self, settings: Suite) -> None:
        """Use `settings` in this process, with the stored cases in their stored chunks."""
        self.suite = replace(settings, cases=self.suite.cases)

    def count_chunks(self) -> int:
        """Return the number of chunks, without reading a case."""
        return 1 if self.evaluation.format == 1 else self._chunk_count

    @cached_property
    def _chunk_count(self) -> int:
        if "suite" in self.__dict__:
            return self.suite.chunk_count
        return len(read_chunk_summaries(self.files, self.prefix))

    def get_chunk(self, index: int) -> ChunkRecord:
        """Return the chunk at `index`. Only an evaluation with one chunk keeps it in memory."""
        if self.count_chunks() == 1:
            return self._only_chunk
        get_suite = cache(lambda: self.suite.get_chunk(index))
        return ChunkRecord(self.files, self.prefix, self.evaluation.format, index, get_suite)

    @cached_property
    def _only_chunk(self) -> ChunkRecord:
        return ChunkRecord(self.files, self.prefix, self.evaluation.format, 0, lambda: self.suite)

    def invalidate_cache(self) -> None:
        """Make the rows that other processes have written visible."""
        self.aggregated_indexes.clear()
        if self.count_chunks() == 1:
            self._only_chunk.work_log.invalidate_cache()

    def iter_chunks(self) -> Iterator[ChunkRecord]:
        """Yield the chunks in case order."""
        return map(self.get_chunk, range(self.count_chunks()))

    def iter_results(self) -> Iterator[Result]:
        """Yield the stored results of every chunk."""
        for chunk in self.iter_chunks():
            yield from chunk.results

    @cached_property
    def verdict(self) -> Verdict | None:
        """None until the evaluation is finished. A finished evaluation never changes."""
        verdict = self.read_json("verdict.json", Verdict)
        if verdict and verdict.stopped and not verdict.stop_kind:
            return replace(verdict, stop_kind=_parse_legacy_stop_message(verdict.stopped).kind)
        return verdict

    @cached_property
    def stop_reason(self) -> StopReason | None:
        """Why the latest attempt ended early, or None if it did not."""
        if not (message := self.read_json("stopped.json", str)):
            return None
        reason = self.read_json("stop_reason.json", StopReason)
        is_current = reason and reason.message == message
        return reason if is_current else _parse_legacy_stop_message(message)

    def save_stop_reason(self, reason: StopReason | None) -> None:
        if reason != self.stop_reason:
            if reason:
                self.write_json("stop_reason.json", reason)
            self.write_json("stopped.json", reason.message if reason else "")
            self.stop_reason = reason

    def save_verdict(self, verdict: Verdict) -> None:
        """Finish the evaluation. If another process has finished it, that verdict is kept."""
        if self.files.create(f"{self.prefix}/verdict.json", msgspec.json.encode(verdict)):
            self.verdict = verdict
        else:
            self.__dict__.pop("verdict", None)

    def read_json[T](self, name: str, value_type: type[T]) -> T | None:
        """Decode the file `name` of this evaluation, or return None if it does not exist."""
        return read_json(self.files, f"{self.prefix}/{name}", value_type)

    def write_json(self, name: str, value: object) -> None:
        self.files.write(f"{self.prefix}/{name}", msgspec.json.encode(value))

    def _read_required[T](self, name: str, value_type: type[T]) -> T:
        value = self.read_json(name, value_type)
        if value is None:
            raise StoreError(f"{self.files.locate(f'{self.prefix}/{name}')} is missing")
        return value


def load_record(files: ObjectStore, evaluation_id: str) -> Record | None:
    """Return the record with exactly this id, or None if there is none. Raises StoreError."""
    if "/" in evaluation_id:
        return None
    header = read_json(files, get_header_key(evaluation_id), Evaluation)
    return Record(files, header) if header else None


def _parse_legacy_stop_message(message: str) -> StopReason:
    for prefix, kind in _LEGACY_STOP_PREFIXES.items():
        if message.startswith(prefix):
            return StopReason(kind, message)
    return StopReason("other", message)
