"""Acquiring and releasing an evaluation's lock."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable, Iterator

from eval_pipeline.model import InputError, StoreError
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.store import ChunkRecord, Record
from eval_pipeline.store.object_store import ObjectStore

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.25
BUSY_TIMEOUT_SECONDS = 2  # after a SIGKILL, a supervised child holds the lock until it exits


def acquire_lock(record: Record) -> None:
    """Acquire `record.lock`, which the caller must release.

    Raises InputError if a running process still holds it after BUSY_TIMEOUT_SECONDS.
    """
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while (status := record.lock.try_acquire()) != "acquired":
        if status == "busy" and time.monotonic() >= deadline:
            raise InputError(
                f"another process is working on evaluation {get_original_id(record.id)}; wait for "
                "it to end, or run without --resume for a new evaluation"
            )
        time.sleep(POLL_INTERVAL_SECONDS)


@contextlib.contextmanager
def release_locks_on_exit(records: Iterable[Record]) -> Iterator[None]:
    """Release the locks that `records` still hold when the block ends."""
    try:
        yield
    finally:
        for record in records:
            record.lock.release()


@contextlib.asynccontextmanager
async def hold_chunk_lock(record: Record, chunk: ChunkRecord) -> AsyncIterator[None]:
    """Hold the lock of `chunk`, waiting for any shard that is still working on it.

    Raises StoreError at the end if another process took the lock over.
    """
    name = f"chunk {chunk.index} of {record.id}"
    async with hold_key_lock(record.files, f"{chunk.prefix}/lock", name):
        yield


@contextlib.asynccontextmanager
async def hold_key_lock(files: ObjectStore, key: str, name: str) -> AsyncIterator[None]:
    """Hold the lock at `key`, waiting for any other holder to release it.

    Raises StoreError, which has `name`, at the end if another process took the lock over.
    """
    lock = files.open_lock(key)
    try:
        while lock.try_acquire() != "acquired":
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        yield
        if lock.is_lost:
            raise StoreError(f"another process took over {name}")
    finally:
        lock.release()


@contextlib.asynccontextmanager
async def hold_lock(record: Record) -> AsyncIterator[None]:
    """Hold `record.lock` for the block, waiting for any other holder to release it. Reentrant.

    Raises StoreError at the end if another process took the lock over.
    """
    lock = record.lock
    with contextlib.ExitStack() as stack:
        if not lock.is_held:
            stack.callback(lock.release)
            if lock.try_acquire() != "acquired":
                log.warning("waiting for another process to release evaluation %s", record.id)
                while lock.try_acquire() != "acquired":
                    await asyncio.sleep(POLL_INTERVAL_SECONDS)
                record.invalidate_cache()
        yield
        if lock.is_lost:
            raise StoreError(f"another process took over evaluation {record.id}")
