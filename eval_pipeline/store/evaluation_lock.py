"""The lock that lets one process at a time make an evaluation's paid calls."""

from eval_pipeline.model import Evaluation
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.store.layout import get_suite_prefix
from eval_pipeline.store.locks import Lock, LockStatus
from eval_pipeline.store.object_store import ObjectStore


class EvaluationLock:
    """Resumes share the original's lock. A rescore has a separate lock, and a separate cost cap."""

    def __init__(self, files: ObjectStore, header: Evaluation) -> None:
        owner_id = header.id if header.purpose == "rescore" else get_original_id(header.id)
        self._files = files
        self._key = f"{get_suite_prefix(header.platform, header.suite)}/{owner_id}/lock"
        self._lock: Lock | None = None
        self.is_held = False

    @property
    def is_lost(self) -> bool:
        """Whether another process took the lock over while this one held it."""
        return self._lock is not None and self._lock.is_lost

    def try_acquire(self) -> LockStatus:
        """Acquire the lock if it is free, as `Lock.try_acquire` does. Raises StoreError."""
        self._lock = self._lock or self._files.open_lock(self._key)
        status = self._lock.try_acquire()
        self.is_held = status == "acquired"
        return status

    def release(self) -> None:
        """Release the lock if it is held. It can then be acquired again."""
        if self._lock:
            self._lock.release()
        self._lock, self.is_held = None, False
