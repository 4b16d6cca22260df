"""The chart's processes against PostgreSQL, MinIO and the API server, with their permissions."""

import asyncio
import io
import os
import threading
import uuid

import dagster as dg
import pandas as pd
import pytest

from eval_pipeline.cluster.api import SUITES
from eval_pipeline.cluster.status import PASSED_CONDITION
from eval_pipeline.defs.cluster import runs
from eval_pipeline.defs.runs import SUITE_TAG
from eval_pipeline.store import Store
from eval_pipeline_tests.cluster.chart import SHARD, LocalDeployment
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.postgres import Postgres
from eval_pipeline_tests.support.programs import find_free_port
from eval_pipeline_tests.support.suites import make_echo_cases

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1200)]


def poll_until(condition, description):
    # limits the polling rate, because the servers share this machine's CPUs
    pause = threading.Event()
    return wait_until(lambda: condition() or pause.wait(0.4), description, timeout_seconds=300)


@pytest.fixture
def deployed(kube, minio, s3, tenant, tmp_path):
    store = f"store-{uuid.uuid4()}"
    s3.create_bucket(Bucket=store)
    os.environ.update(
        KUBECONFIG=str(kube.kubeconfig),
        AWS_ENDPOINT_URL=minio.url,
        EVAL_PIPELINE_STORE=f"s3://{store}/store",
    )
    values = {
        "reportsBucket": tenant.reports,
        "storeBucket": store,
        "systemConfig": {"eval_pipeline": {"timeout": 1000}},
        "namespaces": [tenant.namespace],
    }
    with (
        Postgres() as postgres,
        LocalDeployment(kube, minio, postgres, tmp_path, find_free_port(), **values) as deployment,
    ):
        yield deployment


def list_suite_runs(deployed, title):
    return deployed.instance.get_run_records(dg.RunsFilter(tags={SUITE_TAG: title}), ascending=True)


def get_publishing_error(deployed):
    instance = deployed.instance
    [state] = [s for s in instance.all_instigator_state() if s.instigator_name == "publish_results"]
    ticks = instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=2)
    return "".join(tick.error.to_string() for tick in ticks if tick.error)


