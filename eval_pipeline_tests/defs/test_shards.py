"""Sharded suites, on the multiprocess executor."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest

from eval_pipeline.definitions import defs
from eval_pipeline.defs.factory import build_suite_definitions
from eval_pipeline.defs.files import FileSource, scan_project
from eval_pipeline.defs.runs import has_failed_check
from eval_pipeline.defs.shard_graph import MAX_SHARD_ATTEMPTS
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.engine.cost_ledger import open_ledger
from eval_pipeline.formats import chunking
from eval_pipeline.formats.project import PROJECT_FILE, read_project
from eval_pipeline_tests.defs.launching import (
    get_metadata,
    launch_suite,
    list_records,
    materialize_assets,
    write_project,
)
from eval_pipeline_tests.exports.helpers import query_sqlite

SPEC = SuiteSpec("smoke", ())
CASE_COUNT = 8

# The agent runs in a child of the step's process. `kills` holds the number of remaining kills.
AGENT = """
import os, pathlib, signal

def answer(question):
    with open("calls", "a") as calls:
        print(question, file=calls)
    kills = pathlib.Path("kills")
    if question == "say 7" and int(kills.read_text()):
        kills.write_text(str(int(kills.read_text()) - 1))
        os.kill(os.getppid(), signal.SIGKILL)
        os._exit(1)
    return question
"""


def write_suite(kill_count=0, **settings):
    rows = (f"case-{n},say {n},say {n},secret\n" for n in range(CASE_COUNT))
    Path("cases.csv").write_text("id,input,contains,not_contains\n" + "".join(rows))
    Path("agent.py").write_text(AGENT)
    Path("kills").write_text(str(kill_count))
    write_project({"name": "smoke", "files": "cases.csv", "agent": "agent.py:answer", **settings})


def run_dagster(instance, *arguments):
    """Run Dagster's CLI, and return the status of the run and its step keys by event type."""
    command = [sys.executable, "-m", "dagster", *arguments, "-m", "eval_pipeline.definitions"]
    environment = os.environ | {"DAGSTER_HOME": instance.root_directory}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    [run] = instance.get_runs(limit=1)
    assert run.is_success == (process.returncode == 0), process.stderr
    step_keys = collections.defaultdict(list)
    for entry in instance.all_logs(run.run_id):
        if entry.is_dagster_event:
            step_keys[entry.dagster_event.event_type_value].append(entry.step_key)
    return run, step_keys


def describe_assets(spec):
    graph = build_suite_definitions([spec], FileSource(list, {})).resolve_asset_graph()
    return {
        node.key: (
            node.parent_keys,
            node.partitions_def,
            node.backfill_policy,
            node.group_name,
            node.description,
            node.check_keys,
        )
        for node in graph.asset_nodes
    }


def test_sharding_keeps_asset_keys_partitions_and_lineage():
    metrics = "assert:contains", "assert:equals"
    sharded_assets = describe_assets(SuiteSpec("smoke", metrics, is_sharded=True))
    assert sharded_assets == describe_assets(SuiteSpec("smoke", metrics))


def test_small_suite_has_no_shard_step():
    write_suite()
    job = defs().resolve_job_def(SPEC.job_name)
    assert job.executor_def is dg.in_process_executor
    assert len(list(job.graph.iterate_op_defs())) == 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, True), ({"shards": 1}, False), ({"stop_early": True}, False)],
)
def test_large_suite_is_sharded_by_default(settings, expected, monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 2)
    write_suite(**settings)
    [(spec, _)] = scan_project(lambda: read_project(Path(PROJECT_FILE))).suites
    assert spec.is_sharded == expected


