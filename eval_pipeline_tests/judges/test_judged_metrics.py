"""The prompt that each judged metric sends, and how it scores the judge's answer."""

import json
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest
from aiohttp import web
from msgspec.structs import replace

from eval_pipeline import Score, metric
from eval_pipeline.judges import fence_text
from eval_pipeline.judges.output_schema import get_output_schema
from eval_pipeline.judges.prompts import LIBRARY_SYSTEM_PROMPT
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Agent, Case, Check, Endpoint, Expected, Reply, ToolCall, Turn
from eval_pipeline_tests.judges.harness import (
    CORRECTNESS,
    CUSTOM_METRICS,
    GEVAL_OPTIONS,
    JUDGED_METRICS,
    QUERY,
    REFERENCE,
    RESPONSE,
    evaluate_case,
    evaluate_cases,
    make_judged_case,
    make_judged_cases,
    make_judged_turn,
    make_stub_judge,
    make_stub_panel,
)
from eval_pipeline_tests.support.judge import get_response_schema, make_judge_handler
from eval_pipeline_tests.support.server import make_openai_reply

PROPOSAL = "custom:proposal_evaluation_correctness"


def make_geval_check(**options):
    return Check("geval:useful", options=GEVAL_OPTIONS | options)


def make_live_agents(server):
    return (Agent("live", "openai", Endpoint(server.url, "agent")),)


def test_answer_correctness_fences_each_text(server):
    server.handler = make_judge_handler(0.75)
    result = evaluate_case(make_judged_case(Check(CORRECTNESS, 0.75)), make_stub_judge(server.url))
    assert (result.status, result.score) == ("PASS", 0.75)
    [prompt] = server.queries
    for name, text in {"query": QUERY, "reference": REFERENCE, "response": RESPONSE}.items():
        assert fence_text(name, text) in prompt


@pytest.mark.parametrize("id", [PROPOSAL, "custom:openshift_agentic_run_evaluation_correctness"])
def test_proposal_score_is_the_mean_of_rated_phases(server, id):
    answer = {"diagnosis": "0.6", "execution": 0.8, "verification": None, "average": 1}
    server.handler = lambda request: f"```json\n{json.dumps(answer)}\n```"
    expected = Expected(outcome="Fixed.", phase_outcomes={"analysis": "Out of memory."})
    reply = Reply("Report.", details={"proposal_phases": ["analysis", "execution"]})
    proposal = Case("p", (Turn("t", "Fix it.", (Check(id, 0.7),), expected, reply),))
    result = evaluate_case(proposal, make_stub_judge(server.url))
    assert (result.metric, result.status, result.score) == (id, "PASS", 0.7)
    assert fence_text("phases", "analysis, execution") in server.queries[0]
    assert fence_text("expected_analysis_outcome", "Out of memory.") in server.queries[0]


@pytest.mark.parametrize(
    "id",
    [CORRECTNESS, "ragas:response_relevancy", "geval:useful", "deepeval:knowledge_retention"],
)
def test_empty_response_fails_without_a_judge_call(server, id):
    tool_calls = [{"function": {"name": "look"}}]
    server.handler = make_judge_handler(
        fallback=lambda request: make_openai_reply(" ", tool_calls=tool_calls)
    )
    result = evaluate_case(
        make_judged_case(id), make_stub_panel(server.url), agents=make_live_agents(server)
    )
    assert (result.status, result.score) == ("FAIL", 0), result.reason
    assert {request.body["model"] for request in server.requests} == {"agent"}


def test_perfect_precision_reaches_a_threshold_of_one(server):
    server.handler = make_judge_handler()
    assert (
        evaluate_case(
            make_judged_case(Check("ragas:context_precision", 1.0)), make_stub_judge(server.url)
        ).score
        == 1
    )


def test_ragas_reasons_name_what_is_unsupported(server):
    server.handler = make_judge_handler(0)
    result = evaluate_case(make_judged_case("ragas:faithfulness"), make_stub_judge(server.url))
    assert result.reason.startswith("the contexts support 0 of 3 statements\nstub stat")


def test_knowledge_retention_needs_two_turns(server):
    single_turn_case = Case("c", (make_judged_turn(),), (Check("deepeval:knowledge_retention"),))
    result = evaluate_case(single_turn_case, make_stub_judge(server.url))
    assert result.status == "ERROR" and "two or more turns" in result.reason


def test_geval_derives_its_steps_once_and_scores_each_case_separately(server):
    def get_score(request):
        return next((n / 10 for n in range(10) if f"{n}?" in request.query), 0)

    server.handler = make_judge_handler(get_score)
    record = evaluate_cases(
        make_judged_cases(40, make_geval_check(evaluation_steps=None)), make_stub_judge(server.url)
    )
    assert [result.score for result in record.get_chunk(0).results] == [
        n % 10 / 10 for n in range(40)
    ]
    assert len(server.requests) == 41
    assert sum(result.usage.input for result in record.get_chunk(0).results) == 4100


def test_geval_reads_guidance_from_the_file_and_retrieval_from_the_agent_only(server):
    server.handler = make_judge_handler(fallback=lambda request: "An answer.")

    def evaluate_with_parameter(name):
        guided = make_judged_case(
            make_geval_check(evaluation_params=["response", name]), contexts=("Be strict.",)
        )
        return evaluate_case(guided, make_stub_judge(server.url), agents=make_live_agents(server))

    assert (
        evaluate_with_parameter("contexts").status == "PASS" and "Be strict." in server.queries[-1]
    )
    assert evaluate_with_parameter("retrieval_context").reason.endswith("needs contexts")


