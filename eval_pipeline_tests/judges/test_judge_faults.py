"""Every judge failure gives an ERROR result and an unknown case."""

import asyncio
import json

import pytest
from aiohttp import web

from eval_pipeline.engine.stages import finalize_evaluation
from eval_pipeline.model import Usage
from eval_pipeline_tests.judges.harness import (
    CORRECTNESS,
    JUDGED_METRICS,
    evaluate_case,
    evaluate_cases,
    make_judged_case,
    make_judged_cases,
    make_stub_judge,
    make_stub_panel,
)
from eval_pipeline_tests.support.judge import (
    generate_instance,
    get_response_schema,
    make_embeddings_reply,
    make_judge_handler,
)
from eval_pipeline_tests.support.server import StubServer, make_openai_reply

SCORE_FIELDS = {"score", "verdict", "attributed", "noncommittal", "rating", "diagnosis"}


def make_perfect_answer(request):
    return generate_instance(get_response_schema(request), lambda: 1.0)


def make_corrupt_score_handler(replacement):
    """Return a handler that sets every score field to `replacement`; `...` omits the field."""

    def corrupt_scores(value):
        if isinstance(value, list):
            return [corrupt_scores(item) for item in value]
        if not isinstance(value, dict):
            return value
        corrupted = {
            key: replacement if key in SCORE_FIELDS else corrupt_scores(item)
            for key, item in value.items()
        }
        return {key: item for key, item in corrupted.items() if item is not ...}

    return lambda request: json.dumps(corrupt_scores(make_perfect_answer(request)))


FAULTS = {
    "fails": lambda request: 500,
    "rejects the request": lambda request: 400,
    "returns prose": lambda request: "Well, 1. it is a 10/10 for me, yes, 1.0 out of 1. Error 42.",
    "returns empty text": lambda request: "",
    "omits the score": make_corrupt_score_handler(...),
    "gives NaN": make_corrupt_score_handler(float("nan")),
    "gives NaN as text": make_corrupt_score_handler("NaN"),
    "gives infinity": make_corrupt_score_handler(float("inf")),
    "goes over the range": make_corrupt_score_handler(11),
    "goes under the range": make_corrupt_score_handler(-1),
    "is truncated": lambda request: make_openai_reply(
        json.dumps(make_perfect_answer(request)), finish="length"
    ),
    "is truncated silently": lambda request: json.dumps(make_perfect_answer(request))[:-1],
    "is filtered": lambda request: make_openai_reply(
        json.dumps(make_perfect_answer(request)), finish="content_filter"
    ),
    "sends a web page": lambda request: web.Response(text="<html>score: 1</html>"),
}


def wrap_chat_handler(handle_request):
    return lambda request: (
        make_judge_handler()(request)
        if request.path.endswith("/embeddings")
        else handle_request(request)
    )


