"""A suite's Dagster schedule, with the cron semantics of `formats.cron`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

import dagster as dg

from eval_pipeline.defs.runs import list_active_runs
from eval_pipeline.defs.source import SuiteSource
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.formats.cron import Cron, Interval, parse_schedule

EVERY_MINUTE = "* * * * *"
MINUTES_PER_DAY = 24 * 60
MAX_TICK_DELAY = timedelta(minutes=5)  # a tick that is evaluated later than this is skipped
DST_SAFE_HOURS = frozenset(range(4, 22))  # no daylight saving change skips or repeats these hours
# Their clocks shift by 30 minutes or two hours. Dagster assumes one hour, and would miss ticks.
IRREGULAR_DST_ZONES = frozenset({"Australia/Lord_Howe", "Australia/LHI", "Antarctica/Troll"})


def build_suite_schedule(spec: SuiteSpec, source: SuiteSource, text: str) -> dg.ScheduleDefinition:
    """Build the schedule for the expression `text`. Raise ValueError if it is invalid."""
    schedule = parse_schedule(text)
    cron, zone = to_dagster_cron(schedule)

    def evaluate_tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        scheduled_time = context.scheduled_execution_time
        if not schedule.is_due(scheduled_time):
            return dg.SkipReason(f"{text} is not due.")
        if datetime.now(UTC) - scheduled_time > MAX_TICK_DELAY:
            return dg.SkipReason("This tick was missed, and missed ticks are not run later.")
        if active_runs := list_active_runs(context.instance, spec):
            return dg.SkipReason(f"Run {active_runs[0].run_id} of this suite has not finished.")
        if reason := source.find_skip_reason(spec, context):
            return dg.SkipReason(reason)
        return dg.RunRequest()

    return dg.ScheduleDefinition(
        name=f"{spec.slug}_schedule",
        job_name=spec.job_name,
        cron_schedule=cron,
        execution_timezone=zone,
        execution_fn=evaluate_tick,
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Evaluates {spec.title} on the schedule `{text}`.",
    )


def to_dagster_cron(schedule: Cron | Interval) -> tuple[str | list[str], str]:
    """Return one or more cron expressions and a time zone that tick whenever `schedule` is due.

    If Dagster cannot express `schedule` exactly, they tick more often and the extra ticks are
    skipped. A fixed hour that daylight saving repeats ticks only at its second occurrence.
    """
    if isinstance(schedule, Interval):
        return _convert_interval(schedule.seconds), "UTC"
    is_dst_safe = schedule.hours and schedule.hours <= DST_SAFE_HOURS
    if schedule.zone in IRREGULAR_DST_ZONES and not is_dst_safe:
        return EVERY_MINUTE, "UTC"
    days, weekdays = schedule.days, schedule.weekdays
    if days and weekdays:  # cron libraries disagree on how these two combine
        days = weekdays = None
    fields = schedule.minutes, schedule.hours, days, schedule.months, weekdays
    return " ".join(map(_format_cron_field, fields)), schedule.zone


def _convert_interval(seconds: int) -> str | list[str]:
    if seconds % 3600 == 0:
        hours = seconds // 3600
        return f"0 */{hours} * * *" if 1 < hours < 24 and 24 % hours == 0 else "0 * * * *"
    if seconds % 60:
        return EVERY_MINUTE
    minutes = seconds // 60
    if 60 % minutes and MINUTES_PER_DAY % minutes == 0:
        return _list_daily_crons(minutes)
    step = math.gcd(minutes, 60)
    return f"*/{step} * * * *" if step > 1 else EVERY_MINUTE


def _list_daily_crons(interval_minutes: int) -> list[str]:
    """Return expressions that together tick exactly at an interval that divides a day."""
    hours_by_minute, minutes_by_hours = defaultdict(list), defaultdict(list)
    for minute_of_day in range(0, MINUTES_PER_DAY, interval_minutes):
        hours_by_minute[minute_of_day % 60].append(minute_of_day // 60)
    for minute, hours in hours_by_minute.items():
        minutes_by_hours[_format_cron_field(hours)].append(minute)
    return [
        f"{_format_cron_field(minutes)} {hour_field} * * *"
        for hour_field, minutes in minutes_by_hours.items()
    ]


def _format_cron_field(values: Collection[int] | None) -> str:
    if values is None:
        return "*"
    spans = []
    for _, span in itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0]):
        first, *rest = (value for _, value in span)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)
