from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.formats.cron import parse_schedule


def list_ticks(schedule, start, hours):
    parsed, first = parse_schedule(schedule), datetime.fromisoformat(start).replace(tzinfo=UTC)
    minutes = (first + timedelta(minutes=n) for n in range(hours * 60))
    return [f"{minute:%d %H:%M}" for minute in minutes if parsed.is_due(minute)]


@pytest.mark.parametrize(
    ("schedule", "start", "hours", "expected"),
    [
        ("0 6 * * *", "2027-01-01", 48, ["01 06:00", "02 06:00"]),
        ("@weekly", "2027-01-01", 168, ["03 00:00"]),
        ("40/10 0 ? * *", "2027-01-01", 2, ["01 00:40", "01 00:50"]),
        ("0,30, 0 * * *", "2027-01-01", 2, ["01 00:00", "01 00:30"]),
        ("0 0 2 JAN mon", "2027-01-01", 120, ["02 00:00", "04 00:00"]),
        ("0 0 */2 * MON", "2027-01-01", 96, ["01 00:00", "03 00:00", "04 00:00"]),
        ("@every 1h30m", "2027-01-01", 4, ["01 00:00", "01 01:30", "01 03:00"]),
        ("CRON_TZ=Europe/Paris 30 2 * * *", "2027-03-27", 72, ["27 01:30", "29 00:30"]),
        ("TZ=Europe/Paris 30 2 * * *", "2027-10-31", 24, ["31 00:30", "31 01:30"]),
    ],
)
def test_schedule_fires_at_expected_times(schedule, start, hours, expected):
    assert list_ticks(schedule, start, hours) == expected


@pytest.mark.parametrize(
    ("schedule", "expected_error"),
    [
        ("0 0 * * 7", "weekday must be from 0 to 6"),
        ("0 0 0 * * *", "needs 5 fields"),
        ("0 0 L * *", "day must be"),
        ("0 22-2 * * *", "starts after its end"),
        ("*/0 * * * *", "not a valid minute"),
        (", * * * *", "not a valid minute"),
        ("0 0 30 2 *", "matches no calendar date"),
        ("@reboot", "is not one of"),
        ("@every 1d", "the units are"),
        ("@every " + "9" * 400 + "h", "292 years"),
        ("@every " + "9" * 5000, "at most 500 characters"),
        ("@every 30s", "at least 1m"),
        ("CRON_TZ=Mars/Base @daily", "not an IANA time zone"),
    ],
)
def test_invalid_schedule_raises_value_error(schedule, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        parse_schedule(schedule)


@given(st.integers(0, 59), st.integers(0, 59), st.integers(1, 70))
def test_stepped_range_fires_on_exactly_its_minutes(first_bound, second_bound, step):
    low, high = sorted((first_bound, second_bound))
    expected = [f"01 00:{minute:02}" for minute in range(low, high + 1, step)]
    assert list_ticks(f"{low}-{high}/{step} * * * *", "2027-01-01", 1) == expected