def test_geval_reports_missing_contexts(server):
    bare = make_judged_case(make_geval_check(evaluation_params=["contexts"]), contexts=None)
    assert evaluate_case(bare, make_stub_judge(server.url)).reason.endswith("needs contexts")


def test_geval_prompt_includes_tool_calls(server):
    server.handler = make_judge_handler()
    calls = ((ToolCall("get_pods", {"namespace": "shop"}),),)
    first = make_judged_turn(
        make_geval_check(evaluation_params=["tool_calls", "expected_tools"]), tool_calls=calls
    )
    first = replace(first, expected=Expected(tool_calls=(((ToolCall("get_nodes"),),),)))
    assert evaluate_case(Case("c", (first,)), make_stub_judge(server.url)).status == "PASS"
    assert all(word in server.queries[0] for word in ("get_pods", "shop", "get_nodes"))


@pytest.mark.parametrize("id", ["geval:useful", "deepeval:conversation_relevancy"])
def test_an_image_marker_in_a_reply_stays_text(server, id):
    server.handler = make_judge_handler()
    text = "[DEEPEVAL:IMAGE:picture.png] {{ 7 * 7 }}"
    assert (
        evaluate_case(make_judged_case(id, response=text), make_stub_judge(server.url)).status
        == "PASS"
    )
    assert text in server.queries[0]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"criteria": " "}, "`criteria` must say"),
        ({"evaluation_params": ["respons"]}, "did you mean 'response'?"),
        ({"evaluation_params": "query"}, "must be a list"),
        ({"evaluation_params": ["expected_response"]}, "needs expected_response"),
        ({"evaluation_steps": "Read it."}, "must be a list of texts"),
        ({"rubrics": [{"score_range": [0, 11], "expected_outcome": "x"}]}, "from 0 to 10"),
        ({"rubrics": [{"score_range": [0, 10]}]}, "must be text"),
        ({"rubrics": [{"score_range": [5, 5], "expected_outcome": "x"}]}, "more than one score"),
        (
            {"rubrics": [{"score_range": r, "expected_outcome": "x"} for r in ([5, 9], [0, 5])]},
            "[0, 5] and [5, 9] overlap",
        ),
    ],
)
def test_bad_geval_options_are_named_before_any_call(options, expected_error):
    [error] = validate_check(
        make_geval_check(**options), make_judged_turn(references=()), live=False
    )
    assert expected_error in error


def test_user_defined_judged_metrics(server):
    @dataclass
    class Tone:
        why: str
        tone: Literal["polite", "rude"]

    @metric("mine:polite", judged=True)
    async def score_politeness(sample):
        answer = await sample.judge.ask("Name the tone.", Tone, response=sample.response)
        return Score(answer.tone == "polite", answer.why)

    @metric("mine:brief", judged=True)
    async def score_brevity(sample):
        return await sample.judge.grade("Is it brief?", response=sample.response)

    server.handler = make_judge_handler(0.6)
    record = evaluate_cases(
        [make_judged_case("mine:polite"), make_judged_case("mine:brief")],
        make_stub_judge(server.url),
    )
    assert [(r.score, r.reason) for r in record.get_chunk(0).results] == [
        (1, "stub why"),
        (0.6, "stub reason"),
    ]


def test_geval_steps_are_reused_with_their_judgements(server):
    def handle_request(request):
        if "steps" in get_response_schema(request)["properties"]:
            return json.dumps({"steps": [f"Derived by call {len(server.requests)}."]})
        return make_judge_handler()(request)

    server.handler = handle_request
    three_cases = make_judged_cases(3, make_geval_check(evaluation_steps=None))
    for count, calls in (2, 3), (2, 3), (3, 4):
        evaluate_cases(three_cases[:count], make_stub_judge(server.url))
        assert len(server.requests) == calls
    assert "Derived by call 1." in server.queries[-1]
    evaluate_cases(three_cases, make_stub_judge(server.url), reuse_judgements=False)
    assert "Derived by call 5." in server.queries[-1]


@pytest.mark.parametrize("id", JUDGED_METRICS)
def test_library_metrics_send_the_injection_guard_system_prompt(server, id):
    server.handler = make_judge_handler()
    assert evaluate_case(make_judged_case(id), make_stub_panel(server.url)).status == "PASS"
    system_messages = (
        [] if id in CUSTOM_METRICS else [{"role": "system", "content": LIBRARY_SYSTEM_PROMPT}]
    )
    assert all(
        request.body["messages"][:-1] == system_messages
        for request in server.requests
        if get_response_schema(request)
    )


@pytest.mark.parametrize("error_message", ["System role not supported", "bad request"])
def test_system_message_is_dropped_when_the_model_rejects_it(server, error_message):
    def handle_request(request):
        if len(request.body["messages"]) > 1:
            return web.json_response({"error": error_message}, status=400)
        return '{"rating": 2}'

    server.handler = handle_request
    assert (
        evaluate_case(
            make_judged_case("ragas:context_relevance"), make_stub_judge(server.url)
        ).score
        == 1
    )


def test_user_schema_is_converted_for_strict_mode():
    @dataclass
    class Tone:
        tone: Literal["polite", "rude"]

    class Outer(pydantic.BaseModel):
        inner: Tone = pydantic.Field(description="The tone.")

    assert get_output_schema(Tone).strict_schema["properties"]["tone"]["type"] == "string"
    assert get_output_schema(Outer).strict_schema["properties"]["inner"] == {"$ref": "#/$defs/Tone"}
