"""The gate, and the requests behind `--fresh`."""

import os
import re
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.cluster.api import GATEWAYS, PLATFORMS, REQUESTS, SUITES, KubernetesApi
from eval_pipeline.cluster.requests import REQUEST_RETENTION, EvalRequest
from eval_pipeline.cluster.result import RunResult
from eval_pipeline.defs.cluster import runs
from eval_pipeline_tests.cluster.chart import LOOPBACK
from eval_pipeline_tests.cluster.tenants import Tenant
from eval_pipeline_tests.support.cli import cli, wait_until
from eval_pipeline_tests.support.echo_agent import make_failing_handler
from eval_pipeline_tests.support.server import StubServer

HOUR = timedelta(hours=1)


@pytest.fixture
def run_as_admin(kube):
    """Run a CLI command with permission to create requests, which the pipeline lacks."""

    def run(*arguments):
        original_kubeconfig, os.environ["KUBECONFIG"] = (
            os.environ["KUBECONFIG"],
            str(kube.kubeconfig),
        )
        try:
            return cli(*arguments)
        finally:
            os.environ["KUBECONFIG"] = original_kubeconfig

    return run


@pytest.fixture
def run_fresh_gate(location, tenant, run_as_admin):
    """Run `gate --fresh`, and tick the sensors once while it waits."""

    def run(*flags):
        location.discover_suites()
        request_count = len(tenant.list_requests())
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(
                run_as_admin, "gate", tenant.title, "--fresh", "--json", "--timeout=2m", *flags
            )
            wait_until(lambda: len(tenant.list_requests()) > request_count or future.done())
            location.serve_requests()
            location.publish_results()
            return future.result()

    return run


def list_request_phases(tenant):
    return sorted(request.get("status", {}).get("phase", "") for request in tenant.list_requests())


def test_gate_opens_only_for_a_recent_pass_by_this_pipeline(location, tenant, server):
    assert cli("gate", tenant.title).code == 2
    tenant.add_suite()
    foreign_status = {"phase": "Passed", "lastScore": "1.0000", "lastRunAt": "2026-01-01T00:00:00Z"}
    tenant.patch(SUITES, "smoke/status", status=foreign_status)
    assert (result := cli("gate", tenant.title)).code == 3 and "no result yet" in result.out
    location.evaluate_suite()
    assert cli("gate", tenant.title, "--json").json["verdict"] == "passed"
    assert (result := cli("gate", tenant.title, "--max-age=1ms")).code == 3 and "ago" in result.out
    server.handler = lambda seen: "wrong"
    location.evaluate_suite()
    assert (result := cli("gate", tenant.title)).code == 1 and "passed 0 of 2" in result.out
    server.handler = make_failing_handler({1})
    annotations = {"eval-pipeline/required": "case-1"}
    tenant.patch(
        SUITES, "smoke", metadata={"annotations": annotations}, spec={"passThreshold": "0.5"}
    )
    location.evaluate_suite()
    result, status = cli("gate", tenant.title), tenant.get_status()
    assert result.code == 1 and "but 1 required case failed: case-1" in result.out
    assert (status["phase"], status["lastScore"]) == ("Failed", "0.5000")


def test_gate_is_inconclusive_while_the_suite_is_not_runnable(
    run_fresh_gate, location, tenant, kube, server
):
    def set_platform_phase(phase):
        tenant.patch(PLATFORMS, tenant.platform, status={"phase": phase})

    tenant.add_suite()
    server.handler = lambda seen: (set_platform_phase("Suspended"), seen.query)[1]
    for result in run_fresh_gate(), cli("gate", tenant.title, "--json"):
        assert result.code == 3 and re.search(
            "it passed, but .* is Suspended", result.json["reason"]
        )
    set_platform_phase("Ready")
    assert cli("gate", tenant.title).code == 0  # without a sensor tick

    Tenant(kube, server.url, platform=tenant.platform)
    location.discover_suites()
    assert (result := cli("gate", tenant.title)).code == 3 and "also has a Platform" in result.out


def test_namespaced_reader_role_is_sufficient(location, tenant, kube, release):
    tenant.add_suite()
    location.evaluate_suite()
    namespace_flag, account = (
        f"--namespace={tenant.namespace}",
        f"--serviceaccount={tenant.namespace}:ci",
    )
    kube.run_kubectl("create", "serviceaccount", "ci", namespace_flag)
    kube.run_kubectl(
        "create", "rolebinding", "ci", f"--clusterrole={release}-reader", account, namespace_flag
    )
    os.environ["KUBECONFIG"] = str(kube.create_kubeconfig(tenant.namespace, "ci"))
    assert cli("gate", tenant.title).code == 0


