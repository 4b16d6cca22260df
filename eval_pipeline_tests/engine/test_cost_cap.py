import asyncio
import json
from decimal import Decimal
from pathlib import Path

import pandas
import pytest

from eval_pipeline import Reply, Usage, evaluate
from eval_pipeline.analysis.cost_estimate import estimate_cost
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
from eval_pipeline.model import (
    Agent,
    Case,
    Check,
    Controls,
    Endpoint,
    Judge,
    Panel,
    Price,
    Suite,
    Turn,
)
from eval_pipeline.model.case import Expected
from eval_pipeline.runtime.event_loop import run_coroutine
from eval_pipeline.store import Store
from eval_pipeline.transport.budget import Budget
from eval_pipeline.transport.errors import Stopped
from eval_pipeline_tests.judges import harness
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.server import make_openai_reply
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

# At a dollar for each token of reply, the stub's default reply costs $10.
PRICES = "eval_pipeline: {max_tokens: 20, prices: {%s: {input: 0, output: 1000000%s}}}"


@pytest.fixture
def write_prices():
    def write_config(model="gpt-4o-mini", max_tokens_per_call=None):
        limit = f", max_tokens_per_call: {max_tokens_per_call}" if max_tokens_per_call else ""
        Path("system.yaml").write_text(PRICES % (model, limit))
        return "--system-config", "system.yaml"

    return write_config


def test_cap_covers_concurrent_calls_and_resumes(server, write_prices):
    async def echo_after_delay(request):
        await asyncio.sleep(0.05)
        return request.query

    server.handler = echo_after_delay
    command = (
        "run",
        write_evalsuite(server.url, make_echo_cases(40)),
        *write_prices("gpt-4o-mini", 20),
        "--json",
    )
    first = cli(*command, "--max-cost", 200)
    assert (first.code, first.json["cost_usd"], len(server.requests)) == (3, 190, 19)
    assert "the cost cap was reached ($190.0000 of $200 is spent" in first.json["reason"]
    assert server.max_in_flight > 1

    assert cli(*command, "--max-cost", 200, "--resume").code == 3
    assert len(server.requests) == 19
    resumed = cli(*command, "--max-cost", 380, "--resume").json
    assert (resumed["verdict"], resumed["cases"]["passed"]) == ("inconclusive", 37)
    assert cli(*command, "--max-cost", 410, "--resume").code == 0
    assert len(server.requests) == 40


def test_earlier_uncapped_cost_counts_toward_the_cap_on_resume(server, write_prices):
    server.handler = lambda request: request.query if len(server.requests) <= 5 else 401
    command = (
        "run",
        write_evalsuite(server.url, make_echo_cases(20)),
        *write_prices(),
        "--concurrency",
        1,
    )
    cli(*command)
    server.handler = lambda request: request.query
    assert cli(*command, "--max-cost", 100, "--resume", "--json").json["cost_usd"] == 90


def test_timed_out_attempts_are_charged_but_503_responses_are_not(server, write_prices):
    command = "run", write_evalsuite(server.url, make_echo_cases(1)), *write_prices(), "--json"
    server.handler = lambda request: 503 if len(server.requests) == 1 else request.query
    assert cli(*command, "--max-cost", 20).code == 0

    server.handler = lambda request: asyncio.sleep(60)
    result = cli(*command, "--max-cost", 39, "--timeout", 0.05)
    assert "$20.0000 of $39 is spent" in result.json["reason"]


def test_calls_in_flight_when_a_run_is_killed_stay_counted(server, write_prices):
    server.handler = lambda request: asyncio.sleep(60)
    command = (
        "run",
        write_evalsuite(server.url, make_echo_cases(1)),
        *write_prices(),
        "--max-cost",
        30,
    )
    process = start_cli(*command)
    wait_until(lambda: list(Path(".eval-pipeline").glob("suites/*/*/*/spending/*.jsonl")))
    process.kill()
    process.communicate()
    assert "$20.0000 of $30 is spent" in cli(*command, "--resume", "--json").json["reason"]


def test_cap_applies_when_the_agent_exceeds_max_tokens(server, write_prices):
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 100}}
    server.handler = lambda request: make_openai_reply(request.query) | usage
    command = (
        "run",
        write_evalsuite(server.url, make_echo_cases(40)),
        *write_prices(),
        "--max-cost",
        550,
    )
    for resume in ([], ["--resume"], ["--resume"]):
        assert cli(*command, *resume, "--json").json["cost_usd"] == 400


