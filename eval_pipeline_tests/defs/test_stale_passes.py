"""An earlier pass must not apply after a later run or change that has not passed."""

import sys
from pathlib import Path

import dagster as dg
import pytest

import eval_pipeline
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline_tests.defs.launching import (
    SMOKE,
    build_release_definitions,
    get_failure_message,
    get_metadata,
    launch_suite,
    make_request_counter,
    materialize_assets,
    materialize_release,
    write_project,
)
from eval_pipeline_tests.simulators.support import GOAL, serve_user, write_cases
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

CONTAINS = ["assert:contains"] * 2


@pytest.fixture
def release_definitions(server):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(2))})
    return build_release_definitions()


@pytest.mark.parametrize(("stage", "span"), [("score", None), ("metric_scores", CONTAINS)])
@pytest.mark.parametrize("later_passes", [False, True])
def test_rerunning_an_old_pass_does_not_undo_a_later_failure(
    release_definitions, server, instance, stage, span, later_passes
):
    count_requests = make_request_counter(instance)
    count_requests(release_definitions)
    old = get_metadata(launch_suite(instance), "score")["evaluation"]
    server.handler = lambda seen: seen.query if later_passes else "no"
    later = get_metadata(launch_suite(instance), "score")["evaluation"]

    rerun = materialize_assets(instance, stage, span=span, tags={SMOKE.evaluation_tag: old})
    [check] = rerun.get_asset_check_evaluations()
    assert get_metadata(rerun, "score")["verdict"] == "passed"
    assert check.passed == count_requests(release_definitions) == later_passes
    if not later_passes:
        assert later[-9:] in check.description
        assert not materialize_release(instance, release_definitions).success


def test_old_replies_do_not_pass_a_changed_agent(release_definitions, server, instance):
    launch_suite(instance)
    write_evalsuite(server.url, make_echo_cases(2), agents={"helper": "Be rude."})
    for stage, span in (("metric_scores", CONTAINS), ("score", None)):
        [check] = materialize_assets(instance, stage, span=span).get_asset_check_evaluations()
        assert not check.passed and "the agents have changed" in check.description
        assert not materialize_release(instance, release_definitions).success
    assert launch_suite(instance).get_asset_check_evaluations()[0].passed


def test_rerun_does_not_pass_after_an_imported_module_changes(instance):
    Path("cases.csv").write_text("input,contains\na,ok\n")
    Path("part.py").write_text("REPLY = 'ok'")
    Path("agent.py").write_text("def answer(question):\n  import part\n  return part.REPLY")
    entry = {"files": "cases.csv", "agent": "agent.py:answer", "agent_python": sys.executable}
    write_project(entry | {"name": "smoke"})
    spec = SuiteSpec("smoke", ())
    assert launch_suite(instance, spec).get_asset_check_evaluations()[0].passed
    Path("part.py").write_text("REPLY = 'no'")
    [check] = materialize_assets(instance, "score", spec=spec).get_asset_check_evaluations()
    assert not check.passed and "the agents have changed" in check.description


def test_inherited_human_labels_do_not_pass_the_check(make_judged_command, instance):
    make_judged_command(1, lambda model, n: 0.1)
    write_project({"files": "cases.csv", "judge": "openai/gpt-4o", "name": "smoke"})
    spec = SuiteSpec("smoke", ())
    evaluated = launch_suite(instance, spec)
    assert not evaluated.success
    [metric] = eval_pipeline.rescore(
        "last", labels=[{"case": "case-0", "label": "pass"}]
    ).results.metric
    rerun = materialize_assets(instance, "metric_scores", span=[metric] * 2, spec=spec)
    [check] = rerun.get_asset_check_evaluations()
    assert check.metadata["verdict"].value == "passed"
    assert not check.passed and "human labels changed results to pass" in check.description


def test_later_run_without_a_verdict_blocks_the_release(release_definitions, server, instance):
    launch_suite(instance)
    assert materialize_release(instance, release_definitions).success
    write_evalsuite(server.url, make_echo_cases(2), passThreshold="high")
    assert not launch_suite(instance, definitions=release_definitions).success
    assert "its check has not" in get_failure_message(
        materialize_release(instance, release_definitions)
    )

    write_evalsuite(server.url, make_echo_cases(2))
    launch_suite(instance)
    assert materialize_release(instance, release_definitions).success
    started_id = get_metadata(materialize_assets(instance, "manifest"), "manifest")["evaluation"]
    assert started_id in get_failure_message(materialize_release(instance, release_definitions))


def test_a_suite_that_no_longer_loads_releases_nothing(release_definitions, server, instance):
    count_requests = make_request_counter(instance)
    count_requests(release_definitions)
    server.handler = lambda seen: "no"
    launch_suite(instance)
    assert count_requests(release_definitions) == 0
    Path("suite.yaml").write_text("{")
    assert count_requests(build_release_definitions()) == 0


def test_an_observation_releases_nothing(release_definitions, instance):
    count_requests = make_request_counter(instance)
    count_requests(release_definitions)
    launch_suite(instance)
    assert count_requests(release_definitions) == 1
    instance.report_runless_asset_event(dg.AssetObservation(SMOKE.get_asset_key("score")))
    assert count_requests(release_definitions) == 0


def test_a_pass_applies_until_the_simulator_changes(server, instance):
    serve_user(server, "one", "[END]")
    cases, spec = write_cases({"goal": GOAL, "contains": "one"}), SuiteSpec("smoke", ())
    entry = {"name": "smoke", "files": cases, "agent": server.url, "judge": "openai/gpt-4o-mini"}
    write_project(entry)
    assert launch_suite(instance, spec).success
    write_project(entry | {"judge": "openai/gpt-4o"})
    result = materialize_assets(instance, "score", spec=spec)
    [check] = result.get_asset_check_evaluations()
    assert not check.passed and "agents have changed" in check.description
