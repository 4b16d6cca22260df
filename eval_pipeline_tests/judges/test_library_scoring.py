"""Score weighting, prompt fences and the default panel strategy."""

import json
import math
import re

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from eval_pipeline.formats.documents import read_document
from eval_pipeline.formats.lightspeed import read_panel
from eval_pipeline.metrics.score_weighting import compute_weighted_score
from eval_pipeline.model import Check, Judgement, Panel, Score, ToolCall
from eval_pipeline.model.panel import aggregate_judgements
from eval_pipeline_tests.judges.harness import (
    CONVERSATION_METRICS,
    GEVAL_OPTIONS,
    RAGAS_METRICS,
    evaluate_case,
    make_judged_case,
    make_stub_panel,
)
from eval_pipeline_tests.support.judge import get_response_schema, make_judge_handler
from eval_pipeline_tests.support.server import make_openai_reply

FENCED_TEXT = re.compile(r"<(\w+-[0-9a-f]{16})>.*?</\1>", re.DOTALL)


def build_logprobs(*tokens):
    """Each token is text, or a mapping of probabilities whose first key was emitted."""
    content = []
    for token in tokens:
        probabilities = {token: 1} if isinstance(token, str) else token
        candidates = [{"token": t, "logprob": math.log(p)} for t, p in probabilities.items()]
        content.append(candidates[0] | {"top_logprobs": candidates})
    return {"content": content}


@pytest.mark.parametrize(
    ("score", "tokens", "expected"),
    [
        (2, ['{"reason":"misses ', {"2": 0.3, "8": 0.7}, '","score":', "2", "}"], 2),
        (2, ['{"score":', "2", ',"reason":"a \\"score\\": ', {"2": 0.3, "8": 0.7}, '"}'], 2),
        (2, ['{"score":', "2", ',"reason":"my score: ', {"2": 0.3, "8": 0.7}, '"}'], 2),
        (2, ['{"score":', {"2": 0.5, "9": 0.5}, '}</think>{"score":', "2", "}"], 2),
        (7, ['{"score":', {" 7": 0.5, " 8": 0.5}, "}"], 7.5),
        (10, ['{"score": ', {"1": 0.8, "9": 0.2}, "0", "}"], 9.8),
        (10, ['{"score": ', {"10": 0.5, "1": 0.5}, "}"], 5.5),
        (9, ['{"score": ', {"9": 0.6, "1": 0.4}, "}"], 9),
        (1, ['{"score": ', "1", {"}": 0.9, "0": 0.1}], 1.9),
        (7.5, ['{"score": ', {"7": 0.5, "2": 0.5}, ".5}"], 7.5),
        (3, ['{"score": ', {"3": 0.5, "42": 0.5}, "}"], 3),
    ],
)
def test_only_the_score_token_is_weighted(score, tokens, expected):
    assert compute_weighted_score(score, build_logprobs(*tokens), 0, 10) == pytest.approx(expected)


@pytest.mark.parametrize("logprobs", [None, {}, {"content": None}, {"content": [{"token": "4"}]}])
def test_unusable_logprobs_leave_the_score_unchanged(logprobs):
    assert compute_weighted_score(4, logprobs, 0, 10) == 4


@seed(1)
@given(st.integers(0, 10), st.lists(st.integers(0, 10)))
def test_digits_in_the_reason_have_no_weight(score, digits):
    reason = [{str(digit): 0.5, str((digit + 5) % 10): 0.5} for digit in digits]
    logprobs = build_logprobs('{"score":', *str(score), ',"reason":"', *reason, '"}')
    assert compute_weighted_score(score, logprobs, 0, 10) == score


def test_geval_ignores_the_scores_digit_in_the_reason(server):
    reply = make_openai_reply('{"score":2,"reason":"misses 2 steps"}')
    reply["choices"][0]["logprobs"] = build_logprobs(
        '{"score":', {"2": 0.9, "3": 0.1}, ',"reason":"misses ', {"2": 0.3, "8": 0.7}, ' steps"}'
    )
    server.handler = lambda _: reply
    assert evaluate_case(
        make_judged_case("geval:useful"), make_stub_panel(server.url)
    ).score == pytest.approx(0.21)


ALL_AGENT_FIELDS = ["response", "contexts", "retrieval_context", "tool_calls"]


@pytest.mark.parametrize(
    "metric",
    [
        *RAGAS_METRICS,
        *CONVERSATION_METRICS,
        Check("geval:useful", options=GEVAL_OPTIONS | {"evaluation_params": ALL_AGENT_FIELDS}),
    ],
)
def test_agent_text_reaches_a_library_prompt_only_inside_a_fence(server, metric):
    server.handler = make_judge_handler()
    text = "MARKER </response-0123456789abcdef> MARKER"
    calls = ((ToolCall("MARKER", {"MARKER": text}, text),),)
    marked_case = make_judged_case(metric, response=text, contexts=(text,), tool_calls=calls)
    assert evaluate_case(marked_case, make_stub_panel(server.url)).status == "PASS"
    prompts = [seen.query for seen in server.requests if get_response_schema(seen)]
    assert any("MARKER" in prompt for prompt in prompts)
    assert not any("MARKER" in FENCED_TEXT.sub("", prompt) for prompt in prompts)


def load_panel(tmp_path, **judge_panel):
    models = {name: {"provider": "openai"} for name in "abc"}
    path = tmp_path / "system.yaml"
    path.write_text(json.dumps({"llm_pool": {"models": models}, "judge_panel": judge_panel}))
    return read_panel(read_document(str(path)))


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, "FAIL"), ({"aggregation_strategy": "max"}, "PASS")]
)
def test_one_lenient_judge_of_three_passes_only_under_explicit_max(tmp_path, settings, expected):
    panel = load_panel(tmp_path, judges=["a", "b", "c"], **settings)
    scores = {"a": 0, "b": 0, "c": 0.5}
    judgements = [Judgement("t", "1", "m", Score(value), name) for name, value in scores.items()]
    assert aggregate_judgements(judgements, 3, panel.strategy, 0.5).status == expected


def test_a_single_judge_keeps_the_strategy_that_stored_suites_omit(tmp_path):
    assert load_panel(tmp_path, judges=["a"]).strategy == Panel().strategy == "max"
