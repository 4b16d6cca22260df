"""Masking credentials in what plugins print in this process."""

import codecs
import contextlib
import io
import sys
import threading
from collections.abc import Buffer, Iterable, Iterator
from typing import Any, TextIO, cast

from eval_pipeline.transport.secrets import (
    MIN_LENGTH_IN_REPLIES,
    export_secrets,
    register_environment_secrets,
    scrub_secrets,
)


@contextlib.contextmanager
def scrub_standard_error() -> Iterator[None]:
    """Mask the registered secrets, and those in the environment, in writes to `sys.stderr`."""
    stream = _ScrubbedStream(sys.stderr)
    try:
        with contextlib.redirect_stderr(cast(TextIO, stream)):
            yield
    finally:
        stream.write_pending()


class _ScrubbedStream:
    """A proxy for a text stream. It delays text that a later write could complete to a secret."""

    def __init__(self, target: TextIO) -> None:
        self._target, self._pending, self._lock = target, "", threading.RLock()
        self.buffer = _DecodingWriter(self)

    def write(self, text: str) -> int:
        register_environment_secrets()  # a plugin may have loaded a `.env` file
        with self._lock:
            scrubbed = scrub_secrets(self._pending + text, MIN_LENGTH_IN_REPLIES)
            end = _find_partial_secret(scrubbed)
            self._pending = scrubbed[end:]
            self._target.write(scrubbed[:end])
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def write_pending(self) -> None:
        pending, self._pending = self._pending, ""
        if pending:
            self._target.write(pending)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class _DecodingWriter(io.BufferedIOBase):
    def __init__(self, stream: _ScrubbedStream) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._stream.fileno())

    def write(self, data: Buffer, /) -> int:
        content = bytes(data)
        self._stream.write(self._decoder.decode(content))
        return len(content)


def _find_partial_secret(text: str) -> int:
    """Return the start of the longest suffix of `text` that begins a secret, or `len(text)`."""
    start = len(text)
    for secret in export_secrets()[0]:
        if len(secret) >= MIN_LENGTH_IN_REPLIES:
            index = text.find(secret[0], max(0, len(text) - len(secret)), start)
            while index >= 0 and not secret.startswith(text[index:]):
                index = text.find(secret[0], index + 1, start)
            start = start if index < 0 else index
    return start
