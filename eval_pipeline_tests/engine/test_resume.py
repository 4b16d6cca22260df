"""Resume keeps completed trials: it neither pays for them again nor retries failed ones."""

import asyncio
import json
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from eval_pipeline import InputError, StoreError, evaluate, load, rescore
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

pytestmark = pytest.mark.usefixtures("clock")

COMPARED_COLUMNS = ["agent", "case", "metric", "status", "score", "reason", "response"]


@pytest.fixture(params=["local", "s3"])
def store(request):
    return request.getfixturevalue("bucket") + "/store" if request.param == "s3" else "store"


def hang_after(server, count):
    async def handle_request(request):
        if len(server.requests) > count:
            await asyncio.sleep(120)
        return request.query

    server.handler = handle_request


def count_saved_transcripts(store):
    opened = Store(store)
    return opened.find("last").get_chunk(0).work_log.count_transcripts() if opened.list_ids() else 0


def test_a_killed_run_resumes_to_the_same_results(server, store):
    suite = write_evalsuite(server.url, make_echo_cases(200, failing=20))
    expected_results = evaluate(suite).results[COMPARED_COLUMNS]
    server.requests.clear()
    hang_after(server, 100)
    with start_cli("run", suite, "--store", store, "--concurrency", 8) as process:
        wait_until(lambda: len(server.requests) == 108 and count_saved_transcripts(store) == 100)
        process.kill()
    assert cli("list", "--store", store, "--json").json["verdict"] == "unfinished"

    server.handler = lambda request: request.query
    resumed = cli("run", suite, "--store", store, "--resume", "--json")
    assert resumed.code == 0 and len(server.requests) == 208
    assert (
        load(resumed.json["evaluation"], store=store)
        .results[COMPARED_COLUMNS]
        .equals(expected_results)
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_prints_the_resume_command(server, signal_number):
    suite = write_evalsuite(server.url, make_echo_cases(40))
    hang_after(server, 36)
    with start_cli("run", suite, "--concurrency", 2, "--json", "--exit-zero") as process:
        wait_until(lambda: len(server.requests) == 38)
        process.send_signal(signal_number)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (3, "")
    score = json.loads(Store().find("last").reports.read_file("score.json"))
    assert (score["passed"], score["passedCount"], score["unknownCount"]) == (False, 36, 4)

    server.handler = lambda request: request.query
    command = next(line.split() for line in err.splitlines() if "--resume" in line)
    assert cli(*command[1:]).json["score"] == 1
    assert len(server.requests) == 42


def test_resuming_a_finished_evaluation_retries_only_the_unknown_as_a_revision(server, store):
    faults = {"say 1": 500, "say 2": 400}
    server.handler = lambda request: faults.get(request.query, request.query)
    suite = write_evalsuite(server.url, make_echo_cases(5, failing=1), passThreshold="0.6")
    first = evaluate(suite, store=store)
    assert (first.verdict, first.cases.failed, first.cases.unknown) == ("inconclusive", 2, 1)

    faults.clear()
    server.requests.clear()
    second = evaluate(suite, store=store, resume=True)
    assert server.queries == ["say 1"] and second.verdict == "passed"
    assert second.evaluation == f"{first.evaluation}-r002"
    assert load(first.evaluation, store=store).details == first.details
    with pytest.raises(InputError, match=f"nothing to resume: evaluation {second.evaluation}"):
        evaluate(store=store, resume=first.evaluation)
    assert server.queries == ["say 1"]


def test_resume_never_repeats_an_old_pass(server):
    suite = write_evalsuite(server.url, make_echo_cases(1))
    assert cli("run", suite, "--resume").code == 2
    assert cli("run", suite).code == 0
    result = cli("run", suite, "--resume")
    assert result.code == 2 and "nothing to resume" in result.err


@pytest.mark.parametrize(
    "change",
    [{"cases": make_echo_cases(3)}, {"agents": {"helper": "New."}}, {"passThreshold": "0"}],
)
def test_a_changed_suite_is_not_resumed(server, change):
    server.handler = lambda request: 500
    evaluate(write_evalsuite(server.url, make_echo_cases(2)))
    with pytest.raises(InputError, match="changed since"):
        evaluate(write_evalsuite(server.url, **{"cases": make_echo_cases(2)} | change), resume=True)


def test_concurrent_evaluations_call_the_agent_and_store_results_separately(server):
    suite = write_evalsuite(server.url, make_echo_cases(30))
    processes = [start_cli("run", suite, "--json") for _ in range(2)]
    ids = {json.loads(process.communicate()[0])["evaluation"] for process in processes}
    assert set(Counter(server.queries).values()) == {2}
    assert [set(load(id).results.evaluation) for id in ids] == [{id} for id in ids]


def test_rescoring_applies_new_checks_with_no_agent_call(server, store):
    cases = make_echo_cases(4, failing=2)
    first = evaluate(write_evalsuite(server.url, cases), store=store)
    server.requests.clear()
    cases[0]["expectContains"] = ["say"]
    cases[1] = {"name": "case-1", "input": "a new question", "expectContains": ["say"]}
    second = rescore(first.evaluation, write_evalsuite(server.url, cases), store=store)
    assert list(second.results.status) == ["PASS", "ERROR", "PASS", "PASS"]
    assert second.details.collected_at == first.details.collected_at
    assert rescore(first.evaluation, store=store, pass_threshold="0.5").passed
    assert not server.requests and load(first.evaluation, store=store).score == 0.5


def test_store_outage_buffers_replies_and_pauses_calls(server, monkeypatch):
    from eval_pipeline.store.object_store import LocalObjectStore

    write, outage = LocalObjectStore.write, {}

    def fail_writes_during_outage(self, key, content):
        if "/work/" in key and time.monotonic() < outage.setdefault(
            "until", time.monotonic() + 1.5
        ):
            outage.setdefault("calls", []).append(len(server.requests))
            raise StoreError("No space left on device")
        write(self, key, content)

    async def respond_after_delay(request):
        await asyncio.sleep(0.02)
        return request.query

    monkeypatch.setattr(LocalObjectStore, "write", fail_writes_during_outage)
    server.handler = respond_after_delay
    evaluated = evaluate(write_evalsuite(server.url, make_echo_cases(60)), concurrency=1)
    assert outage["calls"][-1] - outage["calls"][0] <= 2
    assert (
        Store().find(evaluated.evaluation).get_chunk(0).work_log.count_transcripts()
        == len(server.requests)
        == 60
    )


def test_newer_or_damaged_store_gives_a_clear_error(server):
    evaluated = evaluate(write_evalsuite(server.url, make_echo_cases(1)))
    [verdict] = Path(".eval-pipeline").rglob("verdict.json")
    verdict.write_text("{")
    result = cli("show", evaluated.evaluation)
    assert result.code == 3 and f"{verdict} is damaged" in result.err
    Path(".eval-pipeline/format.json").write_text('{"version": 99}')
    assert "upgrade eval-pipeline" in cli("list").err


@pytest.mark.parametrize("name", ["..", "../../up", "a/b", "_", "日本語", "x" * 400])
def test_any_suite_name_stays_inside_the_store(server, name, tmp_path):
    evaluate(write_evalsuite(server.url, make_echo_cases(1)), name=name, store="deep/store")
    [suite_path] = tmp_path.rglob("suite.json")
    assert suite_path.parents[3] == tmp_path / "deep/store/suites"
    assert cli("list", "--store", "deep/store", "--suite", name, "--json").json["suite"] == name


def test_prune_keeps_newest_and_last_pass_and_requires_yes(server, store):
    ids = [
        evaluate(
            write_evalsuite(server.url, make_echo_cases(1, failing)), store=store, max_cost=1
        ).evaluation
        for failing in (0, 0, 1, 1)
    ]
    command = "prune", "--store", store, "--keep", 1, "--older-than"
    assert "2 evaluations would be" in cli(*command, 0).out
    assert "Deleted 0" in cli(*command, 1, "--yes").out
    assert Store(store).list_ids() == ids
    cli(*command, 0, "--yes")
    assert (
        Store(store).list_ids() == Store(store).list_suite_ids("shop", "smoke") == [ids[1], ids[3]]
    )
    assert load(ids[1], store=store).results.status[0] == "PASS"
