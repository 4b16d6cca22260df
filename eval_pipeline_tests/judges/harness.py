"""Builders for judged suites of recorded conversations, run through the real engine."""

import asyncio
import os

from aiohttp import web

from eval_pipeline.engine.selection import open_records
from eval_pipeline.engine.stages import aggregate_results, collect_responses
from eval_pipeline.model import (
    Agent,
    Case,
    Check,
    Controls,
    Endpoint,
    Expected,
    Judge,
    Panel,
    Reply,
    Suite,
    Turn,
)
from eval_pipeline.store import Store

KEY = "sk-test-0123456789abcdef"
CORRECTNESS = "custom:answer_correctness"
QUERY = "Where is the Louvre?"
RESPONSE = "It is in Paris, on the Seine."
REFERENCE = "The Louvre is in Paris."
CONTEXTS = ("The Louvre is a museum in Paris.", "Paris lies on the Seine.", "Rome is old.")
GEVAL_OPTIONS = {"criteria": "The answer is useful.", "evaluation_steps": ["Read it.", "Weigh it."]}

RAGAS_METRICS = [
    "ragas:response_relevancy",
    "ragas:faithfulness",
    "ragas:context_recall",
    "ragas:context_precision",
    "ragas:context_utilization",
    "ragas:context_relevance",
]
CONVERSATION_METRICS = [
    "deepeval:conversation_completeness",
    "deepeval:conversation_relevancy",
    "deepeval:knowledge_retention",
]
CUSTOM_METRICS = [CORRECTNESS, "custom:intent_eval", "custom:proposal_evaluation_correctness"]
JUDGED_METRICS = [*CUSTOM_METRICS, *RAGAS_METRICS, *CONVERSATION_METRICS, "geval:useful"]


def make_stub_judge(
    url, id="judge", model="gpt-4o-mini", provider="openai", parameters=None, **endpoint
):
    os.environ.setdefault("OPENAI_API_KEY", KEY)
    return Judge(id, provider, model, Endpoint(url, **{"retries": 0} | endpoint), parameters or {})


def make_judged_turn(
    *checks, id="t1", query=QUERY, response=RESPONSE, references=(REFERENCE,), **reply
):
    expected = Expected(references, intent="explain", outcome="The pod runs again.")
    supplied = Reply(response, **{"contexts": CONTEXTS} | reply)
    return Turn(id, query, tuple(map(make_check, checks)), expected, supplied)


def make_check(metric):
    if isinstance(metric, Check):
        return metric
    return Check(metric, options=GEVAL_OPTIONS if metric.startswith("geval:") else {})


def make_judged_case(metric=CORRECTNESS, id=None, **fields):
    """Return a case with `metric`: one turn, or two for a conversation-level metric."""
    id = id or make_check(metric).metric
    if make_check(metric).metric in CONVERSATION_METRICS:
        second = make_judged_turn(id="t2", **fields | {"query": "And when does it open?"})
        return Case(id, (make_judged_turn(**fields), second), (make_check(metric),))
    return Case(id, (make_judged_turn(metric, **fields),))


def make_judged_cases(count, metric=CORRECTNESS):
    return [make_judged_case(metric, f"case-{n}", query=f"Question {n}?") for n in range(count)]


def make_stub_panel(url, **options):
    embedding = make_stub_judge(url, "embedding", "text-embedding-3-small")
    return Panel((make_stub_judge(url, **options),), embedding=embedding)


def make_judged_suite(cases, panel, prices=None, agents=None, **controls):
    panel = panel if isinstance(panel, Panel) else Panel((panel,))
    agents = agents or (Agent("recorded", "recorded"),)
    return Suite(
        "judged",
        tuple(cases),
        agents,
        panel=panel,
        prices=prices or {},
        controls=Controls(**controls),
    )


def evaluate_cases(cases, panel, **options):
    """Score `cases` and return the record, without reports. `panel` may be a single Judge."""
    [record] = open_records(Store(None), [make_judged_suite(cases, panel, **options)], "api")
    asyncio.run(collect_responses(record, score=True))
    aggregate_results(record)
    return record


def make_error_response(message, status=400, headers=None, **fields):
    error = {"message": message, **fields}
    return web.json_response({"error": error}, status=status, headers=headers)


def judge_with_each_tls_setting(make_judge, certificate):
    """Return the outcomes of three judges: TLS verification off, default, and with `ca_file`."""
    settings = {"lax": {"verify_tls": False}, "strict": {}, "trusting": {"ca_file": certificate}}
    panel = Panel(tuple(make_judge(id, **endpoint) for id, endpoint in settings.items()))
    return [judgement.outcome for judgement in evaluate_case(make_judged_case(), panel).judgements]


def evaluate_case(case, panel, **options):
    [result] = evaluate_cases([case], panel, **options).get_chunk(0).results
    return result
