"""Extracts a judge's answer from its reply, and rejects an ambiguous reply."""

import json
import re
from collections.abc import Iterator
from typing import Any

from eval_pipeline.judges.json_repairs import repair_object
from eval_pipeline.model import Json
from eval_pipeline.model.reasoning import split_reasoning
from eval_pipeline.model.text import replace_surrogates

MAX_OBJECT_COUNT = 100

_OBJECT_START = re.compile(r'\{\s*"')
_KEY_END = re.compile(r'\w"\s*+:')
_SCORE_LINE = re.compile(
    r"^[ \t*_#`-]*score[ \t*_`]*:[ \t*_`\[]*([0-9]+(?:\.[0-9]+)?|\.[0-9]+)[ \t*_`\].\r]*$",
    re.IGNORECASE | re.MULTILINE,
)
_REASON_LABEL = re.compile(r"^[ \t*_#`-]*reason(?:ing)?[ \t*_`]*:[ \t*_`]*", re.I | re.MULTILINE)
_LAYOUT = re.compile(r"\\n|[\s\\*_`]+")


def find_answer(reply: str, prompt: str) -> Json:
    """Return the only JSON object in `reply`, or its `Score:` line as one. Raises ValueError.

    Within prose, an answer that also occurs in `prompt` is ignored: the judge may be quoting an
    example, or a verdict that the agent wrote for itself. Malformed JSON is read only if
    `repair_object` accepts it.
    """
    text = split_reasoning(reply).answer.strip()
    unfenced = text.removeprefix("```").removeprefix("json").removesuffix("```").strip()
    if (
        unfenced.startswith("{")
        and (parsed := _parse_object(unfenced, 0))
        and parsed[1] == len(unfenced)
    ):
        return parsed[0]
    normalized_prompt = _normalize_text(prompt)
    answers = [
        answer
        for source, answer in _iter_candidates(text)
        if _normalize_text(source) not in normalized_prompt
    ]
    if not answers:
        raise ValueError("it holds no JSON object of its own")
    if any(answer != answers[0] for answer in answers):
        raise ValueError("it holds several different answers")
    return answers[0]


def _iter_candidates(text: str) -> Iterator[tuple[str, Json]]:
    position = 0
    for _ in range(MAX_OBJECT_COUNT):
        if not (start := _OBJECT_START.search(text, position)):
            break
        parsed = _parse_object(text, start.start())
        if not parsed:  # an object nested in an invalid one would be a partial answer
            raise ValueError("its JSON is not valid")
        answer, position = parsed
        if _is_continued(text, position):
            raise ValueError("its JSON is not valid")
        yield text[start.start() : position], answer
    else:
        raise ValueError("it holds several different answers")
    if not position and (lines := list(_SCORE_LINE.finditer(text))):
        reason = _REASON_LABEL.sub("", _SCORE_LINE.sub("", text)).strip()
        yield from ((line[0], {"reason": reason, "score": float(line[1])}) for line in lines)


def _is_continued(text: str, end: int) -> bool:
    """Whether a key and `}` follow `end`, as when an unescaped quote ends an object early."""
    next_object = _OBJECT_START.search(text, end)
    remainder = text[end : next_object.start() if next_object else len(text)]
    return bool(_KEY_END.search(remainder, 0, max(0, remainder.rfind("}"))))


def _parse_object(text: str, start: int) -> tuple[Json, int] | None:
    try:
        value, end = _DECODER.raw_decode(text, start)
        return replace_surrogates(value), end
    except json.JSONDecodeError:
        return repair_object(text, start)
    except ValueError, RecursionError:
        return None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return value


def _normalize_text(text: str) -> str:
    return _LAYOUT.sub("", text).lower()


# Not strict: models put real line breaks in their strings.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_reject_duplicate_keys)
