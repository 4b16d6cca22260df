"""Assigns each trace to exactly one UTC day, keeping a conversation across midnight together."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta

HOUR_NS = 3600 * 10**9
DAY_NS = 24 * HOUR_NS
MAX_IDLE_NS = HOUR_NS
"""A conversation continues past midnight only through pauses of at most this length."""
MAX_CARRY_OVER_NS = 12 * HOUR_NS
"""Earlier traces keep their own day, so that a conversation which never ends is still scored."""
_EPOCH = date(1970, 1, 1)


def parse_day(value: str | date) -> date:
    """Return the date for `YYYY-MM-DD`, `today` or `yesterday`. Raises ValueError otherwise."""
    if value in ("today", "yesterday"):
        return datetime.now(UTC).date() - timedelta(days=value == "yesterday")
    try:
        day = date.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"must be YYYY-MM-DD, today or yesterday, not {value!r}") from None
    if not 1970 < day.year < 2262:  # the range of 64-bit nanosecond timestamps
        raise ValueError(f"must be in the years 1971 to 2261, not {day}")
    return day


def get_day_start(day: date) -> int:
    """Return the start of `day`, in nanoseconds since 1970."""
    return (day - _EPOCH).days * DAY_NS


def get_read_window(day: date) -> tuple[int, int]:
    """Return the range of times, in nanoseconds, of the spans that `day` can depend on."""
    start_ns = get_day_start(day)
    return start_ns - DAY_NS, start_ns + 2 * DAY_NS


def select_day_traces(intervals: Sequence[tuple[int, int]], day: date) -> list[int]:
    """Return the indexes of the traces of one conversation that belong to `day`.

    A trace belongs to the day on which it ends, or to the next if the conversation continues
    past midnight. A day is therefore final once MAX_IDLE_NS has passed after its end.

    Args:
        intervals: The start and end of each trace in nanoseconds, sorted by start.
    """
    period_ends: list[int] = []  # a period is a sequence of traces without a long pause
    period_indexes = []
    for start_ns, end_ns in intervals:
        if not period_ends or start_ns - period_ends[-1] > MAX_IDLE_NS:
            period_ends.append(end_ns)
        period_ends[-1] = max(period_ends[-1], end_ns)
        period_indexes.append(len(period_ends) - 1)
    return [
        index
        for index, ((_, end_ns), period) in enumerate(zip(intervals, period_indexes, strict=True))
        if min(period_ends[period], end_ns + MAX_CARRY_OVER_NS) // DAY_NS == (day - _EPOCH).days
    ]
