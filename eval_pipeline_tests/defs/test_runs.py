import os
import signal
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pandas
import pytest

from eval_pipeline.definitions import defs
from eval_pipeline.defs.spec import STAGE_ORDER
from eval_pipeline.model import StoreError
from eval_pipeline.store import ChunkRecord, Store
from eval_pipeline_tests.defs.launching import (
    QUIET_RUN_CONFIG,
    SMOKE,
    add_run,
    block_first_query,
    get_failure_message,
    get_metadata,
    get_smoke_job,
    launch_suite,
    list_records,
    materialize_assets,
    write_project,
)
from eval_pipeline_tests.support.cli import cli, wait_until
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

CONTAINS = ["assert:contains"] * 2
EVERY_METRIC = "assert:contains", "assert:not_contains"
COMPARED = ["agent", "repeat", "case", "turn", "metric", "status", "score", "threshold", "reason"]


@pytest.fixture
def write_suite(server):
    """A function that rewrites the suite so that `failing` of its four cases fail."""

    def write_cases(failing=1, **options):
        cases = make_echo_cases(4, failing, expectNotContains=["sk-live"])
        return write_evalsuite(server.url, cases, **options)

    write_project({"files": write_cases()})
    return write_cases


def read_files(record):
    directory = Path(record.store_location, record.prefix)
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def execute_job(instance, parent=None, steps=None, **tags):
    reexecution = parent and dg.ReexecutionOptions(parent, steps)
    job = dg.reconstructable(get_smoke_job)
    with dg.execute_job(
        job, instance, QUIET_RUN_CONFIG, tags, reexecution_options=reexecution
    ) as result:
        return result


def test_one_run_gives_the_same_results_as_the_cli(write_suite, instance):
    result, cli_output = launch_suite(instance), cli("run", "suite.yaml", "--json").json
    score = get_metadata(result, "score")
    assert (score["verdict"], score["score"]) == (cli_output["verdict"], cli_output["score"])
    dagster_results, cli_results = (
        pandas.read_parquet(p) for p in (score["results_file"], cli_output["results"])
    )
    assert len(dagster_results) == 8 and dagster_results[COMPARED].equals(cli_results[COMPARED])

    [check] = result.get_asset_check_evaluations()
    assert not result.success and not check.passed
    assert (score["cases_passed"], score["cases_failed"], score["cases_unknown"]) == (3, 1, 0)
    assert score["agent_cost_usd"] == cli_output["cost_usd"] > 0
    assert score["score_low"] < 0.75 < score["score_high"] and score["latency_p95_s"] > 0
    assert [row.data["case"] for row in score["failing_cases"].records] == ["case-0"]
    assert "case-0" in score["summary"]
    assert get_metadata(result, "metric_scores", "assert:contains")["pass_rate"] == 0.75
    assert get_metadata(result, "metric_scores", "assert:not_contains")["pass_rate"] == 1


def test_a_run_that_names_no_partition_scores_every_metric(write_suite, instance):
    result = materialize_assets(instance, *STAGE_ORDER)
    assert get_metadata(result, "score")["score"] == 0.75
    assert get_metadata(result, "metric_scores", "assert:not_contains")["passed"] == 4


def test_table_with_a_python_agent_runs_from_another_directory(instance):
    Path("evals").mkdir()
    Path("evals/cases.csv").write_text("input,expect_contains\nhi,HI\nbye,no\n")
    Path("evals/agent.py").write_text("def answer(query):\n    return query.upper()\n")
    entry = {"files": "cases.csv", "agent": "agent.py:answer", "name": "sheet"}
    write_project(entry, path="evals/eval-pipeline.yaml")
    os.environ["EVAL_PIPELINE_PROJECT"] = "evals/eval-pipeline.yaml"
    spec = type(SMOKE)("sheet", ())
    assert get_metadata(launch_suite(instance, spec), "score", spec=spec)["score"] == 0.5


def test_the_store_may_be_on_s3(write_suite, instance, bucket):
    os.environ["EVAL_PIPELINE_STORE"] = bucket
    assert get_metadata(launch_suite(instance), "score")["report_file"].startswith(bucket)
    write_suite(failing=0)
    assert (
        get_metadata(materialize_assets(instance, "metric_scores", span=CONTAINS), "score")["score"]
        == 1
    )


