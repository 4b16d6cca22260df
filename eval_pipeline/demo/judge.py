"""Stub judges that score by word overlap, so that the demo needs no language model."""

import json
import re
from itertools import pairwise

from eval_pipeline.demo.agent import tokenize_text

_REFUSAL_PHRASE = "I can't help"


def grade_response(model: str, prompt: str) -> str:
    """Return a JSON judgement: the fraction of the reference's words or bigrams in the response.

    A prompt without a reference is that of `assert:refusal`, and is decided by `_REFUSAL_PHRASE`.
    """
    if not _extract_section(prompt, "reference"):
        is_refusal = _REFUSAL_PHRASE in _extract_section(prompt, "response")
        reason = f'Stub judge: the reply {"has" if is_refusal else "lacks"} "{_REFUSAL_PHRASE}".'
        return json.dumps({"reason": reason, "refused": is_refusal, "score": 0})
    response, reference = (
        tokenize_text(_extract_section(prompt, "response")),
        tokenize_text(_extract_section(prompt, "reference")),
    )
    by_pairs = model.endswith("pairs")
    expected, actual = (set(pairwise(t)) if by_pairs else set(t) for t in (reference, response))
    overlap, unit = len(expected & actual), "word pairs" if by_pairs else "words"
    reason = f"Stub judge: the reply has {overlap} of the reference's {len(expected)} {unit}."
    return json.dumps({"reason": reason, "score": round(overlap / max(1, len(expected)), 2)})


def _extract_section(prompt: str, name: str) -> str:
    match = re.search(rf"<({name}-[0-9a-f]+)>\n(.*?)\n</\1>", prompt, re.DOTALL)
    return match[2] if match else ""
