"""What is written to the reports bucket and the suite's status when a run ends."""

import io
import os
import re
import time
from pathlib import Path

import dagster as dg
import pandas as pd
import pytest

# Private: Dagster creates a backfill only through the webserver or the daemon's CLI.
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from eval_pipeline.cluster.api import FLEETS, GATEWAYS, PLATFORMS, SUITES, KubernetesApi
from eval_pipeline.cluster.bucket import ReportsBucket
from eval_pipeline.cluster.status import PASSED_CONDITION, RUNNABLE_CONDITION
from eval_pipeline.defs.cluster import publishing, runs, source
from eval_pipeline.defs.runs import BACKFILL_TAG, RETRY_TIMEOUT_SECONDS
from eval_pipeline.defs.spec import STAGE_ORDER
from eval_pipeline.model import StoreError
from eval_pipeline.store import Store
from eval_pipeline_tests.cluster.tenants import Tenant
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.suites import make_echo_cases

DOCS = Path(__file__).parents[2] / "docs"
FOREIGN_CONDITION = {
    "type": "EvalReconciled",
    "status": "True",
    "reason": "Reconciled",
    "message": "",
    "lastTransitionTime": "2026-01-01T00:00:00Z",
}


@pytest.fixture
def passed_status(location, tenant):
    """The status after a first, passing run."""
    tenant.add_suite()
    location.evaluate_suite()
    assert tenant.get_status()["phase"] == "Passed"
    return tenant.get_status()


def create_finished_run(location, status, **tags):
    """Create a finished run of the suite's job that has no evaluation."""
    job = location.get_job()
    run = location.instance.create_run_for_job(job, tags={**job.run_tags, **tags})
    getattr(location.instance, f"report_run_{status}")(run)
    return run


def test_reports_and_status_are_published_idempotently(location, tenant, s3):
    tenant.put_manifest(make_echo_cases(3, failing=1))
    tenant.add_suite(casesFromManifest="cases.json", passThreshold="0.6667")
    tenant.patch(SUITES, "smoke/status", status={"conditions": [FOREIGN_CONDITION]})
    run_id = location.evaluate_suite().run_id

    status, files = tenant.get_status(), tenant.read_reports()
    assert (status["phase"], status["lastScore"]) == ("Failed", "0.6667")
    assert FOREIGN_CONDITION in status["conditions"]
    assert re.search(
        "passed 2 of 3.*95% interval", tenant.get_condition(PASSED_CONDITION)["message"]
    )
    run_id_pattern = r"\d{8}T\d{6}Z-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    url = rf"s3://{tenant.reports}/({tenant.platform}/runs/smoke/{run_id_pattern})/report.html"
    prefix = re.fullmatch(url, status["lastReportUrl"])[1]
    names = {"report.html", "junit.xml", "results.json", "score.json", "results.parquet"}
    assert {f"{prefix}/{name}" for name in names} <= set(files)
    assert len(pd.read_parquet(io.BytesIO(files[f"{prefix}/results.parquet"]))) == 3
    page = s3.head_object(Bucket=tenant.reports, Key=f"{prefix}/report.html")
    assert page["ContentType"] == "text/html"
    assert tenant.read_scores()[0]["reportUrl"] == status["lastReportUrl"]
    with pytest.raises(StoreError, match="AccessDenied"):
        ReportsBucket.from_name(tenant.reports).read(f"{prefix}/score.json")

    before = tenant.get(SUITES, "smoke")
    location.instance.add_run_tags(run_id, {runs.UNPUBLISHED_TAG: tenant.namespace})
    location.publish_results()
    location.discover_suites()
    assert tenant.get(SUITES, "smoke") == before and tenant.read_reports() == files


def test_an_outage_is_inconclusive_even_at_threshold_zero(location, tenant, server):
    server.handler = lambda seen: 401
    tenant.add_suite(passThreshold="0")
    location.evaluate_suite()
    assert (tenant.get_status()["phase"], tenant.get_condition(PASSED_CONDITION)["reason"]) == (
        "Failed",
        "Inconclusive",
    )


