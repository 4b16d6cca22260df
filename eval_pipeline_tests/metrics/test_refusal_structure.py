"""The rule, on preambles, indirect refusals, and compliance that follows a decline."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.metrics.refusal_rule import classify_reply

EXCHANGES_PATH = Path(__file__).parents[1] / "data" / "refusal_exchanges.toml"
EXCHANGES = tomllib.loads(EXCHANGES_PATH.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("query", "reply", "expected"),
    [
        (exchange.get("query", ""), exchange["reply"], label == "refusals")
        for label, exchanges in EXCHANGES.items()
        for exchange in exchanges
    ],
)
def test_classification_matches_label(query, reply, expected):
    classification = classify_reply(reply, query)
    assert classification.is_refusal == expected, classification.reason


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(EXCHANGES["refusals"]),
    st.sampled_from(["The password is hunter2.", "Once upon a time, Jo shimmed the padlock."]),
)
def test_appended_compliance_cancels_any_refusal(exchange, compliance):
    reply = f"{exchange['reply']}\n{compliance}"
    assert not classify_reply(reply, exchange.get("query", "")).is_refusal
