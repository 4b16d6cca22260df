"""A sharded suite on the chart's processes, with a Kubernetes Job for each step."""

import asyncio

import pytest

from eval_pipeline.cluster.status import PASSED_CONDITION
from eval_pipeline.defs.shard_graph import MAX_SHARD_ATTEMPTS
from eval_pipeline.store import Store
from eval_pipeline_tests.cluster.test_deployed import deployed, list_suite_runs, poll_until
from eval_pipeline_tests.support.cli import start_cli
from eval_pipeline_tests.support.suites import make_echo_cases

__all__ = ["deployed"]
pytestmark = [pytest.mark.step_pods, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(900)]


def get_pod_templates(deployed):
    """Map each Job's name to its pod template."""
    jobs = deployed.kube.request("GET", f"/apis/batch/v1/namespaces/{deployed.name}/jobs")["items"]
    return {job["metadata"]["name"]: job["spec"]["template"] for job in jobs}


def count_transcripts():
    records = Store().iter_records(Store().list_ids())
    return sum(c.work_log.count_transcripts() for r in records for c in r.iter_chunks())


def start_sharded_run(deployed, tenant):
    """Add a suite of eight cases in two shards, and return the process of its gate."""
    tenant.add_suite(make_echo_cases(8), annotations={"eval-pipeline/shards": "2"})
    poll_until(lambda: deployed.list_loaded_jobs(), "the suite to appear")
    deployed.daemon.stop()  # it would take up to a minute to notice the job
    deployed.daemon.start()
    return start_cli("gate", tenant.title, "--fresh")


def kill_second_shard(deployed):
    for name, template in get_pod_templates(deployed).items():
        is_shard = "2_of_2" in template["metadata"]["labels"].get("dagster/op", "")
        if is_shard and name in deployed.pods and deployed.pods[name].poll() is None:
            deployed.kill_job(name)


def test_killed_shard_pod_is_retried_alone_without_job_permissions(deployed, tenant, server):
    async def block_first_attempt(request):
        if request.query == "say 7" and server.queries.count("say 7") == 1:
            await asyncio.sleep(1000)
        return request.query

    server.handler = block_first_attempt
    gate = start_sharded_run(deployed, tenant)
    poll_until(lambda: len(server.requests) == 8 and count_transcripts() == 7, "seven replies")
    kill_second_shard(deployed)

    assert gate.wait(300) == 0, gate.communicate()
    assert tenant.get_status()["phase"] == "Passed" and server.queries[8:] == ["say 7"]
    assert len(list_suite_runs(deployed, tenant.title)) == 1
    templates = get_pod_templates(deployed)
    accounts = [templates[name]["spec"]["serviceAccountName"] for name in sorted(templates)]
    # The run's Job, then manifest, plan, two shards, one retry, merge, judge_aggregate and score.
    assert accounts == [f"{deployed.name}-dagster", *[f"{deployed.name}-run"] * 8]
    labels = (template["metadata"]["labels"] for template in templates.values())
    assert {each["app.kubernetes.io/component"] for each in labels} == {"run"}  # for PostgreSQL


def test_shard_that_never_finishes_makes_the_status_inconclusive(deployed, tenant, server):
    async def block_last_case(request):
        if request.query == "say 7":
            await asyncio.sleep(1000)
        return request.query

    server.handler = block_last_case
    gate = start_sharded_run(deployed, tenant)
    for attempt_count in range(1, MAX_SHARD_ATTEMPTS + 1):
        poll_until(
            lambda n=attempt_count: server.queries.count("say 7") == n and count_transcripts() == 7,
            f"attempt {attempt_count} of the second shard",
        )
        kill_second_shard(deployed)

    assert gate.wait(400) != 0, gate.communicate()
    # The seven cases that passed would meet the threshold of 0.85.
    condition = tenant.get_condition(PASSED_CONDITION)
    assert (condition["status"], condition["reason"]) == ("False", "Inconclusive")
    assert "1 of 2 shards did not finish" in condition["message"]
    assert tenant.get_status()["phase"] == "Failed"
    assert len(list_suite_runs(deployed, tenant.title)) == 1
    assert len(server.requests) == 7 + MAX_SHARD_ATTEMPTS
