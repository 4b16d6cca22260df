"""`assert:similar`: the reply's embedding is close to that of a given text."""

import math
from collections.abc import Iterator

from eval_pipeline.metrics.negation import allow_negation, build_score
from eval_pipeline.metrics.options import validate_fraction, validate_text
from eval_pipeline.metrics.registry import MetricError, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Score, Turn

DEFAULT_MIN_SIMILARITY = 0.75


def _validate_options(check: Check, _: Turn | None) -> Iterator[str]:
    yield from validate_text(check, "value")
    yield from validate_fraction(check, "min_similarity")


@metric(
    "assert:similar",
    judged=True,
    embeds=True,
    version="1",
    validate=allow_negation(_validate_options),
)
async def score_similarity(sample: Sample) -> Score:
    """Score 1 if the cosine similarity of the reply and `value` is at least `min_similarity`."""
    if not sample.response.strip():
        return Score(0, "the reply has no text")
    actual, expected = await sample.judge.embed([sample.response, sample.options["value"]])
    if not (norm := math.hypot(*actual) * math.hypot(*expected)):
        raise MetricError("the embedding model returned a zero vector")
    similarity = round(math.sumprod(actual, expected) / norm, 9)
    minimum = sample.options.get("min_similarity", DEFAULT_MIN_SIMILARITY)
    relation = "at least" if similarity >= minimum else "below"
    reason = f"the cosine similarity {similarity:.4f} is {relation} {minimum}"
    return build_score(sample, similarity >= minimum, reason)
