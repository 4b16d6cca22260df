"""Terminating and re-executing a two-metric suite through the real daemon and the UI's API."""

import sys
from pathlib import Path

import dagster as dg
import httpx
import pytest

from eval_pipeline.defs.spec import STAGE_ORDER
from eval_pipeline_tests.defs.launching import (
    SMOKE,
    block_first_query,
    find_free_port_pair,
    list_records,
)
from eval_pipeline_tests.support.cli import wait_until
from eval_pipeline_tests.support.programs import ServerProcess, is_listening
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

TIMEOUT_SECONDS = 300
MUTATION_ARGUMENTS = {
    "launchRun": ("executionParams", "ExecutionParams"),
    "terminateRun": ("runId", "String"),
    "launchRunReexecution": ("reexecutionParams", "ReexecutionParams"),
    "launchPartitionBackfill": ("backfillParams", "LaunchBackfillParams"),
    "cancelPartitionBackfill": ("backfillId", "String"),
    "reexecutePartitionBackfill": ("reexecutionParams", "ReexecutionParams"),
}


@pytest.fixture(autouse=True)
def short_daemon_interval(monkeypatch):
    """The backfill daemon polls every 30 s, and Dagster has no setting for that interval."""
    Path("sitecustomize.py").write_text(
        "import sys\n"
        "if 'dagster._daemon' in sys.orig_argv:\n"
        "    from dagster._daemon import controller\n"
        "    controller.DEFAULT_DAEMON_INTERVAL_SECONDS = 1\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))


def send_mutation(port, name, value):
    argument, type_name = MUTATION_ARGUMENTS[name]
    query = f"mutation($value: {type_name}!) {{ {name}({argument}: $value) {{ __typename }} }}"
    response = httpx.post(
        f"http://127.0.0.1:{port}/graphql",
        json={"query": query, "variables": {"value": value}},
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    )
    assert response.json()["data"][name]["__typename"].endswith("Success"), response.text


def launch_job(port):
    selector = {
        "repositoryLocationName": "eval-pipeline",
        "repositoryName": "__repository__",
        "jobName": SMOKE.job_name,
    }
    send_mutation(port, "launchRun", {"selector": selector})


def launch_backfill(port):
    keys = [{"path": SMOKE.get_asset_key(stage).path} for stage in STAGE_ORDER]
    send_mutation(port, "launchPartitionBackfill", {"assetSelection": keys, "allPartitions": True})


def reexecute_run(port, instance, strategy):
    run_id = instance.get_runs(limit=1)[0].run_id
    send_mutation(port, "terminateRun", run_id)
    wait_until(lambda: instance.get_run_by_id(run_id).is_finished, timeout_seconds=TIMEOUT_SECONDS)
    send_mutation(port, "launchRunReexecution", {"parentRunId": run_id, "strategy": strategy})


def reexecute_backfill(port, instance, strategy):
    id = instance.get_backfills(limit=1)[0].backfill_id

    def request_cancellation():
        """A daemon iteration in progress can overwrite the status, so the request is repeated."""
        status = instance.get_backfill(id).status.value
        if status == "REQUESTED":
            send_mutation(port, "cancelPartitionBackfill", id)
        return status == "CANCELED"

    wait_until(request_cancellation, timeout_seconds=TIMEOUT_SECONDS)
    send_mutation(port, "reexecutePartitionBackfill", {"parentRunId": id, "strategy": strategy})


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("launch", "reexecute"),
    [(launch_job, reexecute_run), (launch_backfill, reexecute_backfill)],
    ids=["job", "backfill"],
)
def test_both_reexecution_strategies_resume(server, launch, reexecute):
    write_evalsuite(server.url, make_echo_cases(4, expectNotContains=["sk-live"]))
    port = find_free_port_pair()
    command = [sys.executable, "-m", "eval_pipeline", "dev", "suite.yaml", "--port", port]
    command += ["--timeout", TIMEOUT_SECONDS]
    home = str(Path(".eval-pipeline/.dagster").absolute())
    with (
        ServerProcess(
            [*command, "--concurrency", 1], "dev.log", lambda: is_listening(port)
        ) as program,
        dg.DagsterInstance.from_config(home) as instance,
    ):
        request_received = block_first_query(server, "say 1")
        launch(port)
        assert request_received.wait(TIMEOUT_SECONDS)
        request_received = block_first_query(server, "say 2")
        reexecute(port, instance, "ALL_STEPS")
        assert request_received.wait(TIMEOUT_SECONDS)
        reexecute(port, instance, "FROM_FAILURE")
        score_key = SMOKE.get_asset_key("score")
        wait_until(
            lambda: instance.get_latest_materialization_event(score_key),
            timeout_seconds=TIMEOUT_SECONDS,
        )
        assert [record.verdict.outcome for record in list_records()] == ["passed"]
        assert server.queries == ["say 0", "say 1", "say 1", "say 2", "say 2", "say 3"]
        program.process.terminate()
        assert program.process.wait(TIMEOUT_SECONDS) == 0
