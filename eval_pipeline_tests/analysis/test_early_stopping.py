import asyncio
from pathlib import Path

import pytest
from msgspec.structs import replace

from eval_pipeline import evaluate
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.stages import (
    aggregate_results,
    collect_responses,
    create_evaluations,
    finalize_evaluation,
    score_metrics,
)
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.runtime.event_loop import run_coroutine
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.echo_agent import (
    get_case_index,
    make_failing_handler,
    write_no_retry_config,
)
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.mark.parametrize(("failures", "verdict"), [(100, "passed"), (600, "failed")])
def test_tenth_of_the_calls_decides_the_verdict_even_if_failures_are_slow(
    server, failures, verdict
):
    async def handle_request(request):
        await asyncio.sleep(0.03 * (get_case_index(request) < failures))
        return request.query

    server.handler = handle_request
    path = write_evalsuite(server.url, make_echo_cases(2000, failing=failures))
    evaluated = evaluate(path, stop_early=True, seed=1)
    estimate = evaluated.details.estimate
    assert evaluated.verdict == verdict
    assert len(server.requests) == estimate.sampled <= 200
    assert estimate.interval.low <= 1 - failures / 2000 <= estimate.interval.high
    assert evaluated.score == evaluated.cases.passed / estimate.sampled
    assert evaluated.summary()["agents"] == {"helper": evaluated.score}
    statuses = evaluated.results.status.value_counts()
    assert (statuses["SKIPPED"], "ERROR" in statuses) == (2000 - estimate.sampled, False)


def test_output_marks_the_estimate_and_resume_runs_the_remaining_cases(server):
    path = write_evalsuite(server.url, make_echo_cases(100))
    result = cli("run", path, "--stop-early", "--seed", 7)
    assert result.code == 0
    assert result.out.startswith("PASSED  smoke  estimated score 1.0000")
    assert cli("list", "--json").json["purpose"] == "estimate"
    assert f"estimate from {len(server.requests)} of 100 cases (99% interval 0." in result.out
    assert cli("run", path, "--baseline", "last").code == 2
    resumed = cli("run", path, "--stop-early", "--resume", "--json").json
    assert (resumed["estimate"], resumed["cases"]["passed"]) == (None, 100)
    assert len(server.requests) == 100
    evaluate(path, stop_early=True)
    assert "passed, estimated 1.0000" in Path(evaluate(path).report).read_text()


def test_sample_is_random_unless_a_seed_is_set(server):
    path = write_evalsuite(server.url, make_echo_cases(100), passThreshold="0.3")

    def draw_sample(**options):
        server.requests.clear()
        return evaluate(path, stop_early=True, **options).details.estimate.seed, set(server.queries)

    seed, first = draw_sample()
    assert draw_sample()[1] != first
    assert draw_sample(seed=seed)[1] == first


def test_one_weak_agent_fails_the_suite_and_cases_are_drawn_with_all_their_repeats(server):
    server.handler = lambda request: (
        "no" if "Bad" in str(request.body) and get_case_index(request) % 2 else request.query
    )
    path = write_evalsuite(server.url, make_echo_cases(100), agents={"good": "Good", "bad": "Bad"})
    evaluated = evaluate(path, stop_early=True, repeat=2, seed=1)
    assert evaluated.verdict == "failed"
    assert "the score of bad is short" in evaluated.reason
    assert len(server.requests) == 4 * evaluated.details.estimate.sampled < 200
    assert evaluated.details.repeats[0].pass_all_k == 1


def test_unknown_cases_do_not_trigger_early_stopping(server):
    server.handler = make_failing_handler((), unreachable=range(0, 80, 4))
    path = write_evalsuite(server.url, make_echo_cases(80))
    evaluated = cli(
        "run", path, "--stop-early", "--seed", 1, "--json", *write_no_retry_config()
    ).json
    assert (evaluated["verdict"], evaluated["estimate"], len(server.requests)) == (
        "inconclusive",
        None,
        80,
    )

    server.handler = make_failing_handler(())
    assert evaluate(path, stop_early=True, resume=True).cases.passed == 80
    assert len(server.requests) == 100


def test_with_a_baseline_only_a_failure_stops_early(server):
    path = write_evalsuite(server.url, make_echo_cases(80), passThreshold="0.6")
    first = evaluate(path).evaluation
    server.handler = make_failing_handler(range(8))
    regressed = evaluate(path, stop_early=True, baseline=first, seed=1)
    assert (regressed.verdict, regressed.details.estimate) == ("failed", None)
    server.handler = make_failing_handler(range(75))
    broken = evaluate(path, stop_early=True, baseline=first, seed=1)
    assert (broken.verdict, broken.details.estimate.sampled) == ("failed", 12)


def test_timed_cases_are_sampled_and_run_separately(server):
    running, overlaps = set(), []

    async def handle_request(request):
        running.add(get_case_index(request))
        overlaps.append(set(running))
        await asyncio.sleep(0.005)
        running.remove(get_case_index(request))
        return request.query

    server.handler = handle_request
    cases = make_echo_cases(50, maxLatencyMs=60_000) + make_echo_cases(100)[50:]
    assert evaluate(write_evalsuite(server.url, cases), stop_early=True, seed=1).passed
    timed = [indexes for indexes in overlaps if min(indexes) < 50]
    assert 0 < len(timed) < 50
    assert all(max(indexes) < 50 and len(indexes) <= 4 for indexes in timed)


def test_scripted_cases_still_run_one_at_a_time(server):
    async def handle_request(request):
        await asyncio.sleep(0.005)
        return request.query

    server.handler = handle_request
    script = Path("setup.sh").absolute()
    script.write_text("#!/bin/sh\n")
    script.chmod(0o755)
    path = write_evalsuite(server.url, make_echo_cases(40), passThreshold="0.3")
    [suite] = load_suites(Inputs(files=[path], stop_early=True))
    cases = tuple(replace(case, setup_script=str(script)) for case in suite.cases)
    verdict = run_coroutine(
        run_evaluation(create_evaluations(Store(), [replace(suite, cases=cases)], "api")[0])
    ).verdict
    assert (verdict.outcome, len(server.requests), server.max_in_flight) == ("passed", 12, 1)


def test_early_stopping_works_with_separate_stage_steps(server):
    path = write_evalsuite(server.url, make_echo_cases(100))
    [suite] = load_suites(Inputs(files=[path], stop_early=True))
    id = create_evaluations(Store(), [suite], "dagster")[0].id
    run_coroutine(collect_responses(Store().find(id)))
    calls = len(server.requests)
    run_coroutine(collect_responses(Store().find(id)))  # a retry of the step
    run_coroutine(score_metrics(Store().find(id)))
    aggregate_results(Store().find(id))
    verdict = finalize_evaluation(Store().find(id)).verdict
    assert (verdict.outcome, verdict.estimate.sampled) == ("passed", calls)
    assert len(server.requests) == calls < 100


def test_early_stopping_reduces_judge_calls(server, make_judged_command):
    result = cli(*make_judged_command(100, lambda model, n: 0.0), "--stop-early", "--json")
    assert (result.json["verdict"], len(server.requests)) == ("failed", 12)