def test_in_process_run_has_no_shard_step_and_edited_case_is_rescored(instance):
    write_suite(shards=2)
    result = launch_suite(instance, SPEC)
    assert get_metadata(result, "score", spec=SPEC)["cases_passed"] == CASE_COUNT
    step_keys = [event.step_key for event in result.get_step_success_events()]
    assert "smoke__responses.merge" in step_keys and "shard[" not in str(step_keys)

    # The stored cases are chunked, and those of the file are not.
    assert materialize_assets(instance, "score", spec=SPEC).success
    assert len(list_records()) == 1
    Path("cases.csv").write_text(Path("cases.csv").read_text().replace("7,secret", "7,say"))
    materialize_assets(instance, "score", spec=SPEC)
    assert [record.verdict.cases.failed for record in list_records()] == [0, 1]


def test_killed_shard_is_retried_alone_and_metric_is_rescored_in_shards(persistent_instance):
    Path("system.yaml").write_text(
        "eval_pipeline: {prices: {answer: {input: 1, output: 1, max_tokens_per_call: 10000}}}"
    )
    write_suite(kill_count=1, shards=2, system_config="system.yaml", max_cost=1)
    run, step_keys = run_dagster(persistent_instance, "job", "execute", "-j", SPEC.job_name)
    assert run.is_success
    assert step_keys["STEP_RESTARTED"] == ["smoke__responses.shard[2_of_2]"]
    calls = collections.Counter(Path("calls").read_text().splitlines())
    assert [calls[f"say {n}"] for n in (0, 1, 2, 3, 7)] == [1, 1, 1, 1, 2]
    entries = open_ledger(list_records()[0]).read()
    assert {entry.lease[-2:] for entry in entries if entry.lease} == {"/0", "/1"}

    selection = "--select", "smoke/metric_scores", "--partition", "assert:contains"
    run, step_keys = run_dagster(persistent_instance, "asset", "materialize", *selection)
    assert run.is_success and len(step_keys["STEP_WORKER_STARTED"]) == 4
    assert "smoke__metric_scores.shard[2_of_2]" in step_keys["STEP_SUCCESS"]
    original, revision = list_records()
    assert revision.evaluation.revises == original.id
    assert revision.verdict.cases == original.verdict.cases and revision.verdict.outcome == "passed"
    assert len(Path("calls").read_text().splitlines()) == calls.total()
    key = SPEC.get_asset_key("metric_scores")
    [record] = persistent_instance.fetch_materializations(key, limit=1).records
    assert record.partition_key == "assert:contains"
    assert record.asset_materialization.metadata["evaluation"].value == revision.id
    assert record.asset_materialization.metadata["passed"].value == CASE_COUNT


def test_shard_that_never_finishes_gives_inconclusive_with_reports(persistent_instance):
    write_suite(kill_count=MAX_SHARD_ATTEMPTS + 1, shards=2)
    run, step_keys = run_dagster(persistent_instance, "job", "execute", "-j", SPEC.job_name)
    assert has_failed_check(run, SPEC) and step_keys["STEP_FAILURE"] == ["smoke__score"]
    assert Path("calls").read_text().count("say 7") == MAX_SHARD_ATTEMPTS
    [record] = list_records()
    assert record.verdict.outcome == "inconclusive" and record.verdict.cases.passed >= 4
    assert record.reports.read_file("report.html")


# The last case is answered correctly only after an earlier case's rows have been exported.
WAITING_AGENT = """
import contextlib, sqlite3, time

def answer(question):
    if question != "say 7":
        return question
    for _ in range(600):
        with contextlib.suppress(sqlite3.Error):
            if sqlite3.connect("results.db").execute("select 1 from evaluation_results").fetchone():
                return question
        time.sleep(0.1)
    return "no rows"
"""


def test_shards_export_rows_while_running_without_duplicates(persistent_instance):
    Path("system.yaml").write_text("storage: [{type: sqlite, database: results.db}]")
    write_suite(shards=2, system_config="system.yaml")
    Path("agent.py").write_text(WAITING_AGENT)
    _, step_keys = run_dagster(persistent_instance, "job", "execute", "-j", SPEC.job_name)
    assert sum("shard[" in key for key in step_keys["STEP_SUCCESS"]) >= 2
    assert [row["result"] for row in query_sqlite()] == ["PASS"] * 2 * CASE_COUNT