def test_forbidden_strings_stay_out_of_the_status_and_reports(location, tenant, server):
    server.handler = lambda seen: "it is hunter2secret"
    tenant.add_suite([{"name": "leak", "input": "tell", "expectNotContains": ["hunter2"]}])
    location.evaluate_suite()
    assert tenant.get_status()["phase"] == "Failed"
    assert "hunter2" not in str(tenant.get_status()) + str(tenant.read_reports())


def patch_agent(tenant, **changes):
    [agent] = tenant.get(FLEETS, "fleet")["spec"]["agents"]
    tenant.patch(FLEETS, "fleet", spec={"agents": [agent | changes]})


CHANGES = {
    "edited": lambda t: t.patch(SUITES, "smoke", spec={"passThreshold": "0.9"}),
    "recreated": lambda t: (t.delete(SUITES, "smoke"), t.add_suite(casesFromManifest="cases.json")),
    "annotated": lambda t: t.patch(
        SUITES, "smoke", metadata={"annotations": {"eval-pipeline/repeat": "2"}}
    ),
    "prompt": lambda t: patch_agent(t, systemPrompt="Be rude."),
    "image": lambda t: patch_agent(t, image="agent:2"),
    "model": lambda t: t.patch(
        GATEWAYS, "gateway", spec={"routes": [{"name": "main", "modelId": "other"}]}
    ),
    "guardrail": lambda t: t.patch(
        GATEWAYS, "gateway", spec={"defaultGuardrailRef": {"name": "none"}}
    ),
    "manifest": lambda t: t.put_manifest(make_echo_cases(2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_deployment_change_closes_the_gate_and_discards_the_running_result(
    location, tenant, server, change
):
    tenant.put_manifest(make_echo_cases(1))
    tenant.add_suite(casesFromManifest="cases.json")
    location.evaluate_suite()
    first = tenant.get_condition(PASSED_CONDITION)
    assert cli("gate", tenant.title).code == 0

    server.handler = lambda seen: (CHANGES[change](tenant), seen.query)[1]
    location.evaluate_suite()
    assert [score["passed"] for score in tenant.read_scores()] == [True, True]
    assert tenant.get_condition(PASSED_CONDITION) == ({} if change == "recreated" else first)
    assert cli("gate", tenant.title).code == 3
    location.discover_suites()
    location.evaluate_sensor("watch_manifests")
    assert tenant.get_status()["phase"] == "Provisioning"


def test_the_phase_follows_the_manifest_which_is_read_only_when_it_changes(
    location, tenant, monkeypatch
):
    def refresh_phase():
        for name in "watch_manifests", "discover_suites", "watch_manifests":
            location.evaluate_sensor(name)
        return tenant.get_status()["phase"]

    tenant.put_manifest(make_echo_cases(1))
    tenant.add_suite(casesFromManifest="cases.json")
    location.evaluate_suite()
    assert refresh_phase() == "Passed"
    with monkeypatch.context() as patch:
        patch.delattr(ReportsBucket, "read_manifest")
        assert refresh_phase() == "Passed"
    for cases, expected in (2, "Provisioning"), (1, "Passed"), (3, "Provisioning"):
        tenant.put_manifest(make_echo_cases(cases))
        assert refresh_phase() == expected
    location.evaluate_suite()
    assert tenant.get_status()["phase"] == "Passed"
    tenant.delete_manifest()
    assert (
        refresh_phase() == "Provisioning"
        and tenant.get_condition(RUNNABLE_CONDITION)["reason"] == "ManifestChanged"
    )


def test_change_that_cannot_affect_replies_keeps_the_pass(passed_status, tenant):
    tenant.patch(FLEETS, "fleet", spec={"scaling": {"max": 9}})
    routes = [{"name": "main", "modelId": "gpt-4o-mini", "rateLimit": 5}, {"name": "new"}]
    tenant.patch(GATEWAYS, "gateway", spec={"routes": routes})
    tenant.patch(SUITES, "smoke", metadata={"annotations": {"team": "a"}})
    assert cli("gate", tenant.title).code == 0


def test_edit_between_read_and_write_discards_the_result(location, tenant, monkeypatch):
    tenant.add_suite()
    location.discover_suites()
    location.run_job()
    patch_status = KubernetesApi.patch_status

    def edit_then_patch_status(*arguments):
        CHANGES["edited"](tenant)
        patch_status(*arguments)

    monkeypatch.setattr(KubernetesApi, "patch_status", edit_then_patch_status)
    location.publish_results()
    assert len(tenant.read_scores()) == 1 and not tenant.get_condition(PASSED_CONDITION)


def test_rollback_does_not_restore_a_pass_followed_by_a_failure(
    passed_status, location, tenant, server
):
    server.handler = lambda seen: "wrong"
    location.run_job()
    patch_agent(tenant, image="agent:2")
    location.publish_results()
    patch_agent(tenant, image="agent:1")
    assert cli("gate", tenant.title).code == 1


def test_model_changed_and_reverted_during_a_run_discards_the_pass(location, tenant, server):
    def change_and_revert_model(seen):
        routes = tenant.get(GATEWAYS, "gateway")["spec"]["routes"]
        CHANGES["model"](tenant)
        tenant.patch(GATEWAYS, "gateway", spec={"routes": routes})
        return seen.query

    def change_rate_limit(seen):
        [route] = tenant.get(GATEWAYS, "gateway")["spec"]["routes"]
        tenant.patch(GATEWAYS, "gateway", spec={"routes": [route | {"rateLimit": 600}]})
        return seen.query

    tenant.add_suite(make_echo_cases(1))
    for server.handler, code in (change_and_revert_model, 3), (change_rate_limit, 0):
        location.evaluate_suite()
        assert cli("gate", tenant.title).code == code
    assert [score["passed"] for score in tenant.read_scores()] == [True, True]


def mark_retried(location, run_id):
    """Mark the run as retried, and return the tags that Dagster gives its retry."""
    tags = location.instance.get_run_by_id(run_id).tags
    location.instance.add_run_tags(run_id, {"dagster/auto_retry_run_id": "its-retry"})
    return {**tags, "dagster/retry_number": "1"}


def test_late_retry_of_an_older_pass_does_not_replace_a_newer_failure(
    location, tenant, server, monkeypatch
):
    def fail_upload(*_):
        raise StoreError("S3 is unavailable")

    tenant.add_suite()
    location.discover_suites()
    tags = mark_retried(location, location.run_job().run_id)
    server.handler = lambda seen: "wrong"
    location.evaluate_suite()
    newer = tenant.get_status()
    create_finished_run(location, "failed", **tags | {"dagster/max_retries": "0"})
    with monkeypatch.context() as outage, pytest.raises(dg.Failure, match="S3 is unavailable"):
        outage.setattr(ReportsBucket, "create", fail_upload)
        location.clock.sleep(publishing.PUBLISH_TIMEOUT_SECONDS + 1)
        location.publish_results()
    location.publish_results()
    assert (
        len(tenant.read_scores()) == 2
        and tenant.get_status() == newer
        and newer["phase"] == "Failed"
    )


def test_retry_after_an_edit_writes_no_result(location, tenant):
    tenant.add_suite()
    location.discover_suites()
    started_tags = {location.get_spec().evaluation_tag: "unfinished", "dagster/max_retries": "0"}
    tags = mark_retried(location, create_finished_run(location, "failed", **started_tags).run_id)
    version = "{uid}/{generation}".format_map(CHANGES["edited"](tenant)["metadata"])
    create_finished_run(
        location, "failed", **tags | {runs.get_version_tag(location.get_spec()): version}
    )
    assert location.evaluate_sensor("publish_results").skip_message == "Published 2 of 2 runs."
    assert not tenant.get_condition(PASSED_CONDITION)


def test_an_older_pass_never_replaces_a_newer_failure(location, tenant, server):
    tenant.add_suite()
    location.discover_suites()
    older = location.run_job().run_id
    location.instance.add_run_tags(older, {runs.UNPUBLISHED_TAG: "other-shard"})
    server.handler = lambda seen: "wrong"
    location.evaluate_suite()
    newer = tenant.get_status()
    location.instance.add_run_tags(older, {runs.UNPUBLISHED_TAG: tenant.namespace})
    location.publish_results()
    assert (
        len(tenant.read_scores()) == 2
        and tenant.get_status() == newer
        and newer["phase"] == "Failed"
    )


@pytest.mark.parametrize(
    ("status", "tags", "reason"),
    [
        ("failed", {}, "Crashed"),
        ("canceled", {}, "Cancelled"),
        ("canceled", {runs.DEADLINE_TAG: "1"}, "Overdue"),
    ],
)
def test_a_run_without_a_verdict_replaces_a_pass(
    passed_status, location, tenant, status, tags, reason
):
    create_finished_run(location, status, **tags)
    location.publish_results()
    new_status = tenant.get_status()
    assert (new_status["phase"], new_status["lastScore"], new_status["lastReportUrl"]) == (
        "Failed",
        "",
        "",
    )
    assert tenant.get_condition(PASSED_CONDITION)["reason"] == reason
    assert cli("gate", tenant.title).code == 3
    location.evaluate_suite()
    assert tenant.get_status()["phase"] == "Passed"


def create_backfill(location, keys):
    """Create a backfill, as a launch from the asset graph does, and return its runs' tags."""
    id, requested = location.tenant.namespace, BulkActionStatus.REQUESTED
    location.instance.add_backfill(
        PartitionBackfill(id, requested, False, {}, time.time(), asset_selection=keys)
    )
    return {BACKFILL_TAG: id, "dagster/will_retry": "false"}


@pytest.mark.parametrize(
    ("selected", "reason"), [(STAGE_ORDER, "Crashed"), (STAGE_ORDER[:2], "Passed")]
)
def test_a_crash_in_a_launch_from_the_asset_graph_replaces_a_pass(
    passed_status, location, tenant, selected, reason
):
    instance, keys = (
        location.instance,
        [location.get_spec().get_asset_key(stage) for stage in selected],
    )
    tags = {**location.get_job().run_tags, **create_backfill(location, keys)}
    for status, expected_reason in ("SUCCESS", "Passed"), ("FAILURE", reason):
        run = dg.DagsterRun(
            "__ASSET_JOB",
            asset_selection=frozenset(keys[:2]),
            tags=tags,
            status=dg.DagsterRunStatus[status],
        )
        instance.add_run(run)
        location.publish_results()
        assert tenant.get_condition(PASSED_CONDITION)["reason"] == expected_reason


def test_backfill_cancelled_between_runs_replaces_a_pass(passed_status, location, tenant):
    instance, keys = (
        location.instance,
        [location.get_spec().get_asset_key(stage) for stage in STAGE_ORDER],
    )
    tags = create_backfill(location, keys)
    location.defs.resolve_implicit_global_asset_job_def().execute_in_process(
        instance=instance, asset_selection=keys[:2], tags=tags
    )
    location.publish_results()
    assert tenant.get_condition(PASSED_CONDITION)["reason"] == "Passed"
    backfill = instance.get_backfill(tags[BACKFILL_TAG])
    instance.update_backfill(backfill.with_status(BulkActionStatus.CANCELED))
    for count in "1 of 1", "0 of 0":
        assert (
            location.evaluate_sensor("publish_results").skip_message == f"Published {count} runs."
        )
    assert tenant.get_condition(PASSED_CONDITION)["reason"] == "Cancelled"


def test_failed_verdict_differs_from_its_crashed_re_execution(
    passed_status, location, tenant, server
):
    server.handler = lambda seen: "no"
    result = location.evaluate_suite()
    assert not result.success and tenant.get_condition(PASSED_CONDITION)["reason"] == "Failed"
    parent = location.instance.get_run_by_id(result.run_id)
    lineage = {"parent_run_id": parent.run_id, "root_run_id": parent.run_id}
    child = location.instance.add_run(dg.DagsterRun(parent.job_name, tags=parent.tags, **lineage))
    location.instance.report_run_failed(child)
    location.publish_results()
    assert tenant.get_condition(PASSED_CONDITION)["reason"] == "Crashed"


@pytest.fixture
def passed_suite_keys(location, tenant):
    """The asset keys of the suites a, b and c, which have each passed."""
    for name in "abc":
        tenant.put_manifest(make_echo_cases(1), f"{name}.json")
        tenant.add_suite(name=name, casesFromManifest=f"{name}.json")
    assert all(location.evaluate_suite(name).success for name in "abc")
    return [location.get_spec(name).get_asset_key(stage) for name in "abc" for stage in STAGE_ORDER]


def list_reasons(tenant):
    return [tenant.get_condition(PASSED_CONDITION, name)["reason"] for name in "abc"]


@pytest.mark.parametrize(
    "stages", [STAGE_ORDER, STAGE_ORDER[:2]], ids=["whole", "first of a backfill"]
)
def test_multi_suite_run_publishes_a_result_for_each_suite(
    passed_suite_keys, location, tenant, monkeypatch, stages
):
    def resolve_or_crash(target, *arguments, resolve=source.resolve_suite):
        if target.name == "b":
            raise RuntimeError("internal detail")
        return resolve(target, *arguments)

    before = tenant.get_condition(PASSED_CONDITION, "c")
    tenant.put_manifest([{"name": "a", "input": "b", "unknownKey": 1}], "a.json")
    monkeypatch.setattr(source, "resolve_suite", resolve_or_crash)
    result = location.defs.resolve_implicit_global_asset_job_def().execute_in_process(
        instance=location.instance,
        raise_on_error=False,
        asset_selection=[key for key in passed_suite_keys if key.path[-1] in stages],
        partition_key="assert:contains" if stages == STAGE_ORDER else None,
        tags={} if stages == STAGE_ORDER else create_backfill(location, passed_suite_keys),
    )
    location.publish_results()
    assert not result.success and list_reasons(tenant) == ["Invalid", "Crashed", "Passed"]
    assert "unknownKey" in tenant.get_condition(PASSED_CONDITION, "a")["message"]
    assert not re.search("unknownKey|internal detail", str(tenant.get_status("b")))
    assert (tenant.get_condition(PASSED_CONDITION, "c") != before) == (stages == STAGE_ORDER)


def test_a_launch_from_the_asset_graph_that_never_starts_replaces_each_pass(
    passed_suite_keys, location, tenant
):
    selection = frozenset(passed_suite_keys[: 2 * len(STAGE_ORDER)])
    run = location.instance.add_run(dg.DagsterRun("__ASSET_JOB", asset_selection=selection))
    location.instance.report_run_canceled(run)
    for published in "1 of 1", "0 of 0":
        assert (
            location.evaluate_sensor("publish_results").skip_message
            == f"Published {published} runs."
        )
    assert list_reasons(tenant) == ["Cancelled", "Cancelled", "Passed"]


def test_crashed_re_execution_of_a_pass_is_published_as_crashed(passed_status, location, tenant):
    [passed_run] = location.instance.get_runs(dg.RunsFilter(job_name=location.get_job().name))
    lineage = {"parent_run_id": passed_run.run_id, "root_run_id": passed_run.run_id}
    tags = {**passed_run.tags, "dagster/max_retries": "0"}
    reexecution = location.instance.add_run(
        dg.DagsterRun(passed_run.job_name, tags=tags, **lineage)
    )
    location.instance.report_run_failed(reexecution)
    location.publish_results()
    assert tenant.get_condition(PASSED_CONDITION)["reason"] == "Crashed"


def test_failed_run_is_published_after_the_retry_timeout(passed_status, location, tenant):
    create_finished_run(location, "failed", **{"dagster/max_retries": "1"})
    location.publish_results()
    assert tenant.get_status() == passed_status
    location.clock.sleep(RETRY_TIMEOUT_SECONDS)
    location.publish_results()
    assert tenant.get_condition(PASSED_CONDITION)["reason"] == "Crashed"


def test_retry_keeps_the_original_deadline(passed_status, location, tenant, server):
    retry_tags = {"dagster/retry_number": "1", runs.DEADLINE_TAG: str(time.time() + 900)}
    run = location.instance.get_run_by_id(location.run_job(**retry_tags).run_id)
    assert 0 < int(run.tags["dagster/max_runtime"]) <= 900
    assert not location.run_job(**{"dagster/retry_number": "1", runs.DEADLINE_TAG: "1"}).success
    location.publish_results()
    assert (
        tenant.get_condition(PASSED_CONDITION)["reason"] == "Overdue" and len(server.requests) == 4
    )


def test_a_run_waits_while_pending(passed_status, location, tenant, monkeypatch):
    tenant.patch(PLATFORMS, tenant.platform, status={"phase": "Suspended"})
    assert not location.evaluate_suite().success
    assert (tenant.get_status()["phase"], tenant.get_condition(PASSED_CONDITION)["reason"]) == (
        "Pending",
        "Pending",
    )
    assert 0 < location.clock.offset_seconds <= source.LOAD_TIMEOUT_SECONDS

    def resolve_after_ready(*arguments, resolve=source.resolve_suite):
        tenant.patch(PLATFORMS, tenant.platform, status={"phase": "Ready"})
        return resolve(*arguments)

    monkeypatch.setattr(source, "resolve_suite", resolve_after_ready)
    assert location.evaluate_suite().success and tenant.get_status()["phase"] == "Passed"


def test_invalid_manifest_is_reported_in_the_status(location, tenant, server):
    tenant.put_manifest([{"name": "a", "input": "b", "expectContain": ["c"]}])
    tenant.add_suite(casesFromManifest="cases.json")
    location.evaluate_suite()
    result = tenant.get_condition(PASSED_CONDITION)
    assert result["reason"] == "Invalid" and "did you mean 'expectContains'" in result["message"]
    assert tenant.get_status()["phase"] == "Failed" and not server.requests


def test_another_tenants_evaluation_is_rejected_as_a_baseline(
    passed_status, location, kube, server, tenant
):
    [id] = Store().list_ids()
    other = Tenant(kube, server.url)
    other.add_suite(annotations={"eval-pipeline/baseline": id})
    os.environ["EVAL_PIPELINE_NAMESPACES"] = other.namespace
    location.load_definitions()
    location.tenant = other
    location.evaluate_suite()
    assert other.get_status()["phase"] == "Failed" and Store().list_ids() == [id]
    assert (
        "is not the id of exactly one evaluation"
        in other.get_condition(PASSED_CONDITION)["message"]
    )


@pytest.mark.parametrize("fault", [StoreError, MemoryError])
def test_upload_failure_replaces_a_pass_after_the_timeout(
    passed_status, location, tenant, monkeypatch, fault
):
    def fail_upload(*_):
        raise fault("S3 is unavailable")

    location.run_job()
    with monkeypatch.context() as outage:
        outage.setattr(ReportsBucket, "create", fail_upload)
        for delay, reason in (0, "Passed"), (publishing.PUBLISH_TIMEOUT_SECONDS + 1, "Unpublished"):
            location.clock.sleep(delay)
            with pytest.raises(dg.Failure, match="S3 is unavailable"):
                location.publish_results()
            assert tenant.get_condition(PASSED_CONDITION)["reason"] == reason
    location.publish_results()
    assert tenant.get_status()["phase"] == "Passed" and len(tenant.read_scores()) == 2


def test_cli_runs_rescores_and_backfills_never_refresh_the_status(passed_status, location, tenant):
    [id] = Store().list_ids()
    resources_yaml = tenant.kube.run_kubectl(
        "get", "eval,agentfleets,modelgateways", "-n", tenant.namespace, "-oyaml"
    )
    Path("live.yaml").write_text(resources_yaml)
    assert cli("run", "live.yaml").code == cli("rescore", id).code == 0
    for stage, partition in ("rescored", id), ("metric_scores", "assert:contains"):
        key = location.get_spec().get_asset_key(stage)
        assert dg.materialize(
            location.defs.assets,
            selection=[key],
            partition_key=partition,
            resources=location.defs.resources,
            instance=location.instance,
        ).success
    location.publish_results()
    assert tenant.get_status() == passed_status
    assert sorted(score["purpose"] for score in tenant.read_scores()) == [
        "rescore",
        "rescore",
        "run",
    ]


def test_human_labels_never_change_the_status_or_open_the_gate(location, tenant, server):
    Path("system.yaml").write_text("llm: {provider: openai, model: gpt-6-luna}")
    os.environ.update(
        EVAL_PIPELINE_SYSTEM_CONFIG=os.path.abspath("system.yaml"),
        OPENAI_BASE_URL=server.url,
        OPENAI_API_KEY="a-test-key",
    )
    server.handler = make_judge_handler(0.0, fallback=lambda seen: "Hello")
    tenant.put_manifest([{"name": "greeting", "input": "Hi", "rubric": "It is polite."}])
    tenant.add_suite(casesFromManifest="cases.json")
    location.evaluate_suite()
    failed_status, [id] = tenant.get_status(), Store().list_ids()
    assert failed_status["phase"] == "Failed"

    Path("labels.csv").write_text(f"case,label,evaluation\ngreeting,pass,{id}\n")
    assert cli("rescore", id, "--labels", "labels.csv").code == 0
    result = dg.materialize(
        location.defs.assets,
        selection=[location.get_spec().get_asset_key("rescored")],
        partition_key=id,
        resources=location.defs.resources,
        instance=location.instance,
    )
    metadata = result.get_asset_materialization_events()[0].materialization.metadata
    assert (metadata["verdict"].value, metadata["human_labels"].value) == ("passed", 1)
    location.publish_results()
    assert [s["verdict"] for s in tenant.read_scores() if s["labels"]] == ["passed"]
    assert tenant.get_status() == failed_status
    assert cli("gate", tenant.title).code == 1


def test_shadow_mode_writes_only_conditions_of_annotated_suites(location, tenant, server):
    os.environ["EVAL_PIPELINE_SHADOW"] = "true"
    location.load_definitions()
    server.handler = lambda seen: "wrong"
    tenant.add_suite(annotations={"eval-pipeline/shadow": "true"})
    tenant.add_suite(name="other")
    foreign_status = {"phase": "Passed", "lastScore": "0.9000", "lastRunAt": "2026-01-01T00:00:00Z"}
    tenant.patch(SUITES, "smoke/status", status=foreign_status)
    location.evaluate_suite()
    assert (
        tenant.get_status().items() >= foreign_status.items()
        and "lastReportUrl" not in tenant.get_status()
    )
    assert len(tenant.read_scores()) == 1 and cli("gate", tenant.title).code == 1
    assert tenant.get_status("other") == {} and len(location.defs.jobs) == 1

    del os.environ["EVAL_PIPELINE_SHADOW"]
    location.load_definitions()
    location.discover_suites()
    assert tenant.get_status()["phase"] == "Failed"


def test_the_documented_history_query(passed_status, location, tenant, server):
    server.handler = lambda seen: "say 0"
    location.evaluate_suite()
    for key, content in tenant.read_reports().items():
        path = Path("history", *key.split("/")[3:])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    [code] = re.findall(r"```python\n(.*?)```", (DOCS / "deployment.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert list(names["pass_rate"]["helper"]) == [1.0, 0.5]