def make_conversation_suite(server, check, turns, cap):
    conversation = tuple(Turn(f"t{n}", "hi", (check,), Expected(("hi",))) for n in range(turns))
    cases = tuple(Case(f"c{n}", conversation) for n in range(10))
    limit = {"max_tokens": 20}
    return Suite(
        "talks",
        cases,
        (Agent("a", "openai", Endpoint(server.url), model="gpt-4o-mini", settings=limit),),
        panel=Panel((Judge("j", "openai", "gpt-4o-mini", Endpoint(server.url), limit),)),
        prices={"gpt-4o-mini": Price(Decimal(0), Decimal(1_000_000))},
        controls=Controls(max_cost=Decimal(cap)),
    )


def test_budget_completes_started_conversations_first(server):
    suite = make_conversation_suite(server, Check("assert:answered"), turns=4, cap=170)
    assert (
        run_coroutine(
            run_evaluation(create_evaluations(Store(), [suite], "api")[0])
        ).verdict.cases.passed
        == 4
    )


def test_agents_and_judges_in_separate_steps_share_one_cap(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-test-key")
    server.handler = make_judge_handler(fallback=lambda request: f"reply {len(server.requests)}")
    suite = make_conversation_suite(server, Check("custom:answer_correctness"), turns=1, cap=150)
    id = create_evaluations(Store(), [suite], "dagster")[0].id
    run_coroutine(collect_responses(Store().find(id)))
    for _ in range(2):
        run_coroutine(score_metrics(Store().find(id)))
    aggregate_results(Store().find(id))
    verdict = finalize_evaluation(Store().find(id)).verdict
    assert (verdict.outcome, verdict.cases.passed, len(server.requests)) == ("inconclusive", 4, 14)
    assert "cost cap" in verdict.reason


def test_unpriced_agents_and_judges_are_refused_before_any_call(server, make_judged_command):
    path = write_evalsuite(server.url, make_echo_cases(1), route={"modelId": "home-made"})
    result = cli("run", path, "--max-cost", 1)
    assert (result.code, "agent helper: model home-made has no price" in result.err) == (2, True)
    result = cli(*make_judged_command(1, None, judges=["home-made"]), "--max-cost", 1)
    assert (result.code, "judge openai/home-made: model home-made has no" in result.err) == (
        2,
        True,
    )
    assert not server.requests


def test_a_function_is_priced_by_its_name_and_charged_for_what_it_reports(write_prices, caplog):
    Path("cases.csv").write_text("question,contains\n" + "".join(f"q{n},a\n" for n in range(20)))
    Path("bot.py").write_text(
        "from eval_pipeline import Reply, Usage\n"
        "def ask(question): return Reply('a', usage=Usage(0, 2000))"
    )
    command = "run", "cases.csv", "--agent", "bot.py:ask", "--max-cost", 11_000, "--json"
    [suite] = load_suites(Inputs(files=["cases.csv"], agent="bot.py:ask"))
    name = suite.agents[0].name
    assert f"by the name {name!r}" in cli(*command).err
    assert cli(*command, *write_prices(repr(name))).json["cases"]["passed"] == 4
    assert "allows one call at a time" in caplog.text


@pytest.mark.parametrize(("cheap_call_count", "tokens"), [(1, 50_000), (60, 15_000)])
def test_cost_increase_under_concurrency_does_not_exceed_the_cap(
    write_prices, cheap_call_count, tokens
):
    async def agent(question):
        await asyncio.sleep(0.01)
        return Reply("a", usage=Usage(0, 1 if int(question) < cheap_call_count else tokens))

    cases = pandas.DataFrame({"input": map(str, range(200)), "contains": "a"})
    name = load_suites(Inputs(frame=cases, agent=agent))[0].agents[0].name
    config = write_prices(repr(name))[1]
    evaluated = evaluate(cases, agent=agent, system_config=config, max_cost=200_000)
    output_tokens = evaluated.details.agent_spend.output_tokens
    assert evaluated.verdict == "inconclusive" and 100_000 < output_tokens <= 200_000


def test_annotation_sets_the_cap(server):
    path = write_evalsuite(
        server.url, make_echo_cases(2), annotations={"eval-pipeline/max-cost": "0"}
    )
    assert (evaluate(path).verdict, server.requests) == ("inconclusive", [])


def test_validate_estimates_calls_and_cost(server, write_prices, make_judged_command):
    arguments = (
        "validate",
        write_evalsuite(server.url, make_echo_cases(5)),
        *write_prices(),
        "--repeat",
        2,
    )
    estimate = cli(*arguments, "--json").json["estimate"]
    assert (estimate["agent_calls"], estimate["agents_usd_at_most"]) == (10, 200)
    assert "$100, which the run is likely to reach" in cli(*arguments, "--max-cost", 100).out
    table = make_judged_command(3, None, judges=["gpt-4o", "home-made"])[1:]
    assert "6 judgements" in (out := cli("validate", *table).out)
    assert "unknown: no price for home-made" in out
    assert not server.requests


def test_cancelled_and_rejected_calls_release_their_reservations():
    async def run_scenario():
        budget = Budget(Decimal(10))

        async def make_call(max_cost):
            async with budget.reserve_cost(Decimal(max_cost)):
                await asyncio.sleep(60)

        tasks = [asyncio.create_task(make_call(10)) for _ in range(2)]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with pytest.raises(Stopped):
            await make_call(11)
        async with budget.reserve_cost(Decimal(10), "another") as reservation:
            reservation.usd = Decimal(3)
        return budget.spent

    assert asyncio.run(run_scenario()) == 3


def test_failed_first_call_does_not_lift_the_concurrency_limit(server, write_prices):
    async def handle_request(request):
        await asyncio.sleep(0.02)
        usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 100}}
        return 400 if len(server.requests) == 1 else make_openai_reply(request.query) | usage

    server.handler = handle_request
    command = "run", write_evalsuite(server.url, make_echo_cases(40)), *write_prices(), "--json"
    assert cli(*command, "--max-cost", 550).json["cost_usd"] == 400


