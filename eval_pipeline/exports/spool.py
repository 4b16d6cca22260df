"""A queue of conversations on disk, which each export back end reads at its own speed."""

import contextlib
import pickle
import tempfile
import threading
from collections.abc import Iterator, Sequence
from compression import zstd
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, NamedTuple

from eval_pipeline.exports.rows import Conversation, Run


class SpooledBatch(NamedTuple):
    """The location of a batch of one run's conversations in a `ConversationSpool`."""

    run: Run
    offset: int
    size: int
    row_count: int


class ConversationSpool:
    """An append-only, unnamed temporary file. Thread-safe. Methods can raise OSError."""

    def __init__(self) -> None:
        self._exit_stack = contextlib.ExitStack()
        self._size, self._lock = 0, threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        return self._exit_stack.enter_context(tempfile.TemporaryFile())

    def append_batch(self, run: Run, conversations: Sequence[Conversation]) -> SpooledBatch:
        content = zstd.compress(pickle.dumps(conversations), 1)
        row_count = sum(len(conversation.rows) for conversation in conversations)
        with self._lock:
            offset = self._file.seek(self._size)
            self._file.write(content)
            self._file.flush()
            self._size += len(content)
        return SpooledBatch(run, offset, len(content), row_count)

    def read_batch(self, batch: SpooledBatch) -> list[Conversation]:
        with self._lock:
            self._file.seek(batch.offset)
            content = self._file.read(batch.size)
        conversations: list[Conversation] = pickle.loads(zstd.decompress(content))
        return conversations

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # a failed write was reported already
            self._exit_stack.close()


@dataclass
class SpooledRun:
    """The final conversations of one run. Each iteration reads them from the spool again."""

    spool: ConversationSpool
    batches: list[SpooledBatch] = field(default_factory=list)

    def __iter__(self) -> Iterator[Conversation]:
        for batch in self.batches:
            yield from self.spool.read_batch(batch)

    def count_rows(self) -> int:
        return sum(batch.row_count for batch in self.batches)