def test_deployment_recovers_from_kills_outages_and_suite_edits(
    deployed, kube, minio, s3, tenant, server
):
    """One scenario, because a new deployment takes about 15 s to reach each stage."""
    unblock_event = threading.Event()

    async def block_last_case(seen):
        while seen.query == "say 3" and not unblock_event.is_set():
            await asyncio.sleep(0.05)
        return seen.query

    # A suite is applied, and its cron fires.
    server.handler = block_last_case
    tenant.put_manifest(make_echo_cases(4, failing=1))
    tenant.add_suite(casesFromManifest="cases.json", schedule="@every 1m", passThreshold="0.75")
    poll_until(lambda: deployed.list_loaded_jobs(), "the suite to appear")
    deployed.daemon.stop()  # it would take up to a minute to notice the schedule
    deployed.daemon.start()
    tenant.add_suite([{"name": "only", "input": "asked for"}], name="manual")
    poll_until(lambda: len(server.requests) == 4, "the scheduled run")

    # The run's process is killed. The retry sends only the cases that the S3 store lacks.
    [id] = Store().list_ids()
    poll_until(
        lambda: Store().get(id).get_chunk(0).work_log.count_transcripts() == 3,
        "three stored replies",
    )
    [job] = deployed.pods
    created = kube.request("GET", f"/apis/batch/v1/namespaces/{deployed.name}/jobs/{job}")
    expected_labels = {
        "app.kubernetes.io/instance": deployed.name,
        "app.kubernetes.io/component": "run",
    }
    assert expected_labels.items() <= created["spec"]["template"]["metadata"]["labels"].items()
    deployed.kill_job(job)
    poll_until(lambda: len(server.requests) == 5, "the retry")
    assert server.queries[4] == "say 3"

    # A request for another suite on the same route is queued.
    gate = start_cli("gate", f"{tenant.namespace}/manual", "--fresh")
    queued = dg.RunsFilter(statuses=[dg.DagsterRunStatus.QUEUED])
    poll_until(lambda: deployed.instance.get_runs(queued), "the request's run")
    poll_until(
        lambda: tenant.list_requests()[0].get("status", {}).get("phase") == "Running", "a tick"
    )

    # The daemon is down when the run ends, then S3, then the API server.
    deployed.daemon.stop()
    unblock_event.set()
    poll_until(
        lambda: list_suite_runs(deployed, tenant.title)[-1].dagster_run.is_success, "the verdict"
    )
    poll_until(lambda: all(pod.poll() is not None for pod in deployed.pods.values()), "its exit")
    killed, retry = list_suite_runs(deployed, tenant.title)
    assert (
        retry.dagster_run.parent_run_id == killed.dagster_run.run_id and len(server.requests) == 5
    )
    assert not tenant.read_reports() and tenant.get_status()["phase"] == "Provisioning"
    # No further tick may add a result.
    for state in deployed.instance.all_instigator_state():
        if state.instigator_name.endswith("_schedule"):
            deployed.instance.update_instigator_state(state.with_status(type(state.status).STOPPED))
    try:
        minio.stop()
        deployed.daemon.start()
        poll_until(lambda: "StoreError" in get_publishing_error(deployed), "a tick without S3")
        poll_until(lambda: len(deployed.pods) == 3, "the request's Job")
        assert tenant.get_status()["phase"] == "Provisioning"
        kube.api.stop()
        minio.start()
        poll_until(
            lambda: "ClusterError" in get_publishing_error(deployed), "a tick without the API"
        )
        uploaded = tenant.read_reports()
    finally:
        for service in minio, kube.api:
            if service.process.poll() is not None:
                service.start()

    # Every result is published exactly once.
    poll_until(lambda: tenant.get_status()["phase"] == "Passed", "the status")
    assert gate.wait(300) == 0, gate.communicate()
    assert uploaded.items() <= tenant.read_reports().items()
    assert sorted(score["suite"] for score in tenant.read_scores()) == ["manual", "smoke"]
    assert server.queries[5:] == ["asked for"]
    header, _, row = kube.run_kubectl("get", "eval", "-n", tenant.namespace).splitlines()
    assert header.split() == ["NAME", "FLEET", "SCHEDULE", "LASTSCORE", "PHASE"]
    assert row.split() == ["smoke", "fleet", "@every", "1m", "0.7500", "Passed"]
    [parquet] = [c for key, c in uploaded.items() if key.endswith(".parquet")]
    assert list(pd.read_parquet(io.BytesIO(parquet)).status) == ["FAIL", "PASS", "PASS", "PASS"]
    assert cli("gate", tenant.title).code == 0
    unpublished = dg.RunsFilter(tags={runs.UNPUBLISHED_TAG: SHARD})
    poll_until(lambda: not deployed.instance.get_runs(unpublished), "the sensor to finish")

    store = os.environ["EVAL_PIPELINE_STORE"].split("/")[2]
    assert s3.list_objects_v2(Bucket=store, Prefix="logs/")["KeyCount"] > 0
    assert {path.name for path in deployed.home.iterdir()} == {
        "dagster.yaml",
        "workspace.yaml",
        "system.yaml",
    }
    assert deployed.run_liveness_probe() == 0

    # A suite is edited during its run, and another's run passes its deadline.
    async def edit_or_hang(seen):
        if seen.query == "hung":
            await asyncio.sleep(1000)
        tenant.patch(SUITES, "edited", spec={"passThreshold": "0.9"})
        return seen.query

    server.handler = edit_or_hang
    for name in "edited", "hung":
        tenant.add_suite([{"name": "only", "input": name}], name=name)
    gates = [start_cli("gate", f"{tenant.namespace}/{n}", "--fresh") for n in ("edited", "hung")]
    poll_until(lambda: "hung" in server.queries, "the run that hangs")
    [hung] = list_suite_runs(deployed, f"{tenant.namespace}/hung")
    # expires the deadline
    expired_tags = {runs.DEADLINE_TAG: str(hung.start_time), "dagster/max_runtime": "1"}
    deployed.instance.add_run_tags(hung.dagster_run.run_id, expired_tags)
    for gate, reason in zip(gates, ("Superseded", "Overdue"), strict=True):
        assert gate.wait(300) == 3 and reason in str(gate.communicate())
    assert (
        not tenant.get_condition(PASSED_CONDITION, "edited") and server.queries.count("hung") == 1
    )
    assert tenant.get_condition(PASSED_CONDITION, "hung")["reason"] == "Overdue"
