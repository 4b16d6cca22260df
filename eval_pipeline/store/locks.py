"""Exclusive locks between processes. A killed holder's lock becomes free without clean-up."""

import contextlib
import fcntl
from pathlib import Path
from typing import BinaryIO, Literal, Protocol

from eval_pipeline.model import StoreError

LockStatus = Literal["acquired", "busy", "undetermined"]


class Lock(Protocol):
    """Every method but `release` raises StoreError if the store cannot be used."""

    is_lost: bool  # another process took it over while this one held it

    def try_acquire(self) -> LockStatus:
        """Acquire the lock if free. After `undetermined`, call again: its holder may be dead."""

    def release(self) -> None:
        """Release the lock. Does nothing if it is not held."""


class FileLock:
    """A lock on a local file, which the kernel frees when its process ends."""

    is_lost = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def try_acquire(self) -> LockStatus:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(self._path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.pop_all()
        except BlockingIOError:
            return "busy"
        except OSError as error:
            raise StoreError(f"cannot lock {self._path}: {error.strerror}") from error
        self._file = file
        return "acquired"

    def release(self) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # a forked child may share the descriptor
            self._file.close()
            self._file = None
