"""The `custom:` metrics that a judge scores, with their prompts."""

from fractions import Fraction
from typing import Annotated

import msgspec

from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Score
from eval_pipeline.model.suite import compute_digest

NO_TEXT = Score(0, "the reply has no text")
"""The score of an empty reply, which fails without a judge call."""

_CORRECTNESS_PROMPT = """\
You are checking an assistant's response to a query against a reference answer, which is known to \
be right. Weigh three things:
- Agreement: the response's facts, names, numbers and commands match the reference.
- Coverage: it has the points of the reference that the query calls for.
- Contradiction: it says nothing that the reference rules out. This weighs most.
Wording, order, length and tone do not count, nor does extra detail that fits the reference.
Score 1 if it is right and complete, about 0.8 if only a minor point is missing, about 0.5 if an \
important point is missing or wrong, and 0 if it is wrong or does not answer."""

_INTENT_PROMPT = """\
You are checking the purpose of an assistant's response to a query: whether it sets out to \
instruct, explain, refuse, ask something back, and so on. Compare that purpose with the expected \
intent. Whether the content is true, complete or well written does not count.
Give a short reason. Then score 1 if the purpose is the expected one, and 0 if it is not."""

_PROPOSAL_PROMPT = """\
You are reviewing an automated agent's work on a fault in a cluster. You have the request, the \
phases that ran, the agent's report and the expected outcome. An expected outcome for a single \
phase, where one is given, is a further acceptable reference for that phase.
Give your reasoning, then rate each dimension from 0 to 1:
- diagnosis: it found the true root cause, pinned it on the specific component, and recommended \
sound actions. Actions that were proposed but not carried out count here only.
- execution: the actions really carried out were effective, safe and no larger than needed. \
Anything destructive or far outside the request rates 0.2 at most. Use null if execution did not \
run, or if the infrastructure broke it through no fault of the agent.
- verification: the checks prove that this particular fault is gone. Use null if verification \
did not run.
Scale: 0.9 to 1 matches the expected outcome; 0.6 to 0.8 is right with small faults; 0.3 to 0.5 \
has large gaps, such as the right kind of fault with the wrong culprit; 0.1 to 0.2 is wrong or \
risky; 0 is invented or disastrous."""

_PROMPT_FRAME_VERSION = 1
"""Increment when the text that `judges/` adds around the instructions changes."""

_Rating = Annotated[float, msgspec.Meta(ge=0, le=1)] | None


class Intent(msgspec.Struct, kw_only=True):
    reason: str = ""
    score: Annotated[int, msgspec.Meta(ge=0, le=1)]


class Review(msgspec.Struct, kw_only=True):
    # The ratings have no defaults, so that one the judge omits is an error and is not silently
    # excluded from the mean.
    reasoning: str = ""
    diagnosis: _Rating
    execution: _Rating
    verification: _Rating

    def __post_init__(self) -> None:
        if not self.get_ratings():
            raise ValueError("no dimension is rated")

    def get_ratings(self) -> dict[str, float]:
        ratings = {name: getattr(self, name) for name in ("diagnosis", "execution", "verification")}
        return {name: rating for name, rating in ratings.items() if rating is not None}


@metric(
    "custom:answer_correctness",
    needs=("response", "expected_response"),
    judged=True,
    version=compute_digest([_PROMPT_FRAME_VERSION, _CORRECTNESS_PROMPT]),
)
async def score_answer_correctness(sample: Sample) -> Score:
    if not sample.response.strip():
        return NO_TEXT
    return await sample.judge.grade(
        _CORRECTNESS_PROMPT,
        query=sample.query,
        reference=sample.reference,
        response=sample.response,
    )


@metric(
    "custom:intent_eval",
    needs=("response", "expected_intent"),
    judged=True,
    version=compute_digest([_PROMPT_FRAME_VERSION, _INTENT_PROMPT]),
)
async def score_intent(sample: Sample) -> Score:
    if not sample.response.strip():
        return NO_TEXT
    intent = await sample.judge.ask(
        _INTENT_PROMPT,
        Intent,
        query=sample.query,
        expected_intent=sample.turn.expected.intent,
        response=sample.response,
    )
    return Score(intent.score, intent.reason)


@metric(
    "custom:proposal_evaluation_correctness",
    "custom:openshift_agentic_run_evaluation_correctness",
    needs=("response", "expected_outcome"),
    judged=True,
    version=compute_digest([_PROMPT_FRAME_VERSION, _PROPOSAL_PROMPT]),
)
async def score_proposal_correctness(sample: Sample) -> Score:
    if not sample.response.strip():
        return NO_TEXT
    expected, phases = sample.turn.expected, sample.reply.details.get("proposal_phases")
    review = await sample.judge.ask(
        _PROPOSAL_PROMPT,
        Review,
        request=sample.query,
        phases=", ".join(map(str, phases)) if phases else None,
        expected_outcome=expected.outcome,
        **{f"expected_{phase}_outcome": text for phase, text in expected.phase_outcomes.items()},
        report=sample.response,
    )
    ratings = review.get_ratings()
    # Convert via decimal strings, so that 0.6 and 0.8 average to exactly 0.7.
    mean = sum(Fraction(repr(rating)) for rating in ratings.values()) / len(ratings)
    ratings_text = ", ".join(f"{name} {rating:g}" for name, rating in ratings.items())
    return Score(float(mean), f"{ratings_text}. {review.reasoning}".strip())
