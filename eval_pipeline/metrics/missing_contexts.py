"""How a metric that reads contexts scores a reply that has none."""

import json

from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Score

NO_CONTEXTS = Score(0, "the reply has no contexts")

_UNSUPPORTED_CLAIMS_PROMPT = """\
An assistant must base its factual claims on the documents that it retrieves. It retrieved none \
for this query. Decide whether its response still asserts a fact that needs a source. These need \
none: a greeting, a question to the user, a refusal, saying that it does not know or found \
nothing, and whatever follows from the query, the earlier user messages or the tool results shown. \
Do not use your own knowledge: a true claim without a source still counts.
Score 1 if the response asserts no such fact, and 0 if it asserts any."""


async def judge_unsupported_claims(sample: Sample) -> Score:
    """Score the faithfulness of a reply without contexts: 1 if no claim of it needs a source.

    Raises:
        CallError: The judge failed.
    """
    calls = [call for sequence in sample.reply.tool_calls or () for call in sequence]
    results = [{call.name: call.result} for call in calls if call.result is not None]
    earlier_queries = [turn.query for turn in sample.case.turns[: sample.index]]
    score = await sample.judge.grade(
        _UNSUPPORTED_CLAIMS_PROMPT,
        earlier_user_messages="\n".join(earlier_queries) or None,
        query=sample.query,
        tool_results=json.dumps(results, ensure_ascii=False, default=str) if results else None,
        response=sample.response,
    )
    return Score(score.value, f"{NO_CONTEXTS.reason}: {score.reason}")
