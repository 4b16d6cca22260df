"""A resume never passes on an old verdict, or on old replies of an agent that is now broken."""

import re
from compression import zstd
from pathlib import Path

import pytest

from eval_pipeline import InputError, evaluate
from eval_pipeline.engine import freshness
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

pytestmark = pytest.mark.usefixtures("clock")

BROKEN_AGENTS = {"wrong": lambda request: "wrong", "down": lambda request: 401}


def fail_queries(server, *queries):
    server.handler = lambda request: 500 if request.query in queries else request.query


def backdate_replies():
    for segment in Path(".eval-pipeline").rglob("work/*.jsonl.zst"):
        rows = re.sub(
            r'"started_at":"\d{4}-\d\d-\d\d',
            '"started_at":"2020-01-01',
            zstd.decompress(segment.read_bytes()).decode(),
        )
        segment.write_bytes(zstd.compress(rows.encode()))


def remove_verdict():
    [verdict] = Path(".eval-pipeline").rglob("verdict.json")
    verdict.unlink()


@pytest.mark.parametrize("agent", BROKEN_AGENTS)
@pytest.mark.parametrize("form", ["bare", "last", "id"])
def test_pass_with_an_unknown_case_is_not_repeated_for_a_broken_agent(server, agent, form):
    suite = write_evalsuite(server.url, make_echo_cases(10))
    fail_queries(server, "say 9")
    first = evaluate(suite)
    assert first.passed
    server.handler = BROKEN_AGENTS[agent]
    argument = {"bare": [], "last": ["last"], "id": [first.evaluation]}[form]
    for _ in range(3):
        result = cli("run", suite, "--resume", *argument)
        assert result.code == 3 and freshness.STALE_REPLIES in result.out
    assert not evaluate(suite, resume=argument[0] if argument else True)


def test_permanently_unknown_case_does_not_repeat_a_pass(server):
    suite = write_evalsuite(server.url, make_echo_cases(10))
    fail_queries(server, "say 9")
    assert [cli("run", suite, *flags).code for flags in ([], ["--resume"], ["--resume"])] == [
        0,
        3,
        3,
    ]


def test_healthy_agent_receives_only_the_unknown_case_and_passes_once(server):
    suite = write_evalsuite(server.url, make_echo_cases(10))
    fail_queries(server, "say 9")
    first = evaluate(suite)
    fail_queries(server)
    server.requests.clear()
    assert evaluate(suite, resume=True).score == 1
    assert server.queries == ["say 9"]
    for resume in (True, "last", first.evaluation):
        with pytest.raises(InputError, match="nothing to resume"):
            evaluate(suite, resume=resume)


@pytest.mark.parametrize("agent", BROKEN_AGENTS)
def test_unfinished_run_is_not_completed_into_a_pass_by_a_broken_agent(server, agent):
    suite = write_evalsuite(server.url, make_echo_cases(40))
    fail_queries(server, "say 38", "say 39")
    evaluate(suite)
    remove_verdict()
    server.handler = BROKEN_AGENTS[agent]
    result = evaluate(suite, resume=True)
    assert (result.verdict, result.cases.passed) == ("inconclusive", 38)
    assert "now passes 0 of 10" in result.details.reason
    fail_queries(server)
    assert evaluate(suite, resume=True).passed


def test_failure_of_a_remaining_case_does_not_block_a_healthy_agent(server):
    suite = write_evalsuite(server.url, make_echo_cases(40, failing=1))
    fail_queries(server, "say 0")
    evaluate(suite)
    remove_verdict()
    fail_queries(server)
    server.requests.clear()
    result = evaluate(suite, resume=True)
    assert (result.verdict, result.cases.failed) == ("passed", 1)
    assert len(server.requests) == 1 + freshness.SAMPLE_SIZE


def test_old_replies_are_verified_although_no_case_is_left(server):
    suite = write_evalsuite(server.url, make_echo_cases(20))
    evaluate(suite)
    backdate_replies()
    remove_verdict()
    server.handler = BROKEN_AGENTS["wrong"]
    assert evaluate(suite, resume=True).verdict == "inconclusive"


@pytest.mark.parametrize(("reply", "expected_code"), [("say 0", 0), ("wrong", 3)])
def test_complete_suite_of_a_project_is_verified(server, reply, expected_code):
    cases = make_echo_cases(2)
    complete = write_evalsuite(server.url, cases[:1], name="complete", path="a.yaml")
    partial = write_evalsuite(server.url, cases[1:], name="partial", path="b.yaml")
    Path("eval-pipeline.yaml").write_text(f"suites: [{{files: {complete}}}, {{files: {partial}}}]")
    fail_queries(server, "say 1")
    assert cli("run").code == 3
    server.handler = lambda request: reply if request.query == "say 0" else request.query
    assert cli("run", "--resume").code == expected_code
    assert len(Store().list_ids()) == 4
    assert cli("run", "--resume").code == (expected_code or 2)


def test_rescore_does_not_pass_replies_that_a_resume_found_stale(server):
    suite = write_evalsuite(server.url, make_echo_cases(10))
    server.handler = lambda request: 401 if request.query == "say 9" else request.query
    original = evaluate(suite, concurrency=1)
    server.handler = lambda request: "wrong"
    assert evaluate(suite, resume=True).details.has_stale_replies
    for _ in range(2):  # the second is a rescore of a rescore
        result = cli("rescore", "last")
        assert result.code == 3 and freshness.STALE_REPLIES in result.out
    assert cli("rescore", original.evaluation).code == 0
