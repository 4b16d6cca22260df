"""The rendered reports of one evaluation."""

from contextlib import AbstractContextManager
from typing import IO

from eval_pipeline.store.object_store import ObjectStore


class ReportFiles:
    """Report files by name, such as `report.html`. Reads and writes can raise StoreError."""

    def __init__(self, files: ObjectStore, prefix: str) -> None:
        self._files, self._prefix = files, prefix

    def write_file(self, name: str, content: bytes) -> None:
        self._files.write(f"{self._prefix}/{name}", content)

    def read_file(self, name: str) -> bytes | None:
        """Return the report's content, or None if it does not exist."""
        return self._files.read(f"{self._prefix}/{name}")

    def open_reader(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open the report as a seekable file. Raises StoreError if it does not exist."""
        return self._files.open_reader(f"{self._prefix}/{name}")

    def open_writer(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file that becomes the report if the block ends without an error."""
        return self._files.open_writer(f"{self._prefix}/{name}")

    def list_names(self) -> list[str]:
        return self._files.list_names(self._prefix)

    def locate_file(self, name: str) -> str:
        """Return the report's path or URL."""
        return self._files.locate(f"{self._prefix}/{name}")
