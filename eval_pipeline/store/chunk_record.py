"""The stored state of one chunk of an evaluation: a run of consecutive cases."""

from collections.abc import Callable, Sequence
from compression import zstd
from functools import cached_property

import msgspec

from eval_pipeline.model import Result, StoreError, Suite
from eval_pipeline.store.journal import COMPRESSION_OPTIONS
from eval_pipeline.store.layout import get_chunk_prefix
from eval_pipeline.store.object_store import ObjectStore, read_required
from eval_pipeline.store.work_log import WorkLog


class ChunkRecord:
    """A chunk's cases, work log and results.

    Each is read on first use and kept until this object is dropped. Reads and writes can raise
    StoreError.
    """

    def __init__(
        self,
        files: ObjectStore,
        evaluation_prefix: str,
        format_version: int,
        index: int,
        get_suite: Callable[[], Suite],
    ) -> None:
        self.index = index
        self._files, self._get_suite = files, get_suite
        self._is_compressed = format_version > 1
        if self._is_compressed:
            self.prefix = get_chunk_prefix(evaluation_prefix, index)
            self._results_key = f"{self.prefix}/results.json.zst"
        else:
            self.prefix, self._results_key = evaluation_prefix, f"{evaluation_prefix}/results.json"
        self.work_log = WorkLog(files, f"{self.prefix}/work", format_version)
        # The further trials that confirm regressions. They are in no result and no score.
        self.confirmation_log = WorkLog(files, f"{self.prefix}/confirmation", format_version)

    @property
    def suite(self) -> Suite:
        """The evaluation's suite, with only this chunk's cases."""
        return self._get_suite()

    @cached_property
    def results(self) -> Sequence[Result]:
        return self.read_results(list[Result])

    def read_results[T](self, list_type: type[list[T]]) -> list[T]:
        """Decode the stored results as `list_type`, whose items may omit fields of `Result`."""
        content = read_required(self._files, self._results_key)
        try:
            content = zstd.decompress(content) if self._is_compressed else content
            return msgspec.json.decode(content, type=list_type)
        except (zstd.ZstdError, msgspec.DecodeError, UnicodeError) as error:
            location = self._files.locate(self._results_key)
            raise StoreError(f"{location} is damaged: {error}") from None

    def save_results(self, results: Sequence[Result]) -> None:
        content = msgspec.json.encode(results)
        if self._is_compressed:
            content = zstd.compress(content, options=COMPRESSION_OPTIONS)
        self._files.write(self._results_key, content)
        self.results = results
