"""An input file that is read in several passes, without holding a large one in memory."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import BinaryIO

from eval_pipeline.formats.documents import read_bytes
from eval_pipeline.model import InputError
from eval_pipeline.model.base import Location

MAX_BUFFERED_FILE_BYTES = 16 * 2**20
MAX_STREAMED_FILE_BYTES = 16 * 2**30
STREAMED_SIZE_LIMIT = f"the limit of {MAX_STREAMED_FILE_BYTES // 2**30} GiB"


def is_large_file(path: Location) -> bool:
    """Return whether `path` exists and exceeds MAX_BUFFERED_FILE_BYTES. A pipe has size 0."""
    return os.path.isfile(path) and os.path.getsize(path) > MAX_BUFFERED_FILE_BYTES


class InputFile:
    """A file that can be opened repeatedly. A small file or a pipe is read once, into memory.

    If `content` is given, `path` is only its name in errors.

    Raises:
        InputError: The file is unreadable or exceeds MAX_STREAMED_FILE_BYTES.
    """

    def __init__(self, path: Location, content: bytes | None = None) -> None:
        self.path = os.fspath(path)
        self._content = read_bytes(path) if content is None and not is_large_file(path) else content
        self._version: tuple[int, int, int] | None = None

    @contextlib.contextmanager
    def open_binary(self) -> Iterator[BinaryIO]:
        """Open the file at offset 0. Raises InputError if it is unreadable or has changed."""
        if self._content is not None:
            yield io.BytesIO(self._content)
            return
        try:
            with open(self.path, "rb", buffering=2**18) as file:
                self._validate_status(os.fstat(file.fileno()))
                yield file
                self._validate_status(os.fstat(file.fileno()))
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from None

    def _validate_status(self, status: os.stat_result) -> None:
        if status.st_size > MAX_STREAMED_FILE_BYTES:
            raise InputError(f"{self.path}: larger than {STREAMED_SIZE_LIMIT}")
        version = status.st_ino, status.st_size, status.st_mtime_ns
        self._version = self._version or version
        if version != self._version:
            raise InputError(f"{self.path}: the file changed while it was being read")
