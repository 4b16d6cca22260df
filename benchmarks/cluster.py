"""One shard with many live suites: reloading, sensor ticks, and the latency of a status update.

    python benchmarks/cluster.py [SUITES]

It runs the Helm chart's processes on the real servers that the tests use.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import dagster as dg
from dagster._grpc.client import DagsterGrpcClient

import eval_pipeline_tests.conftest  # noqa: F401  (dummy keys, and no real cluster)
from eval_pipeline.defs.runs import SUITE_TAG
from eval_pipeline_tests.cluster.chart import LocalDeployment
from eval_pipeline_tests.cluster.tenants import Tenant
from eval_pipeline_tests.support.cli import cli, wait_until
from eval_pipeline_tests.support.kubernetes import Kubernetes
from eval_pipeline_tests.support.postgres import Postgres
from eval_pipeline_tests.support.programs import find_free_port
from eval_pipeline_tests.support.s3 import Minio
from eval_pipeline_tests.support.server import StubServer
from eval_pipeline_tests.support.suites import make_echo_cases

SUITES_PER_TENANT = 10
RUN_COUNT = 3


def measure_wait(condition):
    started = time.monotonic()
    wait_until(lambda: condition() or time.sleep(0.2), timeout_seconds=600)
    return time.monotonic() - started


def measure_deployment(deployed, tenants, port):
    instance, count = deployed.instance, len(tenants) * SUITES_PER_TENANT

    measure_wait(lambda: len(deployed.list_loaded_jobs()) == count or time.sleep(5))
    loaded_at = time.time()
    started = time.monotonic()
    DagsterGrpcClient(port=port).reload_code(timeout=300)
    print(f"reload of {count} suites: {time.monotonic() - started:.1f} s")

    assert len(deployed.list_loaded_jobs()) == count
    client, server_id = DagsterGrpcClient(port=port), DagsterGrpcClient(port=port).get_server_id()
    tenants[0].add_suite(name="late", schedule="@yearly")
    wait_seconds = measure_wait(lambda: client.get_server_id() != server_id)
    print(f"new suite to its definitions: {wait_seconds:.1f} s")
    assert len(deployed.list_loaded_jobs()) == count + 1

    for tenant in tenants[:RUN_COUNT]:
        assert cli("request", f"{tenant.namespace}/suite-0").code == 0
        measure_wait(lambda tenant=tenant: tenant.get_status("suite-0").get("phase") == "Passed")
        status_at = datetime.now(UTC).timestamp()
        runs_filter = dg.RunsFilter(tags={SUITE_TAG: f"{tenant.namespace}/suite-0"})
        ended_at = instance.get_run_records(runs_filter)[0].end_time
        print(f"run's end to status: {status_at - ended_at:.1f} s")

    for state in instance.all_instigator_state():
        if not state.instigator_name.endswith("_schedule"):
            ticks = instance.get_ticks(
                state.instigator_origin_id, state.selector_id, after=loaded_at
            )
            durations = [
                tick.end_timestamp - tick.timestamp for tick in ticks if tick.end_timestamp
            ]
            print(
                f"{state.instigator_name}: median {statistics.median(durations):.2f} s, "
                f"longest {max(durations):.2f} s, {len(durations)} ticks, "
                f"{sum(bool(tick.error) for tick in ticks)} failed"
            )


def main(count, directory):
    with (
        Kubernetes(directory) as kube,
        Minio(directory) as s3,
        Postgres() as db,
        StubServer() as agent,
    ):
        kube.install_crds()
        os.environ["KUBECONFIG"] = str(kube.kubeconfig)
        for name in "reports", "store":
            s3.create_client().create_bucket(Bucket=name)
        tenants = [Tenant(kube, agent.url) for _ in range(count // SUITES_PER_TENANT)]
        for tenant in tenants:
            for number in range(SUITES_PER_TENANT):
                tenant.add_suite(make_echo_cases(20), name=f"suite-{number}", schedule="@yearly")
        port, buckets = find_free_port(), {"reportsBucket": "reports", "storeBucket": "store"}
        with LocalDeployment(kube, s3, db, directory, port, **buckets) as deployed:
            measure_deployment(deployed, tenants, port)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]) if sys.argv[1:] else 200, Path(temporary_directory))
