"""Reads a trace file for one day, and skips corrupt data that belongs to other days."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from datetime import date
from typing import IO

from eval_pipeline.formats.traces.days import DAY_NS, MAX_IDLE_NS, get_day_start
from eval_pipeline.formats.traces.files import TraceFile
from eval_pipeline.formats.traces.otlp import iter_documents, parse_spans
from eval_pipeline.formats.traces.span import Span
from eval_pipeline.model import InputError

_TIMESTAMP = re.compile(rb'TimeUnixNano"\s*:\s*"?(\d{18,19})[",}\s]')


def iter_day_spans(
    stream: IO[bytes], file: TraceFile, day: date, on_skipped: Callable[[str], None]
) -> Iterator[Span]:
    """Yield the spans of `stream`, and pass the error of each skipped part to `on_skipped`.

    Corrupt data is dated by its own timestamps, or else by those of the previous line. Without
    either, it can belong to any day until `file` was last modified.

    Raises:
        InputError: Corrupt data may have spans of `day`.
        gzip.BadGzipFile, EOFError, zlib.error: The same, for compressed data.
    """
    previous = b""
    try:
        for line_number, content in iter_documents(stream, file.location):
            try:
                yield from parse_spans(content, file.location, line_number)
            except InputError as error:
                if _may_affect_day(_find_times(content) or _find_times(previous), file, day):
                    raise
                on_skipped(str(error))
            else:
                previous = content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        times = _find_times(previous)  # the unreadable rest can be of any length
        if _may_affect_day(times and [*times, max(times) + DAY_NS], file, day):
            raise
        on_skipped(f"{file.location}: corrupt or truncated gzip data: {error}")


def _find_times(content: bytes) -> list[int]:
    return list(map(int, _TIMESTAMP.findall(content)))


def _may_affect_day(times_ns: list[int], file: TraceFile, day: date) -> bool:
    times_ns, start_ns = times_ns or [0, file.get_modified_ns()], get_day_start(day)
    return (
        min(times_ns) < start_ns + DAY_NS + MAX_IDLE_NS and max(times_ns) >= start_ns - MAX_IDLE_NS
    )
