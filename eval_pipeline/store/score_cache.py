"""A persistent cache of judges' scores, shared between evaluations.

Each process appends small JSONL segments to a journal. Compaction merges them into one segment
that is sorted by fingerprint, and is searched without being loaded. The entries of the other
segments are indexed in a temporary SQLite database, which spills to disk.
"""

import contextlib
import heapq
import itertools
import logging
import sqlite3
import time
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import IO

import msgspec

from eval_pipeline.model import Frozen, Score, StoreError
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.store.journal import MAX_PARALLEL_REQUESTS, Journal
from eval_pipeline.store.layout import encode_path_segment
from eval_pipeline.store.object_store import ObjectStore
from eval_pipeline.store.sorted_segment import SortedSegment

log = logging.getLogger(__name__)

MAX_SCORE_COUNT = 500_000  # for each Platform and metric; the oldest are evicted first
COMPACTION_SEGMENT_COUNT = 32
COMPACTION_ENTRY_COUNT = 20_000  # entries outside sorted segments

_SORTED_SUFFIX = ".sorted.jsonl"
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE entries (fingerprint TEXT PRIMARY KEY, stored_at INTEGER, line BLOB);
"""
_INSERT = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)"


class _Entry(Frozen, frozen=True, array_like=True):
    fingerprint: str
    score: Score
    stored_at: int = 0  # nanoseconds since the epoch; orders eviction


_decode_entry = msgspec.json.Decoder(_Entry).decode


class ScoreCache:
    """One Platform's scores for one metric, keyed by a fingerprint of each score's inputs.

    Processes can share the stored segments. One thread at a time can use an instance.
    """

    def __init__(self, files: ObjectStore, platform: str | None, metric: str) -> None:
        self._files = files
        self._prefix = f"judgements/{encode_path_segment(platform)}/{encode_path_segment(metric)}"
        self._journal = Journal(files, self._prefix, _Entry)
        self._index = sqlite3.connect("", check_same_thread=False)  # "" is a temporary database
        self._index.executescript(_SCHEMA)
        self._sorted_segments: list[SortedSegment] = []  # newest first
        self._open_files = contextlib.ExitStack()

    def open_stored_scores(self) -> None:
        """Make the stored scores visible to `get_score`, and compact the journal if it is due.

        Raises:
            StoreError: A segment is damaged, or the store is unavailable.
        """
        keys = self._journal.list_segments()
        try:
            while not self._try_open_segments(keys):
                keys = self._journal.list_segments()
            [[entry_count]] = self._index.execute("SELECT count(*) FROM entries")
            if (
                len(keys) >= COMPACTION_SEGMENT_COUNT
                or entry_count >= COMPACTION_ENTRY_COUNT
                or len(self._sorted_segments) > 1
            ):
                with contextlib.suppress(StoreError):  # compaction is only an optimization
                    self._compact_segments(keys)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot index {self._files.locate(self._prefix)}: {error}") from None

    def get_score(self, fingerprint: str) -> Score | None:
        """Return the latest score for `fingerprint`, or None if it is missing or unreadable."""
        query = "SELECT line FROM entries WHERE fingerprint = ?"
        try:
            lines = self._index.execute(query, [fingerprint]).fetchone() or (
                segment.find_line(fingerprint) for segment in self._sorted_segments
            )
            line = next(filter(None, lines), None)
            return _decode_entry(line).score if line else None
        except (OSError, sqlite3.Error, msgspec.DecodeError, UnicodeError) as error:
            log.warning("cannot reuse a score in %s: %s", self._files.locate(self._prefix), error)
            return None

    def add_score(self, fingerprint: str, score: Score) -> None:
        """Add `score`. It is persisted by `flush_in_background`."""
        entry = _Entry(fingerprint, score, time.time_ns())
        self._journal.append(entry)
        with contextlib.suppress(sqlite3.Error):  # a full disk must not discard a paid judgement
            self._index.execute(_INSERT, (fingerprint, entry.stored_at, msgspec.json.encode(entry)))

    @contextlib.contextmanager
    def flush_in_background(self) -> Iterator[None]:
        """Persist added scores in the background during the block."""
        with self._journal.flush_in_background(interval_seconds=5.0):
            yield

    def close(self) -> None:
        self._open_files.close()
        self._index.close()

    def _try_open_segments(self, keys: Sequence[str]) -> bool:
        """Return False if another process deleted one of `keys` by compacting it."""
        self._sorted_segments.clear()
        self._open_files.close()
        try:
            for batch in itertools.batched(keys, MAX_PARALLEL_REQUESTS, strict=False):
                self._open_segments(batch)
        except StoreError:
            if set(keys).issubset(self._journal.list_segments()):
                raise
            return False
        return True

    def _open_segments(self, keys: Sequence[str]) -> None:
        def open_file(key: str) -> IO[bytes]:
            owner = self._open_files if key.endswith(_SORTED_SUFFIX) else stack
            return owner.enter_context(self._files.open_reader(key))

        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(keys)) as executor:
            for key, file in zip(keys, executor.map(open_file, keys), strict=True):
                if key.endswith(_SORTED_SUFFIX):
                    self._sorted_segments.insert(0, SortedSegment(file))
                else:
                    self._index.executemany(_INSERT, self._iter_rows(file, key))

    def _iter_rows(self, file: IO[bytes], key: str) -> Iterator[tuple[str, int, bytes]]:
        file.seek(0)
        try:
            for line in file:
                if line.endswith(b"\n") and not line.isspace():
                    entry = _decode_entry(line)
                    yield entry.fingerprint, entry.stored_at, line[:-1]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StoreError(f"{self._files.locate(key)} is damaged: {error}") from None

    def _iter_merged_rows(self) -> Iterator[tuple[str, int, bytes]]:
        """Yield the latest row of each fingerprint, sorted by fingerprint."""
        rows = heapq.merge(
            self._index.execute("SELECT * FROM entries ORDER BY fingerprint"),
            *(self._iter_rows(segment.file, self._prefix) for segment in self._sorted_segments),
            key=itemgetter(0),
        )
        return (next(group) for _, group in itertools.groupby(rows, itemgetter(0)))

    def _compact_segments(self, keys: Sequence[str]) -> None:
        """Replace the segments `keys`, which must be open, with one sorted segment.

        Its name follows from `keys`, so processes that compact concurrently write one object.
        """
        timestamps = array("q", (stored_at for _, stored_at, _ in self._iter_merged_rows()))
        evicted = heapq.nsmallest(len(timestamps) - MAX_SCORE_COUNT, timestamps)
        cutoff = evicted[-1] if evicted else 0
        remaining_ties = evicted.count(cutoff)  # how many entries to evict at `cutoff` itself
        timestamp = keys[-1].rpartition("/")[2].partition("-")[0]
        sorted_key = f"{self._prefix}/{timestamp}-{compute_digest(keys)}{_SORTED_SUFFIX}"
        with self._files.open_writer(sorted_key) as file:
            for _, stored_at, line in self._iter_merged_rows():
                if stored_at == cutoff and remaining_ties:
                    remaining_ties -= 1
                elif stored_at >= cutoff:
                    file.write(line + b"\n")
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            list(executor.map(self._files.delete, keys))
