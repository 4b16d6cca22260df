import os
import re
import runpy
from pathlib import Path

import dagster as dg
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.definitions import build_definitions, defs
from eval_pipeline.defs.factory import build_suite_definitions
from eval_pipeline.defs.files import FileSource, scan_project
from eval_pipeline.defs.load_errors import LOAD_ERRORS_KEY
from eval_pipeline.defs.local import INSTANCE_SETTINGS
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.formats import documents, yaml_tree
from eval_pipeline.formats.documents import MIN_CACHED_YAML_BYTES
from eval_pipeline.formats.project import read_project
from eval_pipeline_tests.defs.launching import (
    QUIET_RUN_CONFIG,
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
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import (
    make_echo_cases,
    make_evalsuite_documents,
    write_evalsuite,
)

ROOT = Path(__file__).parents[2]
URL = "http://127.0.0.1:9"
NO_FILES = FileSource(list, {})


def list_job_names(definitions):
    dg.Definitions.validate_loadable(definitions)
    return [job.name for job in definitions.jobs]


def get_load_errors(definitions):
    return definitions.resolve_asset_graph().get(LOAD_ERRORS_KEY).description


def test_suite_asset_graph():
    write_project(
        {"files": write_evalsuite(URL, make_echo_cases(2, maxLatencyMs=9), schedule="@daily")}
    )
    definitions = defs()
    graph = definitions.resolve_asset_graph()
    assert {
        node.key.to_user_string(): sorted(key.path[-1] for key in node.parent_keys)
        for node in graph.asset_nodes
    } == {
        "shop/smoke/manifest": [],
        "shop/smoke/responses": ["manifest"],
        "shop/smoke/metric_scores": ["responses"],
        "shop/smoke/judge_aggregate": ["metric_scores", "responses"],
        "shop/smoke/score": ["judge_aggregate"],
        "shop/smoke/rescored": ["responses"],
    }
    assert all(node.description for node in graph.asset_nodes)
    metrics = graph.get(SMOKE.get_asset_key("metric_scores")).partitions_def
    assert metrics.get_partition_keys() == ["assert:contains", "assert:latency"]
    assert graph.get_check_spec(
        dg.AssetCheckKey(SMOKE.get_asset_key("score"), "meets_threshold")
    ).blocking
    assert list_job_names(definitions) == ["shop__smoke_job"]
    [schedule] = definitions.schedules
    assert (schedule.job_name, schedule.cron_schedule) == ("shop__smoke_job", "0 0 * * *")
    assert definitions.executor is dg.in_process_executor


def test_a_checkout_shows_the_demo_and_sends_no_telemetry(instance):
    [location] = yaml.safe_load((ROOT / "workspace.yaml").read_text())["load_from"]
    assert location["python_module"]["module_name"] == "eval_pipeline.definitions"
    assert yaml.safe_load((ROOT / "dagster.yaml").read_text()) == INSTANCE_SETTINGS
    assert INSTANCE_SETTINGS["telemetry"] == {"enabled": False}
    faq = SuiteSpec("bookshop-faq", (), platform="bookshop")
    assert get_metadata(launch_suite(instance, faq), "score", spec=faq)["cases_passed"] > 0


def test_invalid_suites_do_not_affect_valid_ones(server, instance):
    documents = make_evalsuite_documents(server.url, make_echo_cases(1))
    bad = make_evalsuite_documents(server.url, make_echo_cases(1), name="bad", schedule="never")[-1]
    Path("suite.yaml").write_text(yaml.dump_all([*documents, bad]))
    write_project({"files": "gone.yaml"}, {"fils": "x"}, {"files": "suite.yaml"}, "text")
    assert list_job_names(defs()) == [SMOKE.job_name]
    for cause in ("gone.yaml", "did you mean 'files'", "5 fields", "must be a mapping"):
        assert cause in get_load_errors(defs())
    assert re.search(r"suite.yaml:\d+: spec.schedule: .*suite bad", get_load_errors(defs()))
    assert get_metadata(launch_suite(instance), "score")["verdict"] == "passed"


def test_a_broken_project_file_fails_the_code_location():
    Path("eval-pipeline.yaml").write_text("suites: [")
    with pytest.raises(dg.DagsterInvalidDefinitionError, match=r"yaml:2: not valid YAML"):
        defs()


def test_load_errors_launch_a_run_that_fails(instance):
    definitions = build_definitions("gone.yaml")
    sensor = definitions.resolve_sensor_def("report_load_errors")
    assert sensor.default_status == dg.DefaultSensorStatus.RUNNING
    assert sensor().run_key == sensor().run_key
    job = definitions.resolve_job_def(sensor.job_name)
    result = job.execute_in_process(QUIET_RUN_CONFIG, instance, raise_on_error=False)
    assert "gone.yaml" in get_failure_message(result)


def test_option_errors_name_the_file_line_and_suite():
    Path("cases.csv").write_text("input,contains\nhi,hi\n")
    Path("agent.py").write_text("def answer(question):\n    return question\n")
    Path("exported.py").write_text("from agent import *\n")
    Path("slow.py").write_text("def answer(question): ...\nopen('imported', 'w')\n")
    entries = {
        "typo": {"agent": "agent.py:anwser"},
        "cron": {"agent": "agent.py:answer", "schedule": "0 25 * * *"},
        "exported": {"agent": "exported.py:answer"},
        "slow": {"agent": "slow.py:answer"},
    }
    write_project(*({"files": "cases.csv", "name": name} | keys for name, keys in entries.items()))
    scan = scan_project(lambda: read_project(Path("eval-pipeline.yaml")))
    assert [spec.name for spec, _ in scan.suites] == ["exported", "slow"]
    assert not Path("imported").exists()
    assert scan.problems == [
        f"eval-pipeline.yaml:2: suites[0].agent: suite typo: {Path('agent.py').absolute()} "
        "has no function 'anwser'; its functions are answer",
        "eval-pipeline.yaml:8: suites[1].schedule: suite cron: "
        "the hour must be from 0 to 23, not '25'",
    ]
    assert scan.problems[1] in cli("validate").err


def test_invalid_schedule_and_name_clash_are_reported_as_load_errors():
    specs = [SuiteSpec("a-b", (), schedule="@reboot"), SuiteSpec("a_b", ()), SuiteSpec("c", ())]
    definitions = build_suite_definitions(specs, NO_FILES)
    assert list_job_names(definitions) == ["a_b_job", "c_job"]
    assert not definitions.schedules
    assert "clashes" in get_load_errors(definitions) and "reboot" in get_load_errors(definitions)


@pytest.mark.parametrize("name", ["v1.2", "größe", "1st", "class", "a b/c", "x" * 253])
def test_a_suite_of_any_name_runs(server, instance, name):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(1)), "name": name})
    spec = SuiteSpec(name, (), platform="shop")
    assert get_metadata(launch_suite(instance, spec), "score", spec=spec)["verdict"] == "passed"


