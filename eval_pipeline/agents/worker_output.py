"""Copying what a worker prints to standard error, with credentials masked."""

import contextlib
import json
import os
from typing import IO

from eval_pipeline.agents.worker.server import ENVIRONMENT_MARKER
from eval_pipeline.transport.secrets import (
    MIN_LENGTH_IN_REPLIES,
    register_environment_secrets,
    scrub_secrets,
)

MAX_PENDING_BYTES = 2**20
MAX_SECRET_BYTES = 2**14
_STANDARD_ERROR = 2


def relay_output(pipe: IO[bytes]) -> None:
    """Copy the unbuffered `pipe` to standard error until end-of-file, and close it.

    An incomplete line is delayed, because a credential can span several writes.
    """
    pending = b""
    with pipe:
        while chunk := pipe.read(2**16):
            pending = _consume_environment(pending + chunk)
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            _write_output(_mask_secrets(pending[:end]))
            pending = pending[end:]
            if len(pending) > MAX_PENDING_BYTES:
                pending = _mask_secrets(pending)
                _write_output(pending[:-MAX_SECRET_BYTES])
                pending = pending[-MAX_SECRET_BYTES:]
    _write_output(_mask_secrets(pending))


def _consume_environment(output: bytes) -> bytes:
    """Register the secrets in each complete ENVIRONMENT_MARKER line, and return the remainder."""
    text, *records = output.split(ENVIRONMENT_MARKER)
    remainder = [text]
    for record in records:
        variables, newline, text = record.partition(b"\n")
        remainder.append(text if newline else ENVIRONMENT_MARKER + record)
        with contextlib.suppress(ValueError):
            register_environment_secrets(json.loads(variables))
    return b"".join(remainder)


def _mask_secrets(output: bytes) -> bytes:
    text = scrub_secrets(output.decode(errors="surrogateescape"), MIN_LENGTH_IN_REPLIES)
    return text.encode(errors="surrogateescape")


def _write_output(output: bytes) -> None:
    with contextlib.suppress(OSError):  # the pipe must be drained even if standard error is closed
        while output:
            output = output[os.write(_STANDARD_ERROR, output) :]
