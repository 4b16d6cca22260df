"""The open file limit. Each connection needs a descriptor, and shells may allow only 256."""

import contextlib
import sys

TARGET_FILE_LIMIT = 10_240  # the maximum on macOS
RESERVED_DESCRIPTORS = 64  # for the store, the exports and imports


def raise_connection_limit() -> int:
    """Raise the soft limit toward `TARGET_FILE_LIMIT`, and return the connections it allows."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (sys.maxsize if n == resource.RLIM_INFINITY else n for n in limits)
    if soft < (target := min(TARGET_FILE_LIMIT, hard)):
        with contextlib.suppress(ValueError, OSError):  # a sandbox may refuse
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, limits[1]))
            soft = target
    return soft - RESERVED_DESCRIPTORS
