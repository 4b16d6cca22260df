"""The sensor that adds finished runs' alerts to a stored outbox, and delivers them in order."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime

import dagster as dg
from msgspec.structs import replace

from eval_pipeline.defs import runs
from eval_pipeline.defs.alerts.messages import format_load_errors_message, iter_run_messages
from eval_pipeline.defs.alerts.state import AlertState, SuiteState, read_state, write_state
from eval_pipeline.defs.clock import SYSTEM_CLOCK, Clock
from eval_pipeline.defs.resources import STORE_KEY, EvalStore
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.transport.secret_variables import WEBHOOK_VARIABLE
from eval_pipeline.transport.webhook import WebhookError, post_message

# A run's end can be stored later than that of a run with a later end time: clocks differ, and
# transactions commit out of order. Each tick therefore searches this far before the watermark.
LOOKBACK_SECONDS = 600
PHASE_BUDGET_SECONDS = 15  # for collection, and for delivery; Dagster's tick timeout is 60 s


def build_alert_sensor(
    specs: Sequence[SuiteSpec],
    load_errors: Sequence[str] = (),
    name_suffix: str = "",
    clock: Clock = SYSTEM_CLOCK,
) -> dg.SensorDefinition:
    """Build the sensor for `specs`, which posts to the URL in WEBHOOK_VARIABLE.

    It uses the `EvalStore` resource whose key ends in `name_suffix`. A tick fails if the webhook
    rejects a message, and the next tick retries that message.
    """
    name, store_key = f"post_alerts{name_suffix}", STORE_KEY + name_suffix

    @dg.sensor(
        name=name,
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys={store_key},
    )
    def post_alerts(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Posts to the webhook when a suite's verdict changes or a run ends without one."""
        instance, origin = context.instance, context.code_location_origin
        key = f"eval-pipeline/{name}/{origin.location_name if origin else ''}"
        state = read_state(instance, key) or AlertState(clock.time())
        for spec in specs:
            state.suites.setdefault(spec.slug, SuiteState(replace(spec, metrics=())))
        store = getattr(context.resources, store_key)
        # A removed suite is kept until its runs are processed, and while it may have a load error.
        if _collect_messages(instance, store, state, clock) and not load_errors:
            state.suites = {spec.slug: state.suites[spec.slug] for spec in specs}
        if (digest := compute_digest(list(load_errors))) != state.load_errors_digest:
            state.outbox += [format_load_errors_message(len(load_errors))] if load_errors else []
            state.load_errors_digest = digest
        write_state(instance, key, state)
        delivered_count = _deliver_messages(instance, key, state, clock)
        return dg.SkipReason(f"Alerts delivered: {delivered_count}. Pending: {len(state.outbox)}.")

    return post_alerts


def _collect_messages(
    instance: dg.DagsterInstance, store: EvalStore, state: AlertState, clock: Clock
) -> bool:
    """Add the alerts of newly finished runs to `state`. Return whether no such run remains."""
    now, deadline = clock.time(), clock.monotonic() + PHASE_BUDGET_SECONDS
    start_time = state.watermark - LOOKBACK_SECONDS
    state.end_times_by_run = {id: t for id, t in state.end_times_by_run.items() if t > start_time}
    runs_filter = dg.RunsFilter(
        statuses=runs.FINISHED_STATUSES, updated_after=datetime.fromtimestamp(start_time, UTC)
    )
    for record in sorted(instance.get_run_records(runs_filter), key=runs.get_end_time):
        run, end_time = record.dagster_run, runs.get_end_time(record)
        if end_time <= start_time or run.run_id in state.end_times_by_run:
            continue
        if runs.is_active(instance, record, now) or clock.monotonic() >= deadline:
            return False
        state.outbox += iter_run_messages(instance, store, run, state.suites.values())
        state.end_times_by_run[run.run_id] = end_time
        state.watermark = max(state.watermark, min(end_time, now))
    return True


def _deliver_messages(
    instance: dg.DagsterInstance, key: str, state: AlertState, clock: Clock
) -> int:
    """Post the outbox in order, store `state` after each message, and return their number."""
    delivered_count, deadline = 0, clock.monotonic() + PHASE_BUDGET_SECONDS
    while state.outbox and clock.monotonic() < deadline:
        try:
            post_message(os.environ[WEBHOOK_VARIABLE].strip(), state.outbox[0])
        except WebhookError as error:
            raise dg.Failure(
                f"{WEBHOOK_VARIABLE}: {error}. Alerts left for the next tick: {len(state.outbox)}."
            ) from None
        del state.outbox[0]
        write_state(instance, key, state)
        delivered_count += 1
    return delivered_count
