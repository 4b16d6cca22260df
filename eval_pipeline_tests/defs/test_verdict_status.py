"""A run's status follows its verdict, and a partial selection follows the current suite."""

import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from eval_pipeline.definitions import build_definitions, defs
from eval_pipeline.defs.spec import STAGE_ORDER, SuiteSpec
from eval_pipeline_tests.defs.launching import (
    QUIET_RUN_CONFIG,
    SMOKE,
    get_metadata,
    get_smoke_job,
    launch_suite,
    list_records,
    materialize_assets,
    write_project,
)
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

CONTAINS = ["assert:contains"] * 2
RETRY_SETTINGS = {
    "telemetry": {"enabled": False},
    "run_retries": {"enabled": True, "max_retries": 3},
}
SELECTIONS = [
    ["score"],
    ["judge_aggregate", "score"],
    ["metric_scores"],
    ["metric_scores", "score"],
]


def materialize_stages(instance, stages, **options):
    span = CONTAINS if "metric_scores" in stages else None
    return materialize_assets(instance, *stages, span=span, **options)


def run_dagster(*arguments):
    command = [sys.executable, "-m", "dagster", *arguments, "-m", "eval_pipeline.definitions"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("verdict", ["passed", "failed", "inconclusive"])
def test_only_a_pass_succeeds_and_runs_downstream_assets(server, instance, verdict):
    @dg.asset(deps=[SMOKE.get_asset_key("score")])
    def release():
        pass

    if verdict != "passed":
        server.handler = lambda seen: "no" if verdict == "failed" else 401
    suite_definitions = build_definitions(write_evalsuite(server.url, make_echo_cases(2)))
    definitions = dg.Definitions.merge(suite_definitions, dg.Definitions(assets=[release]))
    result = definitions.resolve_implicit_global_asset_job_def().execute_in_process(
        QUIET_RUN_CONFIG,
        instance,
        raise_on_error=False,
        asset_selection=[*map(SMOKE.get_asset_key, STAGE_ORDER), release.key],
    )
    is_released = instance.get_latest_materialization_event(release.key) is not None
    assert result.success == is_released == (verdict == "passed")
    assert get_metadata(result, "score")["verdict"] == verdict
    assert list_records()[0].reports.read_file("report.html")


def test_failed_verdict_is_not_retried_but_its_crashed_re_execution_is(server):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(2, failing=1))})
    with dg.instance_for_test(RETRY_SETTINGS) as instance:
        job = dg.reconstructable(get_smoke_job)
        with dg.execute_job(job, instance, QUIET_RUN_CONFIG) as result:
            tags = instance.get_run_by_id(result.run_id).tags
        assert not result.success and tags["dagster/will_retry"] == "false"

        Path(".eval-pipeline/format.json").write_text("{")
        options = dg.ReexecutionOptions(result.run_id)
        with dg.execute_job(
            job, instance, QUIET_RUN_CONFIG, tags, reexecution_options=options
        ) as crashed:
            assert instance.get_run_by_id(crashed.run_id).tags["dagster/will_retry"] == "true"


def test_job_execute_exits_nonzero_on_a_failed_verdict(server, persistent_instance):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(2, failing=1))})
    assert run_dagster("job", "execute", "-j", SMOKE.job_name).returncode == 1
    assert [record.verdict.outcome for record in list_records()] == ["failed"]


def test_definitions_validate_rejects_a_broken_suite(persistent_instance):
    write_project({"files": "missing.yaml"})
    process = run_dagster("definitions", "validate")
    assert process.returncode == 1 and "missing.yaml" in process.stdout + process.stderr


@pytest.mark.parametrize("stages", SELECTIONS, ids="+".join)
@pytest.mark.parametrize(("threshold", "failing_count"), [("0.9", 1), ("0.7", 2)])
def test_partial_selection_applies_the_current_suite(
    server, instance, stages, threshold, failing_count
):
    write_project(
        {"files": write_evalsuite(server.url, make_echo_cases(4, 1), passThreshold="0.7")}
    )
    assert launch_suite(instance).success
    write_evalsuite(server.url, make_echo_cases(4, failing_count), passThreshold=threshold)
    result = materialize_stages(instance, stages)
    score = get_metadata(result, "score")
    assert (score["verdict"], score["threshold"]) == ("failed", float(threshold))
    assert not result.success and not result.get_asset_check_evaluations()[0].passed

    write_evalsuite(server.url, make_echo_cases(4, 1), passThreshold="0.7")
    assert materialize_stages(instance, stages).success
    assert len(server.requests) == 4


