"""Groups spans into traces and conversations, in a temporary database that bounds memory."""

import contextlib
import hashlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from datetime import date
from operator import itemgetter

import msgspec

from eval_pipeline.formats.traces.conventions import get_conversation_id, get_tool_name
from eval_pipeline.formats.traces.days import get_read_window, select_day_traces
from eval_pipeline.formats.traces.span import Span
from eval_pipeline.model import StoreError

MIN_NESTED_AGENT_RATE = 0.9
"""A tool runs a nested agent if this fraction of its calls has one, apart from a single call."""
_RANK_LENGTH = 39  # of the prefix from `_build_row` that sorts a trace's conversation ids
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -16384;
    CREATE TABLE spans (trace_id, start_ns, end_ns, is_agent, ranked_id, id, tool_name, payload);
    CREATE TABLE run_parents (trace_id, id, PRIMARY KEY (trace_id, id)) WITHOUT ROWID;
    CREATE TABLE selected (conversation_id, trace_id, start_ns, sample_key);
"""
_GROUP_TRACES = f"""
    CREATE INDEX spans_by_trace ON spans (trace_id, start_ns, end_ns, is_agent, ranked_id);
    CREATE TABLE traces AS
    SELECT trace_id, min(start_ns) AS start_ns, max(end_ns) AS end_ns, max(is_agent) AS is_agent,
        coalesce(substr(min(ranked_id), {_RANK_LENGTH + 1}), trace_id) AS conversation_id
    FROM spans GROUP BY trace_id;
"""
_COUNT_NESTED_AGENTS = """
    SELECT tool_name, count(*), count(run_parents.id)
    FROM spans LEFT JOIN run_parents USING (trace_id, id)
    WHERE tool_name IS NOT NULL GROUP BY tool_name
"""
_SELECT_CONVERSATIONS = """
    SELECT conversation_id FROM (
        SELECT conversation_id, min(start_ns) AS start_ns FROM selected
        GROUP BY conversation_id ORDER BY min(sample_key) LIMIT ?
    ) ORDER BY start_ns, conversation_id
