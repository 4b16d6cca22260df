"""Interpreter and garbage collector settings for evaluations."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator

from eval_pipeline.runtime import worker

RELAXED_GC_THRESHOLDS = 200_000, 20, 100
_dedicated = False


def configure_dedicated_process() -> None:
    """Tune a process that only runs evaluations: the CLI or a Dagster run worker."""
    global _dedicated
    _dedicated = worker.is_enabled = True
    sys.setswitchinterval(0.0002)  # by default, each socket call waits 5 ms for an import thread
    atexit.register(gc.freeze)  # skips the full collection at exit


@contextlib.contextmanager
def relax_gc() -> Iterator[None]:
    """Raise the GC thresholds within the block, since an evaluation produces little garbage.

    With concurrent evaluations, the one that raised the thresholds restores them.
    """
    previous_thresholds = gc.get_threshold()
    if previous_thresholds == RELAXED_GC_THRESHOLDS or not previous_thresholds[0]:
        yield
        return
    gc.set_threshold(*RELAXED_GC_THRESHOLDS)
    try:
        yield
    finally:
        _promote_tracked_objects()
        gc.set_threshold(*previous_thresholds)


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the GC within the block. Collections triple the time to build a large tree."""
    if not gc.isenabled():  # paused by another thread, which will enable it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        _promote_tracked_objects()
        gc.enable()


def _promote_tracked_objects() -> None:
    """Move all tracked objects to the oldest GC generation without scanning them.

    This undoes any `gc.freeze()`, so it applies only in a dedicated process.
    """
    if _dedicated:
        gc.freeze()
        gc.unfreeze()
