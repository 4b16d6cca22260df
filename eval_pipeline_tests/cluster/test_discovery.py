"""Discovery adds and removes suites' definitions, and reports why a suite cannot run."""

import os
from datetime import UTC, datetime
from pathlib import Path

import dagster as dg
import pytest
import yaml

# Private: this is the run queue's logic, which has no public entry point without a daemon.
from dagster._utils.tags import TagConcurrencyLimitsCounter

from eval_pipeline.cli import dev
from eval_pipeline.cluster.api import PLATFORMS, SUITES, ClusterError
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.status import RUNNABLE_CONDITION
from eval_pipeline.defs.cluster import runs
from eval_pipeline.defs.cluster.catalog import read_catalog
from eval_pipeline_tests.cluster.chart import render_chart
from eval_pipeline_tests.defs.launching import find_free_port_pair
from eval_pipeline_tests.support.cli import cli


def get_crons(location):
    return {s.job_name: s.cron_schedule for s in location.defs.schedules}


def evaluate_schedule(location):
    [schedule] = location.defs.schedules
    now = datetime.now(UTC).replace(second=0, microsecond=0)
    return schedule.evaluate_tick(
        dg.build_schedule_context(location.instance, scheduled_execution_time=now)
    )


def test_definitions_follow_suite_creation_update_and_deletion(location, tenant):
    job = location.get_spec().job_name
    tenant.add_suite(schedule="@daily")
    location.discover_suites()
    assert get_crons(location) == {job: "0 0 * * *"}
    assert tenant.get_status()["phase"] == "Provisioning"
    location.discover_suites()
    assert location.reload_count == 1  # the sensor's status write causes no reload

    tenant.patch(SUITES, "smoke", spec={"schedule": ""})
    location.discover_suites()
    assert get_crons(location) == {} and [j.name for j in location.defs.jobs] == [job]
    tenant.delete(SUITES, "smoke")
    location.discover_suites()
    assert not location.defs.jobs


def test_invalid_suite_reports_its_error_and_affects_no_other_suite(location, tenant):
    suite = tenant.add_suite(schedule="@hourly")
    tenant.add_suite(name="bad-cron", schedule="0 0 * * 7")
    tenant.add_suite(name="bad.case", cases=[{"name": "a", "input": "b", "maxCostUsd": "abc"}])
    tenant.add_suite(name="endless", schedule=f"@every {'9' * 400}h")
    tenant.add_suite(name="greedy", annotations={"eval-pipeline/repeat": "999"})
    tenant.add_suite(name="digits", schedule=f"@every {'9' * 500_000}")
    tenant.add_suite(name="long-reference", platformRef={"name": "p" * 500_000})
    tenant.create(SUITES, {**suite, "metadata": {"name": "no-spec"}, "spec": None})
    location.discover_suites()
    dg.Definitions.validate_loadable(location.defs)
    assert list(get_crons(location)) == [location.get_spec().job_name]
    assert len(str(read_catalog(location.instance, OperatorConfig.from_environment()))) < 20_000
    expected_errors = {
        "digits": "at most",
        "bad-cron": "weekday",
        "bad.case": "maxCostUsd",
        "endless": "longer than",
        "greedy": "ceiling",
        "no-spec": "spec: is required",
    }
    for name, expected_error in expected_errors.items():
        runnable = tenant.get_condition(RUNNABLE_CONDITION, name)
        assert (runnable["status"], runnable["reason"]) == ("False", "Invalid")
        assert (
            expected_error in runnable["message"] and tenant.get_status(name)["phase"] == "Failed"
        )
    assert tenant.get_condition(RUNNABLE_CONDITION)["status"] == "True"


def test_unreachable_api_server_keeps_the_definitions(location, tenant, unreachable_kubeconfig):
    tenant.add_suite(schedule="* * * * *")
    location.discover_suites()
    os.environ["KUBECONFIG"] = unreachable_kubeconfig
    location.load_definitions()
    with pytest.raises(ClusterError, match="not answering"):
        location.discover_suites()
    location.load_definitions()
    assert len(location.defs.jobs) == 1
    assert "not answering" in evaluate_schedule(location).skip_message


def test_pending_suite_skips_ticks_and_regains_its_phase_when_ready(location, tenant):
    tenant.add_suite(schedule="* * * * *")
    location.evaluate_suite()
    tenant.patch(PLATFORMS, tenant.platform, status={"phase": "Suspended"})
    location.discover_suites()
    assert (tenant.get_status()["phase"], tenant.get_status()["lastScore"]) == ("Pending", "1.0000")
    assert "is Suspended" in evaluate_schedule(location).skip_message
    tenant.patch(PLATFORMS, tenant.platform, status={"phase": "Ready"})
    location.discover_suites()
    assert tenant.get_status()["phase"] == "Passed" and evaluate_schedule(location).run_requests


def test_phase_written_by_another_controller_is_not_overwritten(location, tenant):
    tenant.add_suite()
    location.evaluate_suite()
    forced = tenant.patch(SUITES, "smoke/status", status={"phase": "Pending"})
    location.discover_suites()
    location.publish_results()
    assert tenant.get(SUITES, "smoke") == forced


def test_ticks_respect_min_interval_minutes(location, tenant):
    Path("system.yaml").write_text("eval_pipeline: {min_interval_minutes: 60}")
    os.environ["EVAL_PIPELINE_SYSTEM_CONFIG"] = "system.yaml"
    location.load_definitions()
    tenant.add_suite(schedule="* * * * *")
    location.discover_suites()
    [run_request] = evaluate_schedule(location).run_requests
    location.run_job(**run_request.tags)
    assert "one run in 60 min" in evaluate_schedule(location).skip_message
    assert "within 60 minutes" in tenant.get_condition(RUNNABLE_CONDITION)["message"]


def test_concurrent_runs_are_limited_per_platform(location, kube, tenant):
    tenant.add_suite()
    location.discover_suites()
    instance = yaml.safe_load(render_chart(kube)["ConfigMap", "ep-config"]["data"]["dagster.yaml"])
    limits = instance["concurrency"]["runs"]["tag_concurrency_limits"]

    def make_run(route, **tags):
        return dg.DagsterRun(
            "any", tags={**location.get_job().run_tags, runs.ROUTE_TAG: route, **tags}
        )

    running = TagConcurrencyLimitsCounter(limits, [make_run(route) for route in "abc"])
    assert running.is_blocked(make_run("d"))
    assert not running.is_blocked(make_run("d", **{runs.PLATFORM_TAG: "other"}))


def test_shard_serves_only_suites_matching_its_selector(location, tenant):
    os.environ["EVAL_PIPELINE_SELECTOR"] = "size=large"
    location.load_definitions()
    for name in "smoke", "other":
        tenant.add_suite(name=name)
    tenant.patch(SUITES, "smoke", metadata={"labels": {"size": "large"}})
    location.discover_suites()
    assert [job.name for job in location.defs.jobs] == [location.get_spec().job_name]
    assert tenant.get_status("other") == {}


def test_dev_cluster_requires_a_reachable_api_server(
    code_server_environment, unreachable_kubeconfig, monkeypatch
):
    environment = {}
    monkeypatch.setattr(dev, "serve_ui", lambda *arguments: environment.update(arguments[-1]) or 0)
    assert cli("dev", "--cluster", "--port", find_free_port_pair()).code == 0
    assert environment["EVAL_PIPELINE_CLUSTER"] == "1"
    os.environ["KUBECONFIG"] = unreachable_kubeconfig
    assert "not answering" in cli("dev", "--cluster", "--port", find_free_port_pair()).err