"""


@contextlib.contextmanager
def open_span_index(day: date | None) -> Iterator[SpanIndex]:
    """Yield an empty index. SQLite unlinks its file at once, so no process end leaves it behind.

    Raises:
        StoreError: The temporary file cannot be written.
    """
    try:
        with contextlib.closing(sqlite3.connect("")) as connection:
            connection.executescript(_SCHEMA)
            yield SpanIndex(connection, day)
    except sqlite3.OperationalError as error:
        raise StoreError(
            f"cannot index the spans in a temporary file: {error}; free disk space, or set TMPDIR "
            "to another directory"
        ) from error


class SpanIndex:
    """Call `add_spans` for each file, then `select_conversations`, then `iter_conversations`.

    Attributes:
        span_count: The number of spans added, including duplicates and those of other days.
        conversation_count: The number of conversations, before sampling.
        ignored_trace_count: The number of traces that are not agent traffic.
    """

    def __init__(self, connection: sqlite3.Connection, day: date | None) -> None:
        self._connection, self._day = connection, day
        self._encode_span = msgspec.msgpack.Encoder().encode
        self._decode_span = msgspec.msgpack.Decoder(Span).decode
        self._tool_names: set[str] = set()
        self.span_count = self.conversation_count = self.ignored_trace_count = 0

    def add_spans(self, spans: Iterable[Span]) -> None:
        self._connection.executemany(
            "INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._iter_rows(spans)
        )

    def select_conversations(self, seed: int) -> None:
        """Group the spans, and give each conversation of the day a sample key from `seed`."""
        self._connection.executescript(_GROUP_TRACES)
        query = "SELECT count(*) FROM traces WHERE NOT is_agent"
        self.ignored_trace_count = self._connection.execute(query).fetchone()[0]
        self._connection.executemany(
            "INSERT INTO selected VALUES (?, ?, ?, ?)", self._iter_selected_rows(seed)
        )
        self._connection.execute(
            "CREATE INDEX by_conversation ON selected (conversation_id, start_ns, trace_id)"
        )

    def has_tool_span(self, name: str) -> bool:
        return name in self._tool_names

    def find_agent_tools(self) -> set[str]:
        """Return the names of the tools whose successful calls run a nested agent."""
        if not self._connection.execute("SELECT 1 FROM run_parents LIMIT 1").fetchone():
            return set()
        return {
            name
            for name, call_count, nested_count in self._connection.execute(_COUNT_NESTED_AGENTS)
            if nested_count >= max(1, MIN_NESTED_AGENT_RATE * (call_count - 1))
        }

    def iter_conversations(
        self, sample_size: int | None
    ) -> Iterator[tuple[str, bool, Iterator[list[Span]]]]:
        """Yield the conversations in order of time.

        Each is its id, whether a span gave that id, and the spans of each of its traces. A trace
        without a conversation id is a conversation under its trace id.
        """
        limit = -1 if sample_size is None else sample_size
        for (id,) in self._connection.execute(_SELECT_CONVERSATIONS, [limit]):
            query = "SELECT trace_id FROM selected WHERE conversation_id = ? ORDER BY start_ns, 1"
            trace_ids = [row[0] for row in self._connection.execute(query, [id])]
            yield id, trace_ids != [id], map(self._read_trace, trace_ids)

    def _iter_rows(self, spans: Iterable[Span]) -> Iterator[tuple[object, ...]]:
        start_ns, end_ns = get_read_window(self._day) if self._day else (0, 2**63)
        for span in spans:
            self.span_count += 1
            if span.end_ns >= start_ns and span.start_ns < end_ns:
                if span.parent_id and span.kind in ("agent", "chain"):
                    self._connection.execute(
                        "INSERT OR IGNORE INTO run_parents VALUES (?, ?)",
                        (span.trace_id, span.parent_id),
                    )
                yield self._build_row(span)

    def _build_row(self, span: Span) -> tuple[object, ...]:
        """Rank the span's conversation id. A nested agent, which starts later, can have its own."""
        id = get_conversation_id(span)
        is_agent = span.kind in ("agent", "model", "tool") or (span.kind == "chain" and bool(id))
        rank = id and f"{span.kind == 'other':d}{span.start_ns:019}{2**63 - span.end_ns:019}{id}"
        span_id = tool_name = None
        if span.kind == "tool":
            self._tool_names.add(name := get_tool_name(span))
            span_id, tool_name = (None, None) if span.error else (span.id, name)
        payload = self._encode_span(span)
        return (
            span.trace_id,
            span.start_ns,
            span.end_ns,
            is_agent,
            rank,
            span_id,
            tool_name,
            payload,
        )

    def _iter_selected_rows(self, seed: int) -> Iterator[tuple[object, ...]]:
        rows = self._connection.execute(
            "SELECT conversation_id, trace_id, start_ns, end_ns FROM traces WHERE is_agent "
            "ORDER BY conversation_id, start_ns"
        )
        for id, group in itertools.groupby(rows, itemgetter(0)):
            traces = list(group)
            if self._day:
                indexes = select_day_traces([trace[2:] for trace in traces], self._day)
                traces = [traces[index] for index in indexes]
            self.conversation_count += bool(traces)
            sample_key = hashlib.blake2b(f"{seed}:{id}".encode(), digest_size=8).digest()
            yield from ((id, trace_id, start_ns, sample_key) for _, trace_id, start_ns, _ in traces)

    def _read_trace(self, trace_id: str) -> list[Span]:
        """Return each span once. Of differing copies, the longest is kept, whatever their order."""
        rows = self._connection.execute("SELECT payload FROM spans WHERE trace_id = ?", [trace_id])
        payloads = sorted((row[0] for row in rows), key=lambda payload: (len(payload), payload))
        return list({span.id: span for span in map(self._decode_span, payloads)}.values())