def test_healthy_judge_passes_every_metric(server):
    server.handler = make_judge_handler()
    record = evaluate_cases(map(make_judged_case, JUDGED_METRICS), make_stub_panel(server.url))
    assert [result.status for result in record.get_chunk(0).results] == ["PASS"] * len(
        JUDGED_METRICS
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_judge_fault_gives_error_for_every_metric(server, fault):
    server.handler = wrap_chat_handler(FAULTS[fault])
    for metric in JUDGED_METRICS:  # separate runs, so an open circuit hides no metric
        result = evaluate_case(make_judged_case(metric), make_stub_panel(server.url))
        assert (result.status, result.score, result.unusable_reply) == ("ERROR", None, False), (
            metric
        )


def test_unreachable_judge_gives_an_inconclusive_verdict():
    with StubServer() as stopped_server:
        panel = make_stub_panel(stopped_server.url)
    record = evaluate_cases(
        [*map(make_judged_case, JUDGED_METRICS), make_judged_case("assert:answered")], panel
    )
    verdict = finalize_evaluation(record).verdict
    assert verdict.outcome == "inconclusive"
    assert (verdict.cases.passed, verdict.cases.failed) == (1, 0)


@pytest.mark.parametrize("metric", [m for m in JUDGED_METRICS if not m.startswith("custom:")])
def test_any_failed_call_of_a_metric_gives_error(server, metric):
    server.handler = make_judge_handler()
    evaluate_case(make_judged_case(metric), make_stub_panel(server.url))
    for failing_call in range(1, len(server.requests) + 1):
        server.requests.clear()
        server.handler = lambda request, n=failing_call: (
            500 if len(server.requests) == n else make_judge_handler()(request)
        )
        result = evaluate_case(
            make_judged_case(metric), make_stub_panel(server.url), reuse_judgements=False
        )
        assert result.status == "ERROR" and "HTTP 500" in result.reason


@pytest.mark.parametrize(
    ("metric", "answer"),
    [
        ("ragas:faithfulness", {"statements": []}),
        ("ragas:context_recall", {"classifications": []}),
        ("ragas:response_relevancy", {"question": "", "noncommittal": 0}),
        ("deepeval:conversation_completeness", {"intentions": [], "reason": "All done."}),
        ("custom:intent_eval", {"reason": "Nearly.", "score": 0.9}),
        (CORRECTNESS, {"reason": "Yes.", "score": True}),
        (CORRECTNESS, {"reason": "Unsure.", "score": None}),
        (
            "custom:proposal_evaluation_correctness",
            {"diagnosis": None, "execution": None, "verification": None, "average": 1},
        ),
    ],
)
def test_empty_or_invalid_answer_gives_error(server, metric, answer):
    server.handler = wrap_chat_handler(lambda request: json.dumps(answer))
    assert evaluate_case(make_judged_case(metric), make_stub_panel(server.url)).status == "ERROR"


def test_faithfulness_requires_a_verdict_for_every_statement(server):
    def handle_request(request):
        statements = make_perfect_answer(request)["statements"]
        return json.dumps({"statements": statements[: 3 if len(server.requests) == 1 else 1]})

    server.handler = handle_request
    result = evaluate_case(make_judged_case("ragas:faithfulness"), make_stub_judge(server.url))
    assert result.status == "ERROR" and "only 1 of 3 statements" in result.reason


@pytest.mark.parametrize("vector", [[0.0, 0.0], [float("nan"), 1.0], []])
def test_unusable_embeddings_give_error(server, vector):
    def handle_request(request):
        if not request.path.endswith("/embeddings"):
            return make_judge_handler()(request)
        reply = make_embeddings_reply(request.body["input"])
        return reply | {"data": [row | {"embedding": vector} for row in reply["data"]]}

    server.handler = handle_request
    assert (
        evaluate_case(
            make_judged_case("ragas:response_relevancy"), make_stub_panel(server.url)
        ).status
        == "ERROR"
    )


def test_unusable_answer_is_retried_and_all_usage_is_counted(server):
    server.handler = lambda request: (
        make_judge_handler(0.9)(request) if len(server.requests) == 3 else "Hmm."
    )
    result = evaluate_case(make_judged_case(), make_stub_judge(server.url, retries=3))
    assert (result.score, result.usage) == (0.9, Usage(300, 30))
    assert "could not be used" in server.queries[1]

    server.handler = lambda request: "Hmm."
    result = evaluate_case(
        make_judged_case(query="Another?"), make_stub_judge(server.url, retries=3)
    )
    assert (result.status, result.usage) == ("ERROR", Usage(300, 30))
    assert "Hmm." in result.reason and result.cost > 0


def test_calls_in_flight_after_a_failed_judgement_are_counted(server):
    async def handle_request(request):
        if len(server.requests) == 1:
            return 500
        await asyncio.sleep(0.2)
        return make_judge_handler()(request)

    server.handler = handle_request
    result = evaluate_case(
        make_judged_case("deepeval:conversation_relevancy"), make_stub_judge(server.url)
    )
    assert (result.status, result.usage) == ("ERROR", Usage(100, 10))


def test_repeated_truncation_opens_the_circuit_and_names_the_limit(server, caplog):
    server.handler = FAULTS["is truncated"]
    limited = make_stub_judge(server.url, parameters={"max_completion_tokens": 64})
    record = evaluate_cases(make_judged_cases(60), limited, concurrency=2)
    assert len(server.requests) < 10
    for result in record.get_chunk(0).results:
        assert result.status == "ERROR"
        assert "64 tokens; raise max_completion_tokens" in result.reason
    assert caplog.text.count("keeps being cut off") == 1


def test_occasional_truncation_does_not_open_the_circuit(server):
    server.handler = lambda request: (
        FAULTS["is truncated"] if "7?" in request.query else make_judge_handler()
    )(request)
    statuses = [
        result.status
        for result in evaluate_cases(make_judged_cases(80), make_stub_judge(server.url))
        .get_chunk(0)
        .results
    ]
    assert (statuses.count("PASS"), statuses.count("ERROR")) == (72, 8)
