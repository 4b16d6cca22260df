"""Launching runs in this process, with the selections and tags that the UI and daemon use."""

import asyncio
import contextlib
import threading
from pathlib import Path

import dagster as dg
import yaml

from eval_pipeline.cli.dev import check_ports
from eval_pipeline.definitions import build_definitions, defs, require_passed, when_passed
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model import InputError
from eval_pipeline.store import Store
from eval_pipeline_tests.support.programs import find_free_port

SMOKE = SuiteSpec("smoke", (), platform="shop")
QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def write_project(*entries, path="eval-pipeline.yaml"):
    Path(path).write_text(yaml.safe_dump({"suites": list(entries)}))


def launch_suite(instance, spec=SMOKE, definitions=None, **options):
    job = (definitions or defs()).resolve_job_def(spec.job_name)
    return job.execute_in_process(QUIET_RUN_CONFIG, instance, raise_on_error=False, **options)


def materialize_assets(instance, *stages, span=None, tags=None, spec=SMOKE):
    """Materialize `stages` without the job's tags. `span` is the first and last partition key."""
    range_tags = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
    job = defs().resolve_implicit_global_asset_job_def()
    return job.execute_in_process(
        QUIET_RUN_CONFIG,
        instance,
        raise_on_error=False,
        asset_selection=[spec.get_asset_key(stage) for stage in stages],
        tags={**(dict(zip(range_tags, span, strict=True)) if span else {}), **(tags or {})},
    )


def get_metadata(result, stage, partition=None, spec=SMOKE):
    """Return the metadata of the run's only materialization of `stage` and `partition`."""
    events = (event.materialization for event in result.get_asset_materialization_events())
    [materialization] = [
        m for m in events if (m.asset_key, m.partition) == (spec.get_asset_key(stage), partition)
    ]
    return {name: value.value for name, value in materialization.metadata.items()}


def get_failure_message(result):
    [event] = result.get_step_failure_events()
    return event.step_failure_data.error.message


def list_records():
    store = Store()
    return list(store.iter_records(store.list_ids()))


def add_run(instance, status=dg.DagsterRunStatus.STARTED, job_name=SMOKE.job_name, **fields):
    return instance.add_run(dg.DagsterRun(job_name, status=status, **fields))


def build_release_definitions():
    @dg.asset(deps=[SMOKE.get_asset_key("score")], automation_condition=when_passed())
    def release(context: dg.AssetExecutionContext) -> None:
        context.add_output_metadata(
            {"evaluation": require_passed(context, SMOKE.get_asset_key("score"))}
        )

    return dg.Definitions.merge(build_definitions("suite.yaml"), dg.Definitions(assets=[release]))


def materialize_release(instance, definitions):
    return definitions.resolve_implicit_global_asset_job_def().execute_in_process(
        QUIET_RUN_CONFIG, instance, raise_on_error=False, asset_selection=[dg.AssetKey("release")]
    )


def make_request_counter(instance):
    """Return a function that evaluates the automation conditions and counts the requests."""
    cursor = None

    def count_requests(definitions):
        nonlocal cursor
        result = dg.evaluate_automation_conditions(definitions, instance, cursor=cursor)
        cursor = result.cursor
        return result.total_requested

    return count_requests


def block_first_query(server, query):
    """Echo all queries, but block the first `query`. Return an event that its arrival sets."""
    received = threading.Event()

    async def handle_request(seen):
        if seen.query == query and not received.is_set():
            received.set()
            await asyncio.sleep(900)
        return seen.query

    server.handler = handle_request
    return received


def find_free_port_pair():
    """Return the first of two consecutive free ports, which `dev` needs."""
    for port in iter(find_free_port, None):
        with contextlib.suppress(InputError):
            check_ports(port)
            return port


def get_smoke_job():
    """A module-level factory for `dg.reconstructable`, which re-execution needs."""
    return defs().resolve_job_def(SMOKE.job_name)