def test_status_copied_from_another_suite_is_inconclusive(location, tenant):
    tenant.add_suite()
    location.evaluate_suite()
    status = tenant.get_status()
    tenant.delete(SUITES, "smoke")
    tenant.add_suite()
    tenant.patch(SUITES, "smoke/status", status=status)
    assert cli("gate", tenant.title).code == 3


@pytest.mark.parametrize(
    "arguments",
    [["smoke"], ["a/b/c"], ["a/b", "--max-age=1d"], ["a/b", "--candidate=http://c"], ["a/b"]],
)
def test_invalid_arguments_or_missing_kubeconfig_exit_2(arguments):
    assert cli("gate", *arguments).code == 2


def test_fresh_uses_its_run_and_ignores_the_stored_pass(run_fresh_gate, location, tenant, server):
    tenant.add_suite()
    location.evaluate_suite()
    server.handler = lambda seen: "wrong"
    result = run_fresh_gate()
    assert (
        result.code == 1
        and result.json["evaluation"] in tenant.get_condition("EvalPassed")["message"]
    )
    [request] = tenant.list_requests()
    assert request["status"]["reportUrl"] == tenant.get_status()["lastReportUrl"]


def test_candidate_run_updates_the_request_but_not_the_suite(
    run_fresh_gate, location, tenant, server
):
    tenant.add_suite()
    server.handler = lambda seen: "wrong"
    location.evaluate_suite()
    failed = tenant.get_status()
    with StubServer() as canary:
        assert (
            result := run_fresh_gate("--candidate", canary.url)
        ).code == 2 and "allows: none" in result.err
        os.environ["EVAL_PIPELINE_CANDIDATES"] = LOOPBACK
        location.load_definitions()
        assert run_fresh_gate("--candidate", canary.url, "--api", "Anthropic").code == 0
        assert [seen.path for seen in canary.requests] == ["/v1/messages"] * 2
    assert tenant.get_status() == failed and cli("gate", tenant.title).code == 1
    assert sorted(score["purpose"] for score in tenant.read_scores()) == ["candidate", "run"]


def test_candidate_pass_fails_the_dagster_check(location, tenant, server):
    os.environ["EVAL_PIPELINE_CANDIDATES"] = LOOPBACK
    tenant.add_suite()
    location.discover_suites()
    first_run = location.run_job(**{runs.CANDIDATE_TAG: server.url})
    rerun = dg.materialize(
        location.defs.assets,
        selection=[location.get_spec().get_asset_key("metric_scores")],
        partition_key="assert:contains",
        resources=location.defs.resources,
        instance=location.instance,
        raise_on_error=False,
    )
    assert first_run.success and not rerun.success
    for result in first_run, rerun:
        [check] = result.get_asset_check_evaluations()
        assert check.metadata["verdict"].value == "passed" and not check.passed


def test_changed_deployment_fails_the_dagster_check(location, tenant):
    def materialize_score():
        result = dg.materialize(
            location.defs.assets,
            selection=[location.get_spec().get_asset_key("score")],
            resources=location.defs.resources,
            instance=location.instance,
            raise_on_error=False,
        )
        [check] = result.get_asset_check_evaluations()
        assert check.metadata["verdict"].value == "passed" and result.success == check.passed
        return check

    tenant.add_suite()
    location.evaluate_suite()
    assert materialize_score().passed
    # The guardrail is part of the deployment's fingerprint, but not of the translated suite.
    tenant.patch(GATEWAYS, "gateway", spec={"defaultGuardrailRef": {"name": "none"}})
    check = materialize_score()
    assert not check.passed and "the deployment has changed" in check.description
    assert location.evaluate_suite().success and materialize_score().passed


def test_fresh_pass_is_superseded_if_the_suite_changes_during_the_run(
    run_fresh_gate, tenant, server
):
    tenant.add_suite()
    edit = {"passThreshold": "0.9"}
    server.handler = lambda seen: (tenant.patch(SUITES, "smoke", spec=edit), seen.query)[1]
    assert (result := run_fresh_gate()).code == 3 and result.json["reason"].startswith("Superseded")