_NAMES = st.builds("{}{}a".format, st.sampled_from(["a", "a" * 60]), st.text("a.-", max_size=4))


@given(st.sets(st.tuples(_NAMES, _NAMES), min_size=2, max_size=12))
def test_kubernetes_names_never_share_a_slug(names):
    specs = [SuiteSpec(name, (), namespace) for namespace, name in names]
    assert len({spec.slug for spec in specs}) == len(specs)
    assert all(len(spec.job_name) <= 63 for spec in specs)


def test_run_pod_defines_only_its_suite():
    specs = [SuiteSpec(f"s{n}", ()) for n in range(3)]
    os.environ["DAGSTER_RUN_JOB_NAME"] = "s1_job"
    assert list_job_names(build_suite_definitions(specs, NO_FILES)) == ["s1_job"]
    os.environ["DAGSTER_RUN_JOB_NAME"] = "__ASSET_JOB"
    assert len(list_job_names(build_suite_definitions(specs, NO_FILES))) == 3


def test_a_reload_in_the_same_process_sees_an_edit():
    for name in ("one", "two"):
        write_project({"files": write_evalsuite(URL, make_echo_cases(1), name=name)})
        assert list_job_names(defs()) == list_job_names(defs()) == [f"shop__{name}_job"]


def test_a_large_file_is_parsed_once_for_the_definitions_and_the_run(server, instance, monkeypatch):
    parsed, load_all = [], yaml_tree.load_all
    monkeypatch.setattr(yaml_tree, "load_all", lambda *a: parsed.append(a[0]) or load_all(*a))
    suite = Path(write_evalsuite(server.url, make_echo_cases(1)))
    suite.write_text(suite.read_text() + "#" * MIN_CACHED_YAML_BYTES)
    write_project({"files": str(suite)})
    assert launch_suite(instance, definitions=defs()).success
    assert parsed.count(suite.read_bytes()) == 1


@pytest.mark.parametrize("min_cached_bytes", [0, MIN_CACHED_YAML_BYTES])
def test_run_rereads_the_files(server, instance, monkeypatch, min_cached_bytes):
    monkeypatch.setattr(documents, "MIN_CACHED_YAML_BYTES", min_cached_bytes)
    write_project({"files": write_evalsuite(server.url, make_echo_cases(1))})
    loaded_definitions = defs()
    write_evalsuite(server.url, make_echo_cases(3, maxLatencyMs=60_000))
    write_project({"files": "gone.yaml"}, {"files": "suite.yaml", "pass_threshold": "0.5"})
    result = launch_suite(instance, definitions=loaded_definitions)
    assert (
        get_metadata(result, "judge_aggregate")["passed"] == 6
    )  # the new metric has no partition yet
    assert get_metadata(result, "score")["threshold"] == 0.5

    write_project({"files": write_evalsuite(server.url, make_echo_cases(1)), "name": "other"})
    assert "reload definitions" in get_failure_message(
        launch_suite(instance, definitions=loaded_definitions)
    )


def test_downstream_assets_wait_for_a_pass(server, instance):
    write_project({"files": write_evalsuite(server.url, make_echo_cases(2, failing=1))})
    definitions, count_requests = build_release_definitions(), make_request_counter(instance)
    assert count_requests(definitions) == 0
    assert "is missing" in get_failure_message(materialize_release(instance, definitions))
    launch_suite(instance, definitions=definitions)
    assert count_requests(definitions) == 0
    assert "is failed" in get_failure_message(materialize_release(instance, definitions))

    write_evalsuite(server.url, make_echo_cases(2))
    materialize_assets(instance, "metric_scores", span=["assert:contains"] * 2)
    assert count_requests(definitions) == 1
    assert materialize_release(instance, definitions).success

    write_evalsuite(server.url, make_echo_cases(2, failing=1))
    materialize_assets(instance, "metric_scores", span=["assert:contains"] * 2)
    assert count_requests(definitions) == 0


def test_the_documented_code_location_releases_after_a_pass(server, instance):
    write_evalsuite(server.url, make_echo_cases(1))
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dagster.md").read_text(), re.S)
    Path("code_location.py").write_text(example)
    module_globals = runpy.run_path("code_location.py")
    launch_suite(instance, definitions=module_globals["defs"])
    assert dg.materialize([module_globals["release"]], QUIET_RUN_CONFIG, instance).success
