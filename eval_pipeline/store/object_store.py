"""Objects by key, and their local implementation. Every write is atomic."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

import msgspec

from eval_pipeline.model import StoreError
from eval_pipeline.store.locks import FileLock, Lock


class ObjectStore(Protocol):
    """An object store. Every method raises StoreError if the store is unavailable."""

    def locate(self, key: str) -> str:
        """Return the path or URL of `key`, for display."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, content: bytes) -> None: ...

    def open_reader(self, key: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open the object at `key` as a seekable file. Raises StoreError if it does not exist."""

    def open_writer(self, key: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open a seekable file, which replaces `key` only if the block ends without an error."""

    def create(self, key: str, content: bytes) -> bool:
        """Write only if `key` does not exist. Exactly one of concurrent writers gets True."""

    def create_from_path(self, key: str, path: Path) -> bool:
        """Like `create`, from a file. A local store hard-links `path`, which must not change."""

    def create_copy(self, key: str, source_key: str) -> bool:
        """Like `create`, by a hard link to or a server-side copy of `source_key`."""

    def get_size(self, key: str) -> int | None:
        """Return the object's size in bytes, or None if it does not exist."""

    def list_names(self, prefix: str) -> list[str]:
        """Return the sorted names of the objects and prefixes directly under `prefix`."""

    def delete(self, key: str) -> None: ...

    def delete_prefix(self, prefix: str) -> None: ...

    def open_lock(self, key: str) -> Lock:
        """Return the lock named `key`, not yet acquired."""


def read_json[T](files: ObjectStore, key: str, value_type: type[T]) -> T | None:
    """Decode the object at `key` as `value_type`, or return None if it does not exist.

    Raises StoreError if the object cannot be read or decoded.
    """
    content = files.read(key)
    try:
        return None if content is None else msgspec.json.decode(content, type=value_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StoreError(f"{files.locate(key)} is damaged: {error}") from None


def read_required(files: ObjectStore, key: str) -> bytes:
    """Return the object at `key`. Raises StoreError if it is missing or cannot be read."""
    if (content := files.read(key)) is None:
        raise StoreError(f"{files.locate(key)} is missing")
    return content


class LocalObjectStore:
    """An `ObjectStore` in a local directory, which the first write creates."""

    def __init__(self, root: Path) -> None:
        self._root = Path(os.path.expanduser(root)).absolute()

    def locate(self, key: str) -> str:
        return str(self._root / key)

    def read(self, key: str) -> bytes | None:
        with self._translate_errors("read", key), contextlib.suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def write(self, key: str, content: bytes) -> None:
        with self.open_writer(key) as file:
            file.write(content)

    @contextlib.contextmanager
    def open_reader(self, key: str) -> Iterator[IO[bytes]]:
        with self._translate_errors("read", key):
            file = (self._root / key).open("rb")
        with file:
            yield file

    @contextlib.contextmanager
    def open_writer(self, key: str) -> Iterator[IO[bytes]]:
        with self._reserve_temporary_path(key) as temporary_path:
            with _open_durable_file(temporary_path) as file:
                yield file
            temporary_path.replace(self._root / key)

    def create(self, key: str, content: bytes) -> bool:
        with self._reserve_temporary_path(key) as temporary_path:
            with _open_durable_file(temporary_path) as file:
                file.write(content)
            with contextlib.suppress(FileExistsError):
                os.link(temporary_path, self._root / key)
                return True
        return False

    def create_from_path(self, key: str, path: Path) -> bool:
        with self._translate_errors("write", key):
            (self._root / key).parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(path, self._root / key)
                return True
        return False

    def create_copy(self, key: str, source_key: str) -> bool:
        return self.create_from_path(key, self._root / source_key)

    def get_size(self, key: str) -> int | None:
        with self._translate_errors("read", key), contextlib.suppress(FileNotFoundError):
            return (self._root / key).stat().st_size
        return None

    def list_names(self, prefix: str) -> list[str]:
        with self._translate_errors("list", prefix), contextlib.suppress(FileNotFoundError):
            return sorted(n for n in os.listdir(self._root / prefix) if not n.startswith("."))
        return []

    def delete(self, key: str) -> None:
        with self._translate_errors("delete", key):
            (self._root / key).unlink(missing_ok=True)

    def delete_prefix(self, prefix: str) -> None:
        with self._translate_errors("delete", prefix), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / prefix)

    def open_lock(self, key: str) -> Lock:
        return FileLock(self._root / key)

    @contextlib.contextmanager
    def _reserve_temporary_path(self, key: str) -> Iterator[Path]:
        temporary_path = (self._root / key).with_name(f".{secrets.token_hex(8)}")
        with self._translate_errors("write", key):
            temporary_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield temporary_path
            finally:
                temporary_path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _translate_errors(self, operation: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot {operation} {self.locate(key)}: {error.strerror}") from error


@contextlib.contextmanager
def _open_durable_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing, and sync it to disk even if the block closes the file object."""
    with path.open("wb", buffering=0) as owner:
        with open(owner.fileno(), "wb", closefd=False) as file:
            yield file
        os.fsync(owner.fileno())
