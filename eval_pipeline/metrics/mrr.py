"""`nlp:mrr`: the reciprocal rank of the first relevant retrieved context."""

import asyncio
import functools
import importlib.util
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from eval_pipeline.metrics.options import validate_choice, validate_fraction
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Json, Score, Turn

DEFAULT_MODEL = "all-MiniLM-L6-v2"
DEFAULT_CUTOFF = 0.65
DEFAULT_ALPHA = 0.1
CANDIDATE_CUTOFFS = [step / 99 for step in range(100)]
ROUNDING_TOLERANCE = 1e-6  # in float32, a text's similarity to itself can be this far below 1

Pairs = tuple[tuple[str, str], ...]


def _validate_options(check: Check, _: Turn | None) -> Iterator[str]:
    yield from validate_choice(check, "method", ("embedding", "substring"))
    yield from validate_fraction(check, "default_similarity_threshold")
    yield from validate_fraction(check, "alpha")
    model = check.options.get("embedding_model", DEFAULT_MODEL)
    if not (isinstance(model, str) and model.strip()):
        yield "`embedding_model` must be the name of a model"


def _find_warnings(check: Check, _: Turn | None) -> Iterator[str]:
    if error := _find_calibration_error(check.options):
        yield f"`calibration_pairs` {error}, so the default cut-off is used"
    if check.options.get("method") != "substring" and not _has_local_extra():
        yield "every result will be ERROR; install the `local` extra, or set `method: substring`"


@functools.cache
def _has_local_extra() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


@metric(
    "nlp:mrr",
    needs=("contexts", "expected_contexts"),
    validate=_validate_options,
    warn=_find_warnings,
)
async def score_mrr(sample: Sample) -> Score:
    contexts = sample.reply.contexts or ()
    expected = [text for text in sample.turn.expected.contexts if text.strip()]
    if sample.options.get("method") == "substring":
        relevant, method = _match_by_substring(contexts, expected), "substring"
    else:
        relevant, method = await asyncio.to_thread(
            _match_by_embedding, contexts, expected, sample.options
        )
    for rank, (context, is_relevant) in enumerate(zip(contexts, relevant, strict=True), 1):
        if is_relevant and context.strip():
            return Score(1 / rank, f"the first relevant context has rank {rank}, by {method}")
    return Score(0, f"none of the {len(contexts)} contexts is relevant, by {method}")


def compute_calibrated_cutoff(similarities: Sequence[float], alpha: float) -> float:
    """Return the highest cutoff whose risk of missing an equivalent text is below `alpha`."""
    ordered = sorted(similarities)
    risks = ((bisect_left(ordered, c) + 1) / (len(ordered) + 1) for c in CANDIDATE_CUTOFFS)
    return max(
        (c for c, risk in zip(CANDIDATE_CUTOFFS, risks, strict=True) if risk < alpha), default=0.0
    )


def _match_by_substring(contexts: Sequence[str], expected: Sequence[str]) -> list[bool]:
    def normalize_texts(texts: Sequence[str]) -> list[str]:
        return [" ".join(text.lower().split()) for text in texts]

    expected_texts = normalize_texts(expected)
    return [
        any(text in other or other in text for other in expected_texts)
        for text in normalize_texts(contexts)
    ]


def _match_by_embedding(
    contexts: Sequence[str], expected: Sequence[str], options: Json
) -> tuple[list[bool], str]:
    from eval_pipeline.judges.local import embed

    model = options.get("embedding_model", DEFAULT_MODEL)
    cutoff = options.get("default_similarity_threshold", DEFAULT_CUTOFF)
    if options.get("calibration_pairs") and not _find_calibration_error(options):
        pairs = tuple(map(tuple, options["calibration_pairs"]))
        # A cutoff of 0 would make nearly every context relevant.
        cutoff = _calibrate_cutoff(model, pairs, options.get("alpha", DEFAULT_ALPHA)) or cutoff
    embeddings = embed(model, [*contexts, *expected])
    similarities = embeddings[: len(contexts)] @ embeddings[len(contexts) :].T
    relevant = (similarities >= cutoff - ROUNDING_TOLERANCE).any(axis=1).tolist()
    return relevant, f"embedding ({model}, similarity of at least {cutoff:.4g})"


@functools.lru_cache(32)
def _calibrate_cutoff(model: str, pairs: Pairs, alpha: float) -> float:
    from eval_pipeline.judges.local import embed

    embeddings = embed(model, [text for pair in pairs for text in pair])
    return compute_calibrated_cutoff(
        (embeddings[::2] * embeddings[1::2]).sum(axis=1).tolist(), alpha
    )


def _find_calibration_error(options: Json) -> str | None:
    pairs, alpha = options.get("calibration_pairs"), options.get("alpha", DEFAULT_ALPHA)
    if pairs is None:
        return None
    if not (isinstance(pairs, list) and all(map(_is_pair, pairs))):
        return "is not a list of [text, equivalent text]"
    if 1 / (len(pairs) + 1) >= alpha:
        return f"has {len(pairs)} pairs, too few for an alpha of {alpha:g}"
    return None


def _is_pair(pair: object) -> bool:
    return isinstance(pair, list) and [type(text) for text in pair] == [str, str]
