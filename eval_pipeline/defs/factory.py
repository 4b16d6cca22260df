"""Building Dagster definitions from `SuiteSpec`s."""

import os
from collections.abc import Sequence

import dagster as dg

from eval_pipeline.defs.alerts.sensor import build_alert_sensor
from eval_pipeline.defs.assets import build_suite_assets
from eval_pipeline.defs.jobs import build_suite_job
from eval_pipeline.defs.load_errors import build_error_definitions, format_load_errors
from eval_pipeline.defs.resources import STORE_KEY, EvalStore
from eval_pipeline.defs.schedules import build_suite_schedule
from eval_pipeline.defs.sensors import build_store_sensor
from eval_pipeline.defs.source import SuiteSource
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.defs.trace_definitions import build_trace_definitions
from eval_pipeline.defs.trace_source import TraceSource, TraceSpec
from eval_pipeline.transport.secret_variables import WEBHOOK_VARIABLE


def build_suite_definitions(
    specs: Sequence[SuiteSpec],
    source: SuiteSource,
    store: EvalStore | None = None,
    errors: Sequence[str] = (),
    name_suffix: str = "",
    traces: Sequence[tuple[TraceSpec, TraceSource]] = (),
) -> dg.Definitions:
    """Build the assets, jobs, schedules and sensors for `specs`, and the daily `traces`.

    A suite that cannot be defined is omitted. Its error is added to `errors`, which the UI shows in
    the asset `suites_not_loaded`. `name_suffix` is appended to the names of that asset, the sensors
    and the store resource, so that the results of several calls can be merged.

    Raises:
        DagsterInvalidDefinitionError: There are errors, under `dagster definitions validate`.
    """
    errors = list(errors)
    suites: dict[str, SuiteSpec] = {}
    schedules = []
    for spec in _select_required_specs(specs):
        if other := suites.get(spec.slug):
            errors.append(f"{spec.title}: its name clashes with the suite {other.title}")
            continue
        suites[spec.slug] = spec
        try:
            schedules += (
                [build_suite_schedule(spec, source, spec.schedule)] if spec.schedule else []
            )
        except ValueError as error:
            errors.append(f"{spec.title}: schedule: {error}")
    store_key, daily_definitions = STORE_KEY + name_suffix, {}
    for trace_spec, trace_source in traces:
        if (slug := trace_spec.suite.slug) in suites or slug in daily_definitions:
            errors.append(f"{trace_spec.suite.title}: its name clashes with another suite")
        else:
            daily_definitions[slug] = build_trace_definitions(trace_spec, trace_source, store_key)
    if errors and os.environ.get("DAGSTER_IS_DEFS_VALIDATION_CLI"):
        raise dg.DagsterInvalidDefinitionError(format_load_errors(errors))
    assets = [
        asset for spec in suites.values() for asset in build_suite_assets(spec, source, store_key)
    ]
    sensors = [build_store_sensor(list(suites.values()), name_suffix=name_suffix)]
    if os.environ.get(WEBHOOK_VARIABLE, "").strip():
        all_specs = [*(trace_spec.suite for trace_spec, _ in traces), *suites.values()]
        sensors.append(build_alert_sensor(all_specs, errors, name_suffix))
    error_definitions = [build_error_definitions(errors, name_suffix)] if errors else []
    definitions = dg.Definitions(
        assets=assets,
        jobs=[build_suite_job(spec, source) for spec in suites.values()],
        schedules=schedules,
        sensors=sensors,
        resources={store_key: store or EvalStore()},
    )
    return dg.Definitions.merge(definitions, *daily_definitions.values(), *error_definitions)


def _select_required_specs(specs: Sequence[SuiteSpec]) -> Sequence[SuiteSpec]:
    """Return only the run's suite in a run pod, where Dagster names the job, else all `specs`."""
    job = os.environ.get("DAGSTER_RUN_JOB_NAME")
    return [spec for spec in specs if spec.job_name == job] or specs
