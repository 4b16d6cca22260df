"""Temporary storage for report content that must wait for the last trial."""

import tempfile
from typing import IO

MAX_SPOOL_MEMORY_BYTES = 4_000_000


def open_spool() -> IO[bytes]:
    """Open a temporary file that stays in memory up to `MAX_SPOOL_MEMORY_BYTES`."""
    return tempfile.SpooledTemporaryFile(MAX_SPOOL_MEMORY_BYTES)
