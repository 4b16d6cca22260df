"""Each metric scores the same as a direct call to its library with the same judge replies."""

import asyncio
import json
import math
import random
import re
from collections import defaultdict

import pytest

from eval_pipeline.metrics import deepeval as our_deepeval
from eval_pipeline.metrics import ragas as our_ragas
from eval_pipeline.model import Case, Check
from eval_pipeline_tests.judges.harness import (
    CONTEXTS,
    GEVAL_OPTIONS,
    KEY,
    QUERY,
    REFERENCE,
    RESPONSE,
    evaluate_case,
    make_judged_case,
    make_judged_turn,
    make_stub_panel,
)
from eval_pipeline_tests.support.judge import (
    generate_instance,
    get_response_schema,
    make_embeddings_reply,
)
from eval_pipeline_tests.support.server import make_openai_reply

SEEDS = range(4)
FENCE_TAG = re.compile(r"<\w+-[0-9a-f]{16}>(\n|\\n)|(\n|\\n)</\w+-[0-9a-f]{16}>")


class RecordReplayHandler:
    """Records generated replies to the pipeline, then replays them by prompt to the library."""

    def __init__(self, seed, logprobs=False):
        self.random, self.logprobs = random.Random(seed), logprobs
        self.replies, self.is_replaying = defaultdict(list), False

    def __call__(self, request):
        if request.path.endswith("/embeddings"):
            return make_embeddings_reply(request.body["input"])
        prompt = request.query if isinstance(request.query, str) else request.query[0]["text"]
        prompt = FENCE_TAG.sub("", prompt)
        if self.is_replaying:
            return self.replies[prompt].pop(0)
        answer = generate_instance(get_response_schema(request), self.random.random)
        if "question" in answer:
            answer["question"] = f"Question {self.random.random()}?"
        if "intentions" in answer:
            answer["intentions"] = ["find the museum", "learn its hours", "buy a ticket"]
        reply = make_openai_reply(json.dumps(answer))
        if self.logprobs and request.body.get("logprobs"):
            score = answer["score"]
            probabilities = {str(score): 0.6, str(abs(score - 1)): 0.3, "x": 0.1}
            top = [{"token": token, "logprob": math.log(p)} for token, p in probabilities.items()]
            reply["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        self.replies[prompt].append(reply)
        return reply


def assert_same_scores(server, judged_case, library_score, **options):
    scores = []
    for seed in SEEDS:
        server.handler = handler = RecordReplayHandler(seed, **options)
        result = evaluate_case(judged_case, make_stub_panel(server.url), reuse_judgements=False)
        handler.is_replaying = True
        assert result.score == pytest.approx(asyncio.run(library_score()), abs=1e-9), result.reason
        assert not any(handler.replies.values()), "the library did not send a recorded prompt"
        scores.append(result.score)
    assert len(set(scores)) > 1
    return scores


RESPONSE_INPUT, CONTEXTS_INPUT = {"response": RESPONSE}, {"retrieved_contexts": list(CONTEXTS)}
REFERENCE_INPUT = {"reference": REFERENCE}


@pytest.mark.parametrize(
    ("name", "class_name", "inputs"),
    [
        ("response_relevancy", "AnswerRelevancy", RESPONSE_INPUT),
        ("faithfulness", "Faithfulness", RESPONSE_INPUT | CONTEXTS_INPUT),
        ("context_recall", "ContextRecall", CONTEXTS_INPUT | REFERENCE_INPUT),
        ("context_precision", "ContextPrecision", CONTEXTS_INPUT | REFERENCE_INPUT),
        (
            "context_precision_with_reference",
            "ContextPrecisionWithReference",
            CONTEXTS_INPUT | REFERENCE_INPUT,
        ),
        ("context_utilization", "ContextUtilization", RESPONSE_INPUT | CONTEXTS_INPUT),
        (
            "context_precision_without_reference",
            "ContextPrecisionWithoutReference",
            RESPONSE_INPUT | CONTEXTS_INPUT,
        ),
        ("context_relevance", "ContextRelevance", CONTEXTS_INPUT),
    ],
)
def test_ragas_metric_matches_the_library(server, name, class_name, inputs):
    our_ragas.import_library()
    from openai import AsyncOpenAI
    from ragas.embeddings import OpenAIEmbeddings
    from ragas.llms import llm_factory
    from ragas.metrics import collections

    async def score_with_library():
        async with AsyncOpenAI(base_url=server.url, api_key=KEY, max_retries=0) as client:
            models = {"llm": llm_factory("gpt-4o-mini", client=client)}
            if class_name == "AnswerRelevancy":
                models["embeddings"] = OpenAIEmbeddings(client)
            metric = getattr(collections, class_name)(**models)
            return (await metric.ascore(user_input=QUERY, **inputs)).value

    assert_same_scores(server, make_judged_case(f"ragas:{name}"), score_with_library)


def make_deepeval_scorer(server, make_metric, test_case):
    async def score_with_library():
        from deepeval.models import OpenAIModel

        metric = make_metric(OpenAIModel("gpt-4o-mini", api_key=KEY, base_url=server.url))
        return await metric.a_measure(test_case, _show_indicator=False)

    return score_with_library


EXCHANGES = [
    ("I am Ada. Where is the Louvre?", "In Paris."),
    ("Hours?", "Nine."),
    ("Price?", "Free."),
]
TURNS = tuple(
    make_judged_turn(id=f"t{n}", query=q, response=r) for n, (q, r) in enumerate(EXCHANGES)
)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("conversation_completeness", "ConversationCompletenessMetric"),
        ("conversation_relevancy", "TurnRelevancyMetric"),
        ("knowledge_retention", "KnowledgeRetentionMetric"),
    ],
)
def test_deepeval_metric_matches_the_library(server, name, class_name):
    our_deepeval.import_library()
    from deepeval import metrics
    from deepeval.test_case import ConversationalTestCase, Turn

    turns = [
        Turn(role=role, content=text)
        for exchange in EXCHANGES
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]
    score_with_library = make_deepeval_scorer(
        server,
        lambda model: getattr(metrics, class_name)(model=model),
        ConversationalTestCase(turns=turns),
    )
    assert_same_scores(
        server, Case("talk", TURNS, (Check(f"deepeval:{name}"),)), score_with_library
    )


