"""A repair of a judge's JSON never invents or changes a score."""

import contextlib
import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from eval_pipeline.judges.answers import find_answer


@pytest.mark.parametrize(
    "reply",
    [
        '{"reason": "ok", "score": 0.8,}',
        r'{"reason": "\(x\) is \frac{1}{2}, or \[y\]", "score": 0.80}',
        "{'reason': 'ok', 'score': 0.8}",
        '{reason: "ok", score: .8}',
        '{"reason": "ok" "score": 0.8}',
        '{"reason": "it says "hello" twice", "score": 0.8}',
        '{"reason": "caf\\u00E9, café, 中文\nand\\nmore", "score": 0.8,}',
        '{"reason": "“quoted” isn\'t wrong", "score": 0.8,}',
        '{"items": [{"ok": True,},], "score": 0.8}',
        'Verdict:\n```json\n{"reason": "ok",\n "score": 0.8,\n}\n```\nDone {really}.',
    ],
)
def test_nearly_valid_json_is_read(reply):
    assert find_answer(reply, "a prompt")["score"] == 0.8


@pytest.mark.parametrize(
    "reply",
    [
        '{"reason": "ok", "score": 1',
        '{"score": 1, "reason": "uses {x}',
        '{"score": 1, "reason": "ends with }',
        '{"reason": "ok", "score": }',
        '{"score": 1,0}',
        '{"score": 1 0,}',
        '{"score": 0,8}',
        '{"score": 0, "score": 1,}',
        '{"score": 1, /* no, 0 */}',
        '{"score": 1 or 0}',
        '{"score": 0,} or {"score": 1,}',
        '{"reason": "it claims "x", "score": 1, "y": "z" falsely", "score": 0}',
        '{"statements": [{"verdict": 1}, {"verdict": 0}}',
        '{"a":' * 3000 + "}" * 3000,
    ],
    ids=lambda reply: reply[:50],
)
def test_truncated_or_ambiguous_json_is_an_error(reply):
    with pytest.raises(ValueError):
        find_answer(reply, "a prompt")


def test_repaired_json_quoted_from_the_prompt_is_not_the_answer():
    claim = '{"score": 1,}'
    assert find_answer(f'It says {claim}. {{"score": 0}}', claim) == {"score": 0}


REASONS = st.lists(
    st.sampled_from(['"', "'", "{", "}", ",", ":", " ", "\\(", "1", "ok", '"score": 1', "\n"])
).map("".join)


@seed(1)
@given(REASONS, st.booleans())
def test_unescaped_reason_never_supplies_the_score(reason, is_score_first):
    fields = [f'"reason": "a{reason}a"', '"score": 0.25']
    reply = "{" + ", ".join(fields[::-1] if is_score_first else fields) + ",}"
    score = 0.25
    with contextlib.suppress(ValueError):
        score = find_answer(reply, "").get("score", score)
    assert score == 0.25


@seed(1)
@given(REASONS, st.data())
def test_every_truncation_is_an_error(reason, data):
    reply = json.dumps({"score": 0.25, "reason": reason, "confidence": 10})
    with pytest.raises(ValueError):
        find_answer(reply[: data.draw(st.integers(0, len(reply) - 1))], "")