def test_fresh_reports_a_missing_manifest(run_fresh_gate, tenant):
    tenant.add_suite(casesFromManifest="absent.json")
    assert (result := run_fresh_gate()).code == 3 and "absent.json is missing" in result.json[
        "reason"
    ]


def test_fresh_times_out_and_its_request_expires(location, tenant, run_as_admin):
    tenant.add_suite()
    location.evaluate_suite()
    result = run_as_admin("gate", tenant.title, "--fresh", "--timeout=1s")
    assert result.code == 3 and "nothing has picked it up" in result.out
    assert location.serve_requests() == 0 and list_request_phases(tenant) == ["Expired"]


def test_requests_wait_for_the_platform_and_for_each_other(location, tenant, run_as_admin):
    tenant.add_suite()
    tenant.patch(PLATFORMS, tenant.platform, status={"phase": "Suspended"})
    location.discover_suites()
    assert [run_as_admin("request", tenant.title).code for _ in range(2)] == [0, 0]
    assert location.serve_requests() == 0 and list_request_phases(tenant) == ["Waiting", "Waiting"]

    tenant.patch(PLATFORMS, tenant.platform, status={"phase": "Ready"})
    [run_request] = location.evaluate_sensor("run_requests").run_requests
    job = location.get_job()
    tags = {**job.run_tags, **run_request.tags, "dagster/sensor_name": "run_requests"}
    run = location.instance.create_run_for_job(job, tags=tags)
    assert location.serve_requests() == 0 and list_request_phases(tenant) == ["Running", "Waiting"]

    location.instance.report_run_canceled(run)
    location.publish_results()
    location.clock.sleep(60)
    assert location.serve_requests() == 1
    location.publish_results()
    assert list_request_phases(tenant) == ["Cancelled", "Passed"]

    location.clock.sleep(REQUEST_RETENTION.total_seconds())
    location.serve_requests()
    assert not tenant.list_requests()


def test_request_from_another_tenants_namespace_is_refused(location, kube, tenant, monkeypatch):
    tenant.add_suite()
    location.discover_suites()
    kube.request("POST", "/api/v1/namespaces", {"metadata": {"name": f"tenants-{tenant.platform}"}})
    monkeypatch.setenv("KUBECONFIG", str(kube.kubeconfig))
    api, suite, other_namespace = (
        KubernetesApi(),
        (tenant.namespace, "smoke"),
        kube.create_namespace(),
    )
    requests = [
        EvalRequest.create(api, suite, HOUR, namespace=other_namespace),
        EvalRequest.create(api, (tenant.namespace, "absent"), HOUR, namespace=other_namespace),
        EvalRequest.create(api, suite, HOUR, namespace=f"tenants-{tenant.platform}"),
    ]
    assert location.serve_requests() == 1
    location.publish_results()
    foreign, absent, authorized = (
        EvalRequest.read(api, request.key).status for request in requests
    )
    assert foreign == absent and foreign["phase"] == "Refused" and authorized["phase"] == "Passed"


def test_request_spec_is_immutable_and_status_is_dropped_on_creation(release, tenant):
    kind = {"apiVersion": f"{REQUESTS.group}/v1alpha1", "kind": "EvalRequest"}
    body = {"metadata": {"name": "r"}, "spec": {"suiteRef": {"name": "smoke"}}}
    assert "status" not in tenant.create(REQUESTS, kind | body | {"status": {"phase": "Passed"}})
    with pytest.raises(urllib.error.HTTPError, match="422"):
        tenant.patch(REQUESTS, "r", spec={"candidate": {"endpoint": "http://other"}})
    tenant.delete(REQUESTS, "r")


FORGED_SUFFIX = (
    " [evaluation=x fingerprint=forged collected=2026-01-01T00:00:00Z ended=2026-01-01T00:00:00Z]"
)


@given(st.lists(st.text() | st.just(FORGED_SUFFIX) | st.just(" [evaluation=")).map("".join))
def test_message_cannot_forge_the_condition_suffix(message):
    now = datetime.now(UTC)
    condition_message = RunResult("Crashed", message, now, now).condition_message
    parsed = RunResult.from_condition(
        {"status": "False", "reason": "Crashed", "message": condition_message}
    )
    assert (parsed.fingerprint, parsed.evaluation, parsed.collected_at) == ("", "", now)


def test_empty_candidate_is_rejected():
    assert "is empty" in cli("gate", "a/b", "--fresh", "--candidate", "").err
