import contextlib
import shutil
import sqlite3
from pathlib import Path

import dagster as dg
import yaml

from eval_pipeline.definitions import defs
from eval_pipeline.defs import sensors
from eval_pipeline.defs.partitions import get_partitions_name
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.store import Store
from eval_pipeline_tests.defs.clock import FakeClock
from eval_pipeline_tests.defs.launching import (
    SMOKE,
    get_metadata,
    launch_suite,
    list_records,
    materialize_assets,
    write_project,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import is_judge_request, make_judge_handler
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

PAIR = SuiteSpec("pair", ())
METRIC = "custom:answer_correctness"


def write_lightspeed_files(url, judge_model, **sections):
    system = {
        **sections,
        "llm_pool": {"models": {judge_model: {"provider": "hosted_vllm", "api_base": url}}},
        "judge_panel": {"judges": [judge_model]},
        "api": {"enabled": True, "api_base": url, "endpoint_type": "query"},
        "metrics_metadata": {"turn_level": {METRIC: {"threshold": 0.5, "default": True}}},
    }
    turn = {"turn_id": "t", "query": "Why?", "expected_response": "Because."}
    Path("system.yaml").write_text(yaml.safe_dump(system))
    Path("data.yaml").write_text(yaml.safe_dump([{"conversation_group_id": "c", "turns": [turn]}]))
    write_project({"system_config": "system.yaml", "eval_data": "data.yaml", "name": "pair"})


def test_rescoring_a_partition_range_creates_revisions(server, instance):
    server.handler = make_judge_handler(
        lambda seen: 0.0 if seen.body["model"] == "strict" else 1.0,
        fallback=lambda seen: {"response": "Because.", "conversation_id": "1"},
    )
    write_lightspeed_files(server.url, "lenient")
    ids = [
        get_metadata(launch_suite(instance, PAIR), "score", spec=PAIR)["evaluation"]
        for _ in range(3)
    ]
    assert instance.get_dynamic_partitions(get_partitions_name(PAIR)) == ids

    write_lightspeed_files(server.url, "strict")
    server.requests.clear()
    result = materialize_assets(instance, "rescored", span=ids[:2], spec=PAIR)
    assert server.requests and all(map(is_judge_request, server.requests))
    assert {record.id: record.verdict.outcome for record in list_records()} == {
        **dict.fromkeys(ids, "passed"),
        **{f"{id}-r002": "failed" for id in ids[:2]},
    }
    rescored = get_metadata(result, "rescored", ids[1], PAIR)
    assert (rescored["revises"], rescored["previous_verdict"]) == (ids[1], "passed")
    assert (rescored["previous_score"], rescored["score_difference"]) == (1, rescored["score"] - 1)
    assert instance.get_dynamic_partitions(get_partitions_name(PAIR)) == ids
    latest = instance.get_latest_materialization_event(
        PAIR.get_asset_key("score")
    ).asset_materialization
    assert latest.metadata["evaluation"].value == ids[2]


def test_failed_export_does_not_fail_the_run(server, instance):
    server.handler = make_judge_handler(
        fallback=lambda seen: {"response": "Because.", "conversation_id": "1"}
    )
    Path("not-a-directory").touch()
    storage = [
        {"type": "sqlite", "database": "rows.db"},
        {"type": "file", "output_dir": "not-a-directory"},
    ]
    write_lightspeed_files(server.url, "lenient", storage=storage)
    result = launch_suite(instance, PAIR)
    assert get_metadata(result, "score", spec=PAIR)["verdict"] == "passed" and result.success
    assert any("the export to" in event.user_message for event in instance.all_logs(result.run_id))
    with contextlib.closing(sqlite3.connect("rows.db")) as database:
        assert database.execute("select result from evaluation_results").fetchall() == [("PASS",)]


def test_an_attempt_that_was_resumed_does_not_export_its_errors_again(server, instance):
    server.handler = make_judge_handler(fallback=lambda seen: 401)
    write_lightspeed_files(
        server.url, "lenient", storage=[{"type": "sqlite", "database": "rows.db"}]
    )
    first = get_metadata(launch_suite(instance, PAIR), "score", spec=PAIR)["evaluation"]
    server.handler = make_judge_handler(
        fallback=lambda seen: {"response": "Because.", "conversation_id": "1"}
    )
    assert cli("run", "--resume", first).code == 0
    assert (
        get_metadata(materialize_assets(instance, "score", spec=PAIR), "score", spec=PAIR)[
            "evaluation"
        ]
        == first
    )
    with contextlib.closing(sqlite3.connect("rows.db")) as database:
        assert database.execute("select result from evaluation_results").fetchall() == [("PASS",)]


def test_tick_over_budget_defers_remaining_evaluations(server, persistent_instance):
    clock = FakeClock(seconds_per_reading=sensors.TICK_BUDGET_SECONDS)
    sensor = sensors.build_store_sensor([SuiteSpec(n, (), platform="shop") for n in "ab"], clock)
    files = [
        write_evalsuite(server.url, make_echo_cases(1), path=f"{n}.yaml", name=n) for n in "ab"
    ]
    write_project(*({"files": file} for file in files))
    evaluation_ids = {cli("run", file, "--json").json["evaluation"] for file in [*files, files[0]]}
    definitions, cursor, counts = defs(), None, []
    for _ in range(6):
        resources = definitions.resources
        with dg.build_sensor_context(persistent_instance, cursor, resources=resources) as context:
            tick_result = sensor.evaluate_tick(context)
        cursor = tick_result.cursor
        counts.append(tick_result.skip_message[-2])
    assert sorted(counts) == list("000111") and len(cursor.split()) == 2
    assert (
        set(persistent_instance.get_dynamic_partitions(sensors.REPORTED_PARTITIONS))
        == evaluation_ids
    )


def test_cli_evaluations_are_observed_once_and_not_materialized(server, persistent_instance):
    sensor = sensors.build_store_sensor([SMOKE], FakeClock())
    instance, cursor = persistent_instance, None

    def evaluate_sensor():
        nonlocal cursor
        definitions = defs()
        with dg.build_sensor_context(instance, cursor, resources=definitions.resources) as context:
            tick_result = sensor.evaluate_tick(context)
        cursor = tick_result.cursor
        observations = instance.fetch_observations(
            SMOKE.get_asset_key("score"), limit=99, ascending=True
        )
        return [r.asset_observation.metadata["evaluation"].value for r in observations.records]

    write_project({"files": write_evalsuite(server.url, make_echo_cases(2, failing=1))})
    dagster_id = get_metadata(launch_suite(instance), "score")["evaluation"]
    cli_id = cli("run", "suite.yaml", "--pass-threshold", "0", "--json").json["evaluation"]
    assert evaluate_sensor() == evaluate_sensor() == [cli_id]
    latest = instance.get_latest_materialization_event(
        SMOKE.get_asset_key("score")
    ).asset_materialization
    assert latest.metadata["verdict"].value == "failed"

    revision_id = cli("rescore", dagster_id, "--json").json["evaluation"]
    assert evaluate_sensor() == [cli_id, revision_id]
    assert instance.get_dynamic_partitions(get_partitions_name(SMOKE)) == [dagster_id, cli_id]

    assert evaluate_sensor() == [cli_id, revision_id] and cursor
    shutil.rmtree(Path(Store().location, Store().get(cli_id).prefix))
    evaluate_sensor()
    assert instance.get_dynamic_partitions(get_partitions_name(SMOKE)) == [dagster_id]
