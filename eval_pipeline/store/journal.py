"""An append-only list of rows, stored as immutable segment files."""

import contextlib
import itertools
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from eval_pipeline.model import StoreError
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.runtime import clock
from eval_pipeline.store.object_store import LocalObjectStore, ObjectStore

FLUSH_INTERVAL_SECONDS = 0.4
STALL_THRESHOLD = 1.0  # seconds after which a write in progress counts as stalled
OUTAGE_TIMEOUT = 30.0  # seconds for which a failed or stalled write is waited for
MAX_PARALLEL_REQUESTS = 16  # threads for parallel store requests
COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
MAX_SEGMENT_BLOCKS = 64  # a block for every row cost 0.3 s for 40,000 rows
_COMPRESSED_SUFFIX = ".zst"


class Journal:
    """Buffers rows of `row_type`, and writes them as one JSONL segment under `prefix` per flush.

    With `compress`, new segments are zstd frames. A truncated segment keeps its complete rows.
    """

    def __init__(
        self, files: ObjectStore, prefix: str, row_type: Any, *, compress: bool = False
    ) -> None:
        self._compress = compress
        self._files = files
        self._prefix = prefix
        self._decoder = msgspec.json.Decoder(row_type)
        self._pending_rows: deque[bytes] = deque()
        self._flush_lock = threading.Lock()
        self._segment_lock = threading.Lock()  # never held during a write, which may stall
        # The name and content of the segment being written. A retry or a local copy keeps the
        # name, so a write that succeeds late adds no row twice.
        self._segment: tuple[str, bytes] | None = None
        self._write_started_at: float | None = None  # of the first attempt at `_segment`
        self._error: StoreError | None = None  # of the latest attempt

    @property
    def is_blocked(self) -> bool:
        """Whether the latest write failed or has stalled."""
        return bool(self._error) or self._get_write_duration() > STALL_THRESHOLD

    def get_timeout_error(self) -> StoreError | None:
        """Return why rows cannot be saved, once that has lasted for OUTAGE_TIMEOUT."""
        if not self.is_blocked or self._get_write_duration() < OUTAGE_TIMEOUT:
            return None
        location = self._files.locate(self._prefix)
        return self._error or StoreError(
            f"cannot write {location}: no response in {OUTAGE_TIMEOUT:g} s"
        )

    def _get_write_duration(self) -> float:
        started_at = self._write_started_at
        return 0.0 if started_at is None else clock.get_time() - started_at

    def list_segments(self) -> list[str]:
        """Return the segment keys, oldest first, after uploading any from the local fallback."""
        fallback, directory = self._get_local_fallback()
        for name in (
            fallback.list_names(directory) if os.path.isdir(fallback.locate(directory)) else ()
        ):
            if content := fallback.read(f"{directory}/{name}"):
                self._files.write(f"{self._prefix}/{name}", content)
            fallback.delete(f"{directory}/{name}")
        return [f"{self._prefix}/{name}" for name in self._files.list_names(self._prefix)]

    def read(self, segments: Sequence[str] | None = None, row_type: Any = None) -> Iterator[Any]:
        """Yield the rows of `segments`, or of all segments. Raises StoreError if one is damaged.

        `row_type` replaces the journal's own, to skip fields.
        """
        decoder = msgspec.json.Decoder(row_type) if row_type else self._decoder
        keys = self.list_segments() if segments is None else segments
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            for key, content in zip(keys, executor.map(self._files.read, keys), strict=True):
                try:
                    if content and key.endswith(_COMPRESSED_SUFFIX):
                        # Unlike `zstd.decompress`, this accepts a truncated frame.
                        content = zstd.ZstdDecompressor().decompress(content)
                    complete_lines = content[: content.rfind(b"\n") + 1] if content else b""
                    yield from decoder.decode_lines(complete_lines)
                except (zstd.ZstdError, msgspec.DecodeError, UnicodeError) as error:
                    raise StoreError(f"{self._files.locate(key)} is damaged: {error}") from None

    def append(self, row: object) -> None:
        self._pending_rows.append(msgspec.json.encode(row))

    def flush(self) -> None:
        """Write all rows appended so far. On StoreError, they stay queued for the next flush."""
        with self._flush_lock:
            self._write_segment()
            self._start_segment()
            self._write_segment()

    def _start_segment(self) -> None:
        with self._segment_lock:
            if rows := self._pop_rows():
                self._segment, self._write_started_at = rows, clock.get_time()

    def _pop_rows(self) -> tuple[str, bytes] | None:
        rows = [self._pending_rows.popleft() for _ in range(len(self._pending_rows))]
        name = f"{time.time_ns()}-{secrets.token_hex(4)}.jsonl"
        if rows and self._compress:
            return name + _COMPRESSED_SUFFIX, _compress_rows(rows)
        return (name, b"\n".join([*rows, b""])) if rows else None

    def _write_segment(self) -> None:
        if not (segment := self._segment):
            return
        try:
            self._files.write(f"{self._prefix}/{segment[0]}", segment[1])
        except StoreError as error:
            self._error = error
            raise
        self._segment = self._write_started_at = self._error = None

    @contextlib.contextmanager
    def flush_in_background(
        self, interval_seconds: float = FLUSH_INTERVAL_SECONDS
    ) -> Iterator[None]:
        """Flush from a thread during the block, so that a busy event loop cannot delay it.

        If rows are unsaved at the end, copies them to the local fallback and raises StoreError.
        """
        done = threading.Event()

        abandoned = threading.Event()

        def flush_periodically() -> None:
            while not done.wait(clock.to_real_seconds(interval_seconds)):
                with contextlib.suppress(StoreError):  # the rows stay queued for the next flush
                    self.flush()
            try:
                self.flush()
            except StoreError:
                self._retry_flush(abandoned)

        writer = threading.Thread(target=flush_periodically, name="journal", daemon=True)
        writer.start()
        try:
            yield
        finally:
            done.set()
            try:
                self._wait_for_writer(writer)
            except BaseException:  # also a second Ctrl-C
                abandoned.set()
                self._save_locally()
                raise

    def _retry_flush(self, abandoned: threading.Event) -> None:
        """Retry `flush` until it succeeds or `abandoned` is set."""
        import tenacity  # imported late, because every command imports this module

        with contextlib.suppress(tenacity.RetryError):
            tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(StoreError),
                stop=tenacity.stop_when_event_set(abandoned),
                wait=tenacity.wait_fixed(clock.to_real_seconds(FLUSH_INTERVAL_SECONDS)),
            )(self.flush)

    def _wait_for_writer(self, writer: threading.Thread) -> None:
        while writer.is_alive():
            writer.join(0.1)
            if error := self.get_timeout_error():
                raise error

    def _save_locally(self) -> None:
        files, directory = self._get_local_fallback()
        with self._segment_lock:
            segments = self._segment, self._pop_rows()
        for name, content in filter(None, segments):
            with contextlib.suppress(StoreError):
                files.write(f"{directory}/{name}", content)

    def _get_local_fallback(self) -> tuple[ObjectStore, str]:
        """Return the local store and directory that keep rows during a store outage."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        directory = compute_digest(self._files.locate(self._prefix))
        return LocalObjectStore(Path(cache, "eval-pipeline", "unsaved")), directory


def _compress_rows(rows: Sequence[bytes]) -> bytes:
    """Return one frame whose blocks end at rows, since only complete blocks can be decoded."""
    groups = itertools.batched(rows, math.ceil(len(rows) / MAX_SEGMENT_BLOCKS), strict=False)
    compressor = zstd.ZstdCompressor(options=COMPRESSION_OPTIONS)
    blocks = [
        compressor.compress(b"\n".join([*group, b""]), compressor.FLUSH_BLOCK) for group in groups
    ]
    return b"".join([*blocks, compressor.flush()])
