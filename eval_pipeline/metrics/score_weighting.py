"""GEval's expected score over the judge's token probabilities."""

import math
import re
from typing import Any

MIN_PROBABILITY = 0.01
"""Less probable tokens are ignored, as in DeepEval."""

_SCORE_VALUE = re.compile(
    r"""(?:\A|\bscore["'*_`]*+\s*+:)[\s"'*_`\[]*+([0-9]{1,2})(?![0-9]|\.[0-9])""", re.IGNORECASE
)
_SCORE_TOKEN = re.compile(r"""[\s"':*]*([0-9]{1,2})[\s"',}*]*""")


def compute_weighted_score(score: float, logprobs: Any, low: int, high: int) -> float:
    """Average the scores that the judge considered, weighted by their probabilities.

    Args:
        score: The score that the judge wrote.
        logprobs: The `logprobs` object of its reply, in OpenAI's format.
        low: The lowest valid score.
        high: The highest valid score, at most 10.

    Returns:
        The weighted mean, or `score` if `logprobs` is unusable or has no token for it.
    """
    try:
        probabilities = _read_probabilities(score, logprobs["content"], low, high)
    except KeyError, TypeError, OverflowError:
        return score
    valid = {value: weight for value, weight in probabilities.items() if low <= value <= high}
    if not valid.get(int(score)):
        return score
    mean = sum(value * weight for value, weight in valid.items()) / sum(valid.values())
    return min(max(mean, min(valid)), max(valid))


def _read_probabilities(score: float, tokens: list[Any], low: int, high: int) -> dict[int, float]:
    if (index := _find_score_token(score, tokens)) is None:
        return {}
    probabilities = _read_candidates(tokens[index])
    if high < 10 or 1 not in probabilities or 10 in probabilities:
        return probabilities
    # Some tokenizers write 10 as "1", "0". Only the next token tells that from a score of 1.
    prefix_probability = probabilities.pop(1)
    if tokens[index]["token"].strip(" \"':*") == "1" and index + 1 < len(tokens):
        zero_probability = _read_candidates(tokens[index + 1]).get(0, float(score == 10))
        probabilities[10] = prefix_probability * zero_probability
        probabilities[1] = prefix_probability * (1 - zero_probability)
    elif score == 1:
        probabilities[1] = prefix_probability
    elif low > 1:
        probabilities[10] = prefix_probability
    return probabilities


def _find_score_token(score: float, tokens: list[Any]) -> int | None:
    """The index of the token that begins the value of the `score` key."""
    text = "".join(token["token"] for token in tokens)
    answer_start = text.rfind("</think>") + 1
    offsets = [
        match.start(1)
        for match in _SCORE_VALUE.finditer(text, answer_start)
        if int(match[1]) == score
    ]
    if len(offsets) > 1:  # the reason quotes the score, and only a JSON key is unambiguous
        offsets = [
            offset
            for offset in offsets
            if re.search(r'(?<!\\)"score"\s*:[\s"]*\Z', text[max(0, offset - 40) : offset])
        ]
    if not offsets:
        return None
    end = 0
    for index, token in enumerate(tokens):
        end += len(token["token"])
        if end > offsets[-1]:
            return index
    return None


def _read_candidates(token: Any) -> dict[int, float]:
    probabilities: dict[int, float] = {}
    for candidate in token["top_logprobs"]:
        probability = math.exp(min(candidate["logprob"], 0))
        if probability >= MIN_PROBABILITY and (match := _SCORE_TOKEN.fullmatch(candidate["token"])):
            probabilities[int(match[1])] = probabilities.get(int(match[1]), 0) + probability
    return probabilities
