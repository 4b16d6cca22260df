"""Parses schedules with the semantics of robfig/cron, which other cron libraries do not match."""

import re
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

MAX_SCHEDULE_LENGTH = 500

_DESCRIPTORS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("weekday", 0, 6, "sun mon tue wed thu fri sat"),
)
_FIELD_PART = re.compile(
    r"(?:(?P<all>[*?])|(?P<low>\w+)(?:-(?P<high>\w+))?)(?:/(?P<step>\d+))?", re.ASCII
)
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(ms|s|m|h)", re.ASCII)
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_MAX_DAYS_BY_MONTH = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


@dataclass(frozen=True)
class Interval:
    """An `@every` schedule. Ticks count from the Unix epoch, so a restart does not shift them."""

    seconds: int

    def is_due(self, minute: datetime) -> bool:
        """Return whether a tick occurred in the 60 seconds that end at `minute`."""
        return int(minute.timestamp()) % self.seconds < 60


@dataclass(frozen=True)
class Cron:
    """A five-field cron schedule. An unrestricted field is None."""

    minutes: frozenset[int] | None
    hours: frozenset[int] | None
    days: frozenset[int] | None
    months: frozenset[int] | None
    weekdays: frozenset[int] | None  # Sunday is 0
    zone: str = "UTC"

    def is_due(self, minute: datetime) -> bool:
        """Return whether the schedule fires at `minute`.

        A local time that daylight saving skips never fires, and one that it repeats fires twice.
        """
        local_time = minute.astimezone(ZoneInfo(self.zone))
        times = (
            (self.minutes, local_time.minute),
            (self.hours, local_time.hour),
            (self.months, local_time.month),
        )
        dates = (self.days, local_time.day), (self.weekdays, local_time.isoweekday() % 7)
        date_matches = [value in allowed for allowed, value in dates if allowed is not None]
        time_matches = all(allowed is None or value in allowed for allowed, value in times)
        return time_matches and (not date_matches or any(date_matches))


def parse_schedule(text: str) -> Cron | Interval:
    """Parse a cron expression, a descriptor such as `@daily`, or `@every DURATION`.

    Raises:
        ValueError: `text` is not a valid schedule.
    """
    if len(text) > MAX_SCHEDULE_LENGTH:
        raise ValueError(f"a schedule may have at most {MAX_SCHEDULE_LENGTH} characters")
    zone, spec = "UTC", text.strip()
    if prefix := re.match(r"(?:CRON_TZ|TZ)=(\S*)\s*", spec):
        zone, spec = prefix[1], spec[prefix.end() :]
        try:
            ZoneInfo(zone)
        except LookupError, ValueError, OSError:
            raise ValueError(f"{zone!r} is not an IANA time zone") from None
    if spec.startswith("@every "):
        seconds = int(parse_duration(spec.removeprefix("@every ").strip()))
        if seconds < 60:
            raise ValueError("@every must be at least 1m")
        return Interval(seconds)
    if spec.startswith("@") and spec not in _DESCRIPTORS:
        raise ValueError(f"{spec!r} is not one of {', '.join(_DESCRIPTORS)} or @every DURATION")
    fields = _DESCRIPTORS.get(spec, spec).split()
    if len(fields) != len(_FIELDS):
        raise ValueError(f"a cron needs 5 fields (minute hour day month weekday), not {text!r}")
    minutes, hours, days, months, weekdays = (
        _parse_field(field, *bounds) for field, bounds in zip(fields, _FIELDS, strict=True)
    )
    if (
        days
        and months
        and not weekdays
        and all(min(days) > _MAX_DAYS_BY_MONTH[m - 1] for m in months)
    ):
        raise ValueError(f"{text!r} matches no calendar date")
    return Cron(minutes, hours, days, months, weekdays, zone)


def parse_duration(text: str) -> float:
    """Return the seconds in a Go duration such as `1h30m`. Raises ValueError if it is invalid."""
    if not text or _DURATION.sub("", text):
        raise ValueError(
            f"{text!r} is not a duration such as 90m or 1h30m (the units are ms, s, m and h)"
        )
    seconds = sum(
        float(number) * _SECONDS_BY_UNIT[unit] for number, unit in _DURATION.findall(text)
    )
    if seconds > 2**63 / 1e9:  # the maximum of Go's time.Duration
        raise ValueError("the duration is longer than 292 years")
    return seconds


def _parse_field(
    text: str, name: str, minimum: int, maximum: int, value_names: str
) -> frozenset[int] | None:
    """Return the values that one cron field allows, or None if it is unrestricted."""

    def parse_value(token: str) -> int:
        if token.lower() in value_names.split():
            return minimum + value_names.split().index(token.lower())
        if not (token.isdigit() and minimum <= int(token) <= maximum):
            raise ValueError(f"the {name} must be from {minimum} to {maximum}, not {token!r}")
        return int(token)

    values: set[int] = set()
    is_unrestricted = False
    for part in [part for part in text.split(",") if part] or [text]:
        match = _FIELD_PART.fullmatch(part)
        if not match or not (step := int(match["step"] or 1)):
            raise ValueError(f"{part!r} is not a valid {name}")
        low = minimum if match["all"] else parse_value(match["low"])
        is_open_ended = match["all"] or match["step"]
        high = parse_value(match["high"]) if match["high"] else maximum if is_open_ended else low
        if low > high:
            raise ValueError(f"the {name} range {part!r} starts after its end")
        is_unrestricted |= bool(match["all"]) and step == 1
        values.update(range(low, high + 1, step))
    return None if is_unrestricted else frozenset(values)