def test_judge_token_limit_shrinks_to_use_most_of_the_cap(server, make_judged_command):
    command = *make_judged_command(200, lambda model, n: 1.0), "--json"
    summary = cli(*command, "--max-cost", 0.05).json
    assert summary["verdict"] == "inconclusive"
    assert 0.04 < summary["cost_usd"] <= 0.05
    limits = [request.body["max_completion_tokens"] for request in server.requests]
    assert (limits[0], limits[-1] < 400) == (4096, True)
    assert cli(*command, "--max-cost", 1, "--resume").code == 0
    assert len(server.requests) == 200


def test_reply_truncated_by_the_cap_is_unknown_and_retried_on_resume(server, make_judged_command):
    command = *make_judged_command(3, lambda model, n: 1.0), "--json"
    healthy_handler, server.handler = (
        server.handler,
        lambda request: make_openai_reply("{", "gpt-4o", "length"),
    )
    summary = cli(*command, "--max-cost", 0.02).json
    assert (summary["verdict"], summary["cases"]["unknown"]) == ("inconclusive", 3)
    assert "the cost cap was reached" in summary["reason"]
    server.handler = healthy_handler
    assert cli(*command, "--max-cost", 1, "--resume").code == 0


def test_capped_run_reports_lower_bounds_and_the_resume_flag(server, write_prices):
    command = "run", write_evalsuite(server.url, make_echo_cases(4)), *write_prices(), "--repeat", 2
    result = cli(*command, "--max-cost", 40, "--output-dir", "out")
    assert "pass^2 at least 0." in result.out
    assert "--max-cost USD" in Path("out/summary.md").read_text()


@pytest.mark.parametrize("metric", harness.JUDGED_METRICS)
def test_cost_estimate_matches_the_requests_of_each_metric(server, metric):
    server.handler = make_judge_handler()
    case = harness.make_judged_case(metric)
    if metric == "deepeval:conversation_completeness":  # the stub returns three intentions
        case = Case("c", (*case.turns, harness.make_judged_turn(id="t3")), case.checks)
    dollar_per_token = Price(Decimal(1_000_000), Decimal(0))
    prices = dict.fromkeys(("gpt-4o-mini", "text-embedding-3-small"), dollar_per_token)
    record = harness.evaluate_cases([case], harness.make_stub_panel(server.url), prices=prices)
    expected = estimate_cost(record.suite)
    assert expected.judge_calls == len(server.requests)
    sent = sum(len(json.dumps(request.body)) for request in server.requests) / 4
    assert 0.55 < float(expected.usd) / sent < 1.5


def test_budget_completes_started_judgements_first(server):
    server.handler = make_judge_handler()
    prices = {"gpt-4o-mini": Price(Decimal("2.5"), Decimal(10))}
    cases, panel = (
        harness.make_judged_cases(60, "ragas:faithfulness"),
        harness.make_stub_panel(server.url),
    )
    record = harness.evaluate_cases(cases, panel, prices=prices, max_cost=Decimal("0.04"))
    scored = sum(result.status == "PASS" for result in record.get_chunk(0).results)
    assert scored > 10
    assert len(server.requests) <= 2 * scored + 2  # each takes two calls