@pytest.mark.parametrize("logprobs", [False, True])
def test_geval_of_a_turn_with_derived_steps_and_rubrics(server, logprobs):
    our_deepeval.import_library()
    from deepeval.metrics import GEval
    from deepeval.metrics.g_eval import Rubric
    from deepeval.test_case import LLMTestCase, SingleTurnParams

    rubrics = [
        {"score_range": [5, 9], "expected_outcome": "Right."},
        {"score_range": [0, 4], "expected_outcome": "Wrong."},
    ]
    names = ["query", "response", "expected_response", "contexts", "Retrieval Context"]
    options = {"criteria": "It is right.", "evaluation_params": names, "rubrics": rubrics}
    fields = {
        "input": QUERY,
        "actual_output": RESPONSE,
        "expected_output": REFERENCE,
        "context": list(CONTEXTS),
        "retrieval_context": list(CONTEXTS),
    }

    def make_geval(model):
        evaluation_params, rubric = (
            list(map(SingleTurnParams, fields)),
            [Rubric(**r) for r in rubrics],
        )
        return GEval(
            "right", evaluation_params, "It is right.", rubric=rubric, model=model, top_logprobs=5
        )

    score_with_library = make_deepeval_scorer(server, make_geval, LLMTestCase(**fields))
    judged_case = make_judged_case(Check("geval:right", options=options))
    scores = assert_same_scores(server, judged_case, score_with_library, logprobs=logprobs)
    assert logprobs != all(math.isclose(score * 9, round(score * 9)) for score in scores)


@pytest.mark.parametrize("id", ["geval:knowledge_retention", "deepeval:useful"])
def test_geval_of_a_conversation(server, id):
    our_deepeval.import_library()
    from deepeval.metrics import GEval
    from deepeval.test_case import LLMTestCase, SingleTurnParams

    conversation_case = LLMTestCase(
        input="\n".join(f"Turn {n} - User: {q}" for n, (q, _) in enumerate(EXCHANGES, 1)),
        actual_output="\n".join(
            f"Turn {n} - Assistant: {r}" for n, (_, r) in enumerate(EXCHANGES, 1)
        ),
    )
    evaluation_params = [SingleTurnParams.INPUT, SingleTurnParams.ACTUAL_OUTPUT]
    score_with_library = make_deepeval_scorer(
        server,
        lambda model: GEval("x", evaluation_params, **GEVAL_OPTIONS, model=model),
        conversation_case,
    )
    assert_same_scores(
        server, Case("talk", TURNS, (Check(id, options=GEVAL_OPTIONS),)), score_with_library
    )
