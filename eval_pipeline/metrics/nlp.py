"""BLEU, ROUGE and string distance between a reply and an expected response."""

import functools
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import Any

from eval_pipeline.metrics.options import validate_choice
from eval_pipeline.metrics.overlap import (
    count_ngrams,
    count_shared_ngrams,
    count_summary_lcs_tokens,
)
from eval_pipeline.metrics.registry import MetricError, Validator, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.metrics.tokenization import tokenize_bleu_pair, tokenize_for_rouge
from eval_pipeline.model import Check, Score, Turn

MAX_NGRAM = 4
_NEEDS = ("response", "expected_response")
_ROUGE_ORDERS = {"rouge1": 1, "rouge2": 2}
_ROUGE_TYPES = (*_ROUGE_ORDERS, "rougeL", "rougeLsum")
_MEASURES = {
    "levenshtein": "Levenshtein",
    "hamming": "Hamming",
    "jaro": "Jaro",
    "jaro_winkler": "JaroWinkler",
}


@functools.cache
def _import_bleu() -> Any:
    from sacrebleu.metrics.bleu import BLEU

    return BLEU


@functools.cache
def _import_distances() -> Any:
    from rapidfuzz import distance

    return distance


def _make_choice_validator(name: str, choices: Collection[str]) -> Validator:
    return lambda check, _: validate_choice(check, name, choices)


def _validate_max_ngram(check: Check, _: Turn | None) -> Iterator[str]:
    if type(order := check.options.get("max_ngram", MAX_NGRAM)) is not int:
        yield f"`max_ngram` must be a whole number from 1 to {MAX_NGRAM}, not {order!r}"


def _warn_max_ngram_range(check: Check, _: Turn | None) -> Iterator[str]:
    if check.options.get("max_ngram", MAX_NGRAM) != _get_max_ngram(check):
        yield f"`max_ngram` is not from 1 to {MAX_NGRAM}, so {MAX_NGRAM} is used"


def _get_max_ngram(check: Check) -> int:
    order: int = check.options.get("max_ngram", MAX_NGRAM)
    return order if 1 <= order <= MAX_NGRAM else MAX_NGRAM


@metric(
    "nlp:bleu",
    needs=_NEEDS,
    validate=_validate_max_ngram,
    warn=_warn_max_ngram_range,
    prepare=_import_bleu,
    batched=True,
)
def score_bleu(samples: Sequence[Sample]) -> Iterator[Score]:
    texts = [tokenize_bleu_pair(s.response, s.reference or "") for s in samples]
    compute, counts = _import_bleu().compute_bleu, count_shared_ngrams(texts, MAX_NGRAM)
    for sample, (response, reference), match_counts in zip(samples, texts, counts, strict=True):
        order = _get_max_ngram(sample.check)
        bleu_score = compute(
            match_counts[:order],
            [count_ngrams(response, n) for n in range(1, order + 1)],
            len(response),
            len(reference),
            smooth_method="exp",
            effective_order=True,
            max_ngram_order=order,
        )
        # Rounding removes the error that logarithms add to a perfect score.
        value = min(1.0, round(bleu_score.score / 100, 14))
        yield Score(
            value, f"BLEU-{order} is {value:.4f}, with a brevity penalty of {bleu_score.bp:.4f}"
        )


@metric(
    "nlp:rouge",
    needs=_NEEDS,
    validate=_make_choice_validator("rouge_type", _ROUGE_TYPES),
    prepare=_import_distances,
    batched=True,
)
def score_rouge(samples: Sequence[Sample]) -> Iterator[Score]:
    rouge_types = [sample.options.get("rouge_type", "rougeL") for sample in samples]
    texts = [
        (tokenize_for_rouge(s.response), tokenize_for_rouge(s.reference or "")) for s in samples
    ]
    counts = iter(
        count_shared_ngrams(list(compress(texts, map(_ROUGE_ORDERS.get, rouge_types))), 2)
    )
    for sample, rouge_type, (response, reference) in zip(samples, rouge_types, texts, strict=True):
        if not reference:
            raise MetricError("the expected response has no words to compare")
        n = _ROUGE_ORDERS.get(rouge_type, 1)
        if rouge_type == "rougeL":
            match_count = _import_distances().LCSseq.similarity(reference, response)
        elif rouge_type == "rougeLsum":
            match_count = count_summary_lcs_tokens(
                _tokenize_lines(sample.reference or ""), _tokenize_lines(sample.response)
            )
        else:
            match_count = next(counts)[n - 1]
        yield _compute_f_measure(
            rouge_type, match_count, count_ngrams(response, n), count_ngrams(reference, n)
        )


def _compute_f_measure(
    rouge_type: str, match_count: int, response_count: int, reference_count: int
) -> Score:
    if not match_count:
        return Score(0, f"{rouge_type} is 0: the reply shares nothing with the expected response")
    value = 2 * match_count / (response_count + reference_count)
    precision, recall = match_count / response_count, match_count / reference_count
    parts = f"precision {precision:.4f} and recall {recall:.4f}"
    return Score(value, f"{rouge_type} is {value:.4f}, from {parts}")


@metric(
    "nlp:semantic_similarity_distance",
    needs=_NEEDS,
    validate=_make_choice_validator("distance_measure", _MEASURES),
    prepare=_import_distances,
    cpu_bound=True,
)
def score_similarity(sample: Sample) -> Score:
    name = sample.options.get("distance_measure", "levenshtein")
    measure = getattr(_import_distances(), _MEASURES[name])
    value = 1 - measure.normalized_distance(sample.reference, sample.response)
    return Score(value, f"{name} similarity is {value:.4f}")


def _tokenize_lines(text: str) -> list[list[str]]:
    return [tokens for line in text.split("\n") if (tokens := tokenize_for_rouge(line))]
