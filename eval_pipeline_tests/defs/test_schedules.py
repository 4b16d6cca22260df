import itertools
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import dagster as dg
import pytest

# Private: this is the scheduler's cron iterator, which the translation must agree with.
from dagster._utils.schedules import schedule_execution_time_iterator
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.defs.factory import build_suite_definitions
from eval_pipeline.defs.files import FileSource
from eval_pipeline.defs.schedules import to_dagster_cron
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.formats.cron import parse_schedule
from eval_pipeline_tests.defs.launching import SMOKE, add_run

MINUTE = timedelta(minutes=1)
NOON = datetime(2100, 1, 4, 12, tzinfo=UTC)


class SuspendedSource(FileSource):
    def find_skip_reason(self, spec, context):
        return "The Platform is suspended."


def evaluate_tick(instance, text, tick_time, source=FileSource):
    spec = SuiteSpec("smoke", ("a", "b"), platform="shop", schedule=text)
    definitions = build_suite_definitions([spec], source(list, {}))
    context = dg.build_schedule_context(instance, tick_time)
    return definitions.schedules[0].evaluate_tick(context)


@pytest.fixture
def instance(persistent_instance):
    return persistent_instance


@pytest.mark.parametrize(
    ("text", "cron", "zone"),
    [
        ("@weekly", "0 0 * * 0", "UTC"),
        ("5/20 9 ? jan-mar MON-FRI", "5,25,45 9 * 1-3 1-5", "UTC"),
        ("CRON_TZ=Europe/Berlin 0 6 * * *", "0 6 * * *", "Europe/Berlin"),
        ("CRON_TZ=Europe/Berlin 0 2 * * *", "0 2 * * *", "Europe/Berlin"),
        ("CRON_TZ=Australia/Lord_Howe 30 2 * * *", "* * * * *", "UTC"),
        ("0 6 1 * mon", "0 6 * * *", "UTC"),
        ("@every 15m", "*/15 * * * *", "UTC"),
        ("@every 6h", "0 */6 * * *", "UTC"),
        ("@every 90m", ["0 0,3,6,9,12,15,18,21 * * *", "30 1,4,7,10,13,16,19,22 * * *"], "UTC"),
        ("@every 50m", "*/10 * * * *", "UTC"),
        ("@every 7m", "* * * * *", "UTC"),
    ],
)
def test_schedule_translates_to_dagster_cron(text, cron, zone):
    assert to_dagster_cron(parse_schedule(text)) == (cron, zone)


_CRONS = st.tuples(
    st.sampled_from(
        [
            "",
            "TZ=Europe/Berlin",
            "TZ=America/New_York",
            "TZ=Australia/Lord_Howe",
            "TZ=Asia/Kathmandu",
        ]
    ),
    st.sampled_from(["0", "30", "*/20", "10-12", "0-59"]),
    st.sampled_from(["*", "2", "4", "21", "9-17", "*/6", "0-23"]),
    st.sampled_from(["*", "*", "1", "*/2", "29", "31", "1-31", "7,14"]),
    st.sampled_from(["*", "*", "3,4,10,11", "1-12"]),
    st.sampled_from(["*", "*", "0", "1-5", "*/2", "0-6"]),
).map(" ".join)
_INTERVALS = st.sampled_from(["61s", "7m", "20m", "1h", "5h", "8h", "24h", "36h"])
# Each is shortly before a month's end or a change of daylight saving in one of the zones.
_STARTS = st.sampled_from([(3, 13), (3, 27), (3, 29), (4, 2), (10, 1), (10, 30), (11, 6)])


@settings(max_examples=150)
@given(_CRONS | _INTERVALS.map("@every {}".format), _STARTS)
def test_dagster_ticks_whenever_the_schedule_is_due(text, day):
    schedule, start = parse_schedule(text), datetime(2027, *day, tzinfo=UTC)
    cron, zone = to_dagster_cron(schedule)
    if cron == "* * * * *":
        return
    minutes = [start + n * MINUTE for n in range(3 * 24 * 60)]
    ticks = schedule_execution_time_iterator(start.timestamp(), cron, zone)
    ticks = itertools.takewhile(
        lambda tick_time: tick_time <= minutes[-1], (t.astimezone(UTC) for t in ticks)
    )

    def list_local_times(times):
        """A local time that daylight saving repeats is listed once."""
        return sorted(
            {f"{t.astimezone(ZoneInfo(zone)):%F %R}" for t in times if schedule.is_due(t)}
        )

    assert list_local_times(ticks) == list_local_times(minutes)


def test_a_tick_runs_only_when_due_and_on_time(instance):
    assert len(evaluate_tick(instance, "@every 90m", NOON).run_requests) == 1
    assert "not due" in evaluate_tick(instance, "@every 90m", NOON + 60 * MINUTE).skip_message
    assert (
        "missed"
        in evaluate_tick(instance, "* * * * *", datetime.now(UTC) - 10 * MINUTE).skip_message
    )
    assert "suspended" in evaluate_tick(instance, "@hourly", NOON, SuspendedSource).skip_message


def test_a_tick_is_skipped_only_while_the_suites_agents_are_being_called(instance):
    add_run(instance, dg.DagsterRunStatus.FAILURE)
    add_run(instance, job_name="other_job")
    add_run(instance, asset_selection={SMOKE.get_asset_key("metric_scores")})
    assert evaluate_tick(instance, "@hourly", NOON).run_requests

    for run_fields in (
        {},
        {"job_name": "__ASSET_JOB", "asset_selection": {SMOKE.get_asset_key("responses")}},
    ):
        active_run = add_run(instance, **run_fields)
        assert active_run.run_id in evaluate_tick(instance, "@hourly", NOON).skip_message
        instance.report_run_canceled(active_run)
