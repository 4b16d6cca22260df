"""An exclusive lock for object stores, which have no locking primitive."""

import contextlib
import threading
import time
from collections.abc import Callable

from eval_pipeline.model import StoreError
from eval_pipeline.store.locks import LockStatus
from eval_pipeline.store.object_store import ObjectStore

RENEWAL_INTERVAL = 2.0  # seconds
LEASE_TIMEOUT = 10.0  # seconds without a renewal after which a lease can be taken over
RELEASE_TIMEOUT = 2.0  # seconds


class LeaseLock:
    """A lock made of conditional writes, which needs no agreement between clocks.

    Each holder creates the next numbered object under `prefix`, rewrites it with a counter every
    RENEWAL_INTERVAL, and empties it on release. The highest number is the lock.
    """

    def __init__(
        self, files: ObjectStore, prefix: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.is_lost = False
        self._clock = clock
        self._files, self._prefix = files, prefix
        self._observed: tuple[int, bytes] | None = None
        self._observed_at = 0.0
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def try_acquire(self) -> LockStatus:
        generation = max(map(int, self._files.list_names(self._prefix)), default=0)
        if generation and (counter := self._files.read(self._get_key(generation))):
            previous, self._observed = self._observed, (generation, counter)
            if previous != self._observed:
                self._observed_at = self._clock()
                return "busy" if previous else "undetermined"
            if self._clock() - self._observed_at < LEASE_TIMEOUT:
                return "undetermined"
        if not self._files.create(self._get_key(generation + 1), b"0"):
            return "undetermined"
        self._renewer = threading.Thread(
            target=self._renew_lease, args=(generation + 1,), name="lease", daemon=True
        )
        self._renewer.start()
        return "acquired"

    def release(self) -> None:
        if self._renewer:
            self._released.set()
            self._renewer.join(RELEASE_TIMEOUT)  # if the store has stalled, the lease expires
            self._renewer = None

    def _renew_lease(self, generation: int) -> None:
        key, renewal_count = self._get_key(generation), 0
        while not self._released.wait(RENEWAL_INTERVAL):
            renewal_count += 1
            with contextlib.suppress(StoreError):
                self._files.write(key, str(renewal_count).encode())
                if self._files.read(self._get_key(generation + 1)) is not None:
                    self.is_lost = True
                    return
        with contextlib.suppress(StoreError):
            self._files.write(key, b"")

    def _get_key(self, generation: int) -> str:
        return f"{self._prefix}/{generation}"