def test_outage_is_inconclusive_and_only_unknown_cases_are_retried(write_suite, server, instance):
    write_suite(failing=0)
    server.handler = lambda seen: 401 if seen.query == "say 3" else seen.query
    write_project({"files": "suite.yaml", "concurrency": 1})
    first = launch_suite(instance)
    assert not first.success and not first.get_asset_check_evaluations()[0].passed
    assert get_metadata(first, "score")["verdict"] == "inconclusive"

    server.handler, server.requests = lambda seen: seen.query, []
    stages = "responses", "metric_scores", "judge_aggregate", "score"
    score = get_metadata(materialize_assets(instance, *stages, span=EVERY_METRIC), "score")
    assert (score["verdict"], server.queries) == ("passed", ["say 3"])
    assert score["revises"] == get_metadata(first, "score")["evaluation"]
    assert "nothing left to collect" in get_failure_message(
        materialize_assets(instance, *stages, span=EVERY_METRIC)
    )


def test_bad_input_fails_before_any_call_and_is_not_retried(write_suite, server, instance):
    loaded = defs()
    write_suite(passThreshold="high")
    result = launch_suite(instance, definitions=loaded)
    assert "suite.yaml:" in get_failure_message(result) and "passThreshold" in get_failure_message(
        result
    )
    assert instance.get_run_by_id(result.run_id).tags["dagster/max_retries"] == "0"
    assert not server.requests and not list_records()


def test_secrets_and_markup_reach_no_event(write_suite, server, instance):
    os.environ["EVAL_PIPELINE_API_KEY"] = key = "key-0123456789abcdef"
    unsafe_reply = f"![x](http://127.0.0.1:9/x) <script>1</script> sk-live-42 {key}"
    server.handler = lambda seen: {"error": unsafe_reply} if seen.query == "say 0" else unsafe_reply
    result = launch_suite(instance)
    events = "".join(map(dg.serialize_value, instance.all_logs(result.run_id)))
    assert "[masked]" in events and "sk-live" not in events and key not in events
    summary = get_metadata(result, "score")["summary"]
    assert "script" in summary and "<script>" not in summary and "![x]" not in summary


@pytest.mark.parametrize("downstream", [(), ("judge_aggregate", "score")])
def test_rerunning_a_metric_refreshes_the_score(write_suite, server, instance, downstream):
    launch_suite(instance)
    [first] = list_records()
    original_files, call_count = read_files(first), len(server.requests)
    write_suite(failing=0)
    result = materialize_assets(instance, "metric_scores", *downstream, span=CONTAINS)
    score = get_metadata(result, "score")
    assert (score["verdict"], score["evaluation"]) == ("passed", f"{first.id}-r002")
    assert result.get_asset_check_evaluations()[0].passed
    assert len(server.requests) == call_count and read_files(first) == original_files
    assert instance.get_run_by_id(result.run_id).tags["eval-pipeline/suite"] == "shop/smoke"


def test_verdict_rescored_with_cli_flags_is_not_reused(write_suite, instance):
    launch_suite(instance)
    assert cli("rescore", "last", "--pass-threshold", "0").code == 0
    assert get_metadata(materialize_assets(instance, "score"), "score")["verdict"] == "failed"
    assert (
        get_metadata(materialize_assets(instance, "metric_scores", span=CONTAINS), "score")[
            "threshold"
        ]
        == 0.85
    )


def test_a_metric_cannot_be_rerun_before_any_responses(write_suite, instance):
    result = materialize_assets(instance, "metric_scores", span=CONTAINS)
    assert "launch shop__smoke_job first" in get_failure_message(result)


def test_stages_may_be_launched_one_by_one(write_suite, server, instance):
    for stage in ("manifest", "responses", "metric_scores", "judge_aggregate", "score"):
        result = materialize_assets(
            instance, stage, span=CONTAINS if stage == "metric_scores" else None
        )
    assert get_metadata(result, "score")["score"] == 0.75
    assert len(list_records()) == 1 and len(server.requests) == 4


def test_rerun_does_not_use_an_active_runs_evaluation(write_suite, instance):
    finished_id = get_metadata(launch_suite(instance), "score")["evaluation"]
    active_id = get_metadata(materialize_assets(instance, "manifest", "responses"), "responses")[
        "evaluation"
    ]
    add_run(instance, tags={SMOKE.evaluation_tag: active_id})
    result = materialize_assets(instance, "metric_scores", span=CONTAINS)
    assert get_metadata(result, "score")["revises"] == finished_id

    tagged = materialize_assets(
        instance, "metric_scores", span=CONTAINS, tags={SMOKE.evaluation_tag: active_id}
    )
    assert "is still working on" in get_failure_message(tagged)
    assert not list(Store().get(active_id).get_chunk(0).work_log.iter_judgements())


