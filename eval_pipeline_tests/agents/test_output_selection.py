"""Structured output whose keys are also reply fields."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from eval_pipeline import evaluate

SCHEMA = {"type": "object", "required": ["answer", "confidence"]}
OUTPUT = {"answer": "Paris", "confidence": 1}


@dataclass
class Answer:
    answer: str
    confidence: int


@pytest.mark.parametrize(
    ("value", "schema", "expected"),
    [
        (OUTPUT, SCHEMA, OUTPUT),
        (Answer("Paris", 1), SCHEMA, OUTPUT),
        ({"answer": ["a"], "confidence": 1}, SCHEMA, {"answer": ["a"], "confidence": 1}),
        ({"answer": OUTPUT, "debug": 1}, SCHEMA, OUTPUT),
        ({"answer": json.dumps(OUTPUT), "confidence": 0}, SCHEMA, OUTPUT),
        ({"answer": "7", "tool_calls": []}, SCHEMA, 7),
        ({"answer": "7", "debug": 1}, {"type": "object"}, 7),
        ({"text": "7"}, {"required": ["text"]}, 7),
    ],
)
def test_the_schema_selects_the_whole_value_or_its_text(value, schema, expected):
    result = evaluate([{"input": "q", "json_schema": schema}], agent=lambda question: value)
    assert json.loads(result.results["response"][0]) == expected


def test_a_worker_returns_the_whole_value():
    Path("agent.py").write_text(f"def answer(question):\n    return {OUTPUT}\n")
    result = evaluate([{"input": "q", "json_schema": SCHEMA}], agent="agent.py:answer")
    assert result.details.outcome == "passed"
