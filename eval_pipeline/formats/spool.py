"""A private temporary file for data that is too large to keep in memory while it is read."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from eval_pipeline.model import StoreError

MAX_BUFFERED_BYTES = 4 * 2**20


class Spool:
    """An append-only list of byte strings, written to disk once it exceeds MAX_BUFFERED_BYTES.

    The file has mode 0600 and no directory entry, so the operating system frees it however the
    process ends.
    """

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._buffer = bytearray()  # the blocks after the first `_file_size` bytes
        self._file_size = 0
        self._offsets = array("q", [0])

    def append_block(self, block: bytes) -> int:
        """Add `block` and return its index. Raises StoreError if the file cannot be written."""
        self._buffer += block
        self._offsets.append(self._offsets[-1] + len(block))
        if len(self._buffer) > MAX_BUFFERED_BYTES:
            try:
                self._flush_buffer()
            except OSError as error:
                raise _build_error(error) from error
        return len(self._offsets) - 2

    def read_block(self, index: int) -> bytes:
        """Return block `index`. This is safe in concurrent threads and forked processes."""
        start, end = self._offsets[index], self._offsets[index + 1]
        if self._file and start < self._file_size:
            return os.pread(self._file.fileno(), end - start, start)
        return bytes(self._buffer[start - self._file_size : end - self._file_size])

    def _flush_buffer(self) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        while self._buffer:
            del self._buffer[: self._file.write(self._buffer)]
        self._file_size = self._offsets[-1]


def _build_error(error: OSError) -> StoreError:
    return StoreError(
        f"cannot write the cases to a temporary file in {tempfile.tempdir or 'TMPDIR'}: "
        f"{error.strerror}; free disk space there, or set TMPDIR to another directory"
    )


class SpooledList[T](Sequence[T]):
    """A read-only list whose items are pickled in a Spool. Each access returns a new copy.

    Construction consumes `items`, and raises StoreError if the file cannot be written.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._spool, self._length = Spool(), 0
        for item in items:
            self._length = self._spool.append_block(pickle.dumps(item)) + 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self.__getitem__, range(self._length)[index]))
        return pickle.loads(self._spool.read_block(range(self._length)[index]))