@pytest.mark.parametrize("completed_count", [2, 3, 4])
def test_threshold_raised_between_stages_is_applied(server, instance, completed_count):
    write_project(
        {"files": write_evalsuite(server.url, make_echo_cases(4, 1), passThreshold="0.7")}
    )
    for index, stage in enumerate(STAGE_ORDER):
        if index == completed_count:
            write_evalsuite(server.url, make_echo_cases(4, 1), passThreshold="0.9")
        result = materialize_stages(instance, [stage])
    assert get_metadata(result, "score")["verdict"] == "failed" and not result.success


def test_score_of_an_unchanged_suite_makes_no_revision(server, instance):
    suite_path = write_evalsuite(server.url, make_echo_cases(2))
    write_project({"files": suite_path, "baseline": "last-passed"})
    assert launch_suite(instance).success and launch_suite(instance).success
    assert materialize_assets(instance, "score").success and len(list_records()) == 2


@pytest.mark.parametrize("stages", SELECTIONS[::2], ids="+".join)
@pytest.mark.parametrize("change", ["url", "repeat"])
def test_stored_replies_do_not_pass_changed_agent_settings(server, instance, stages, change):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(2))})
    assert launch_suite(instance).success
    if change == "url":
        write_evalsuite(f"{server.url}/v2", make_echo_cases(2))
    else:
        write_project({"files": "suite.yaml", "repeat": 3})
    result = materialize_stages(instance, stages)
    [check] = result.get_asset_check_evaluations()
    assert not result.success and "the agents have changed" in check.description


@pytest.mark.parametrize("changed_file", ["agent.py", "agent_logic.py"])
def test_stored_replies_do_not_pass_changed_agent_code(instance, changed_file):
    Path("cases.csv").write_text("input,expect_contains\nhi,HI\n")
    Path("agent_logic.py").write_text("def convert(query):\n    return query.upper()\n")
    Path("agent.py").write_text(
        "import agent_logic\n\ndef answer(query):\n    return agent_logic.convert(query)\n"
    )
    write_project({"files": "cases.csv", "agent": "agent.py:answer", "name": "table"})
    spec = SuiteSpec("table", ())
    assert launch_suite(instance, spec).success
    assert materialize_stages(instance, ["metric_scores"], spec=spec).success
    with Path(changed_file).open("a") as file:
        file.write("answer = convert = str.lower\n")
    result = materialize_stages(instance, ["metric_scores"], spec=spec)
    [check] = result.get_asset_check_evaluations()
    assert not result.success and "the agents have changed" in check.description


def test_metric_rerun_does_not_pass_replies_that_a_resume_found_stale(server, instance):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(10)), "concurrency": 1})
    server.handler = lambda seen: 401 if seen.query == "say 9" else seen.query
    assert launch_suite(instance).success
    server.handler = lambda seen: "no"
    resumed = materialize_stages(instance, STAGE_ORDER[1:])
    assert get_metadata(resumed, "score")["verdict"] == "inconclusive"
    rerun = materialize_stages(instance, ["metric_scores"])
    assert not rerun.success and "out of date" in rerun.get_asset_check_evaluations()[0].description


def test_demo_port_is_not_an_agent_change(persistent_instance):
    job_name = next(job.name for job in defs().jobs if "conversations" in job.name)
    assert run_dagster("job", "execute", "-j", job_name).returncode == 0
    header = list_records()[0].evaluation
    spec = SuiteSpec(header.suite, (), platform=header.platform)
    assert materialize_assets(persistent_instance, "score", spec=spec).success


def test_rescored_backfill_recovers_the_reply_of_a_restored_case(server, instance):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(4))})
    id = get_metadata(launch_suite(instance), "score")["evaluation"]
    reworded_cases = [{**make_echo_cases(1)[0], "input": "please say 0"}, *make_echo_cases(4)[1:]]
    for cases, expected_score in (reworded_cases, 0.75), (make_echo_cases(4), 1):
        write_evalsuite(server.url, cases)
        result = materialize_assets(instance, "rescored", span=[id, id])
        assert result.success and get_metadata(result, "rescored", id)["score"] == expected_score