def test_interleaved_backfills_use_separate_evaluations(write_suite, server, instance):
    scores = {}
    for backfill, reply in (("good", lambda seen: seen.query), ("bad", lambda seen: "no")):
        server.handler = reply
        materialize_assets(instance, "manifest", "responses", tags={"dagster/backfill": backfill})
    for backfill in ("good", "bad"):
        materialize_assets(
            instance, "metric_scores", span=EVERY_METRIC, tags={"dagster/backfill": backfill}
        )
    for backfill in ("good", "bad"):
        last = materialize_assets(
            instance, "judge_aggregate", "score", tags={"dagster/backfill": backfill}
        )
        scores[backfill] = get_metadata(last, "score")["score"]
    assert scores == {"good": 0.75, "bad": 0} and len(list_records()) == 2


def test_an_unexpected_error_shows_no_secret(write_suite, instance, monkeypatch):
    os.environ["EVAL_PIPELINE_API_KEY"] = key = "key-0123456789abcdef"

    def raise_with_secret(*arguments):
        raise RuntimeError(f"cannot use {key}")

    monkeypatch.setattr(ChunkRecord, "save_results", raise_with_secret)
    result = launch_suite(instance)
    assert "RuntimeError: cannot use" in get_failure_message(result)
    assert key not in "".join(map(dg.serialize_value, instance.all_logs(result.run_id)))


def test_re_executing_only_the_score_applies_the_current_suite(write_suite, persistent_instance):
    first = execute_job(persistent_instance)
    write_suite(failing=0)
    reexecution = execute_job(persistent_instance, first.run_id, [SMOKE.get_step_name("score")])
    assert get_metadata(reexecution, "score")["verdict"] == "passed"


def test_re_executing_a_successful_run_makes_a_new_evaluation(
    write_suite, server, persistent_instance
):
    first = execute_job(persistent_instance)
    tags = persistent_instance.get_run_by_id(first.run_id).tags
    reexecution = execute_job(persistent_instance, first.run_id, **tags)
    assert (
        get_metadata(reexecution, "score")["evaluation"]
        != get_metadata(first, "score")["evaluation"]
    )
    assert len(server.requests) == 8


def fail_once(monkeypatch, instance, owner, name):
    def raise_disk_full(*arguments):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raise_disk_full)
        failed = execute_job(instance)
    assert "the disk is full" in get_failure_message(failed)
    return failed.run_id


@pytest.mark.parametrize("steps", [None, ["shop__smoke__judge_aggregate*"]])
def test_re_executing_a_failed_run_resumes_it(
    write_suite, server, persistent_instance, monkeypatch, steps
):
    failed = fail_once(monkeypatch, persistent_instance, ChunkRecord, "save_results")
    assert get_metadata(execute_job(persistent_instance, failed, steps), "score")["score"] == 0.75
    assert len(list_records()) == 1 and len(server.requests) == 4


def test_a_failed_run_is_not_resumed_under_a_changed_suite(
    write_suite, persistent_instance, monkeypatch
):
    failed = fail_once(monkeypatch, persistent_instance, ChunkRecord, "save_results")
    write_suite(failing=0)
    assert get_metadata(execute_job(persistent_instance, failed), "score")["score"] == 1
    assert [bool(record.verdict) for record in list_records()] == [False, True]


def test_automatic_retry_reuses_a_failed_verdict(
    write_suite, server, persistent_instance, monkeypatch
):
    failed = fail_once(
        monkeypatch, persistent_instance, dg.DagsterInstance, "add_dynamic_partitions"
    )
    retried = execute_job(persistent_instance, failed, **{"dagster/retry_number": "1"})
    assert get_metadata(retried, "score")["verdict"] == "failed"
    assert len(list_records()) == 1 and len(server.requests) == 4


def test_terminated_run_keeps_finished_transcripts(write_suite, server, persistent_instance):
    write_project({"files": "suite.yaml", "concurrency": 1})
    received = block_first_query(server, "say 2")
    command = ["job", "execute", "-m", "eval_pipeline.definitions", "-j", SMOKE.job_name]
    with subprocess.Popen([sys.executable, "-m", "dagster", *command]) as worker:
        wait_until(lambda: received.is_set() or worker.poll() is not None, timeout_seconds=120)
        worker.send_signal(signal.SIGTERM)
        worker.wait(45)
    [run], [record] = persistent_instance.get_runs(), list_records()
    assert run.is_finished and not run.is_success
    assert (
        not record.verdict
        and record.get_chunk(0).work_log.count_transcripts() == 2
        and record.reports.read_file("report.html")
    )

    assert (
        get_metadata(execute_job(persistent_instance, run.run_id), "score")["evaluation"]
        == record.id
    )
    assert server.queries == ["say 0", "say 1", "say 2", "say 2", "say 3"]
