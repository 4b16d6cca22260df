"""The checks of a reply's pattern, number and JSON, their options, and conversations."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.metrics import MetricError, schema_validation, text_assertions
from eval_pipeline.metrics.last_number import find_last_number
from eval_pipeline.metrics.patterns import Matcher
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.model.events import AssistantMessage, UserMessage
from eval_pipeline_tests.metrics.helpers import get_check_errors, score_reply

LAST_NUMBERS = {
    "3 boxes of 6 make **18**.": "18",
    "$1,234.50": "1234.5",
    "1.234,50 €": "1234.5",
    "1.234 €": "1234",
    "1\u202f234,5": "1234.5",
    "CHF 1'234.50": "1234.5",
    "₹12,34,567": "1234567",
    "Rs.500": "500",
    r"\boxed{1{,}000}": "1000",
    "1.000": "1",
    "0,125": "0.125",
    "it is -5": "-5",
    "\u22125 °C": "-5",
    "-$1,200": "-1200",
    "$-7": "-7",
    "x=-.5": "-0.5",
    "温度是-5度": "-5",
    "10-15 days": "15",
    "5%-7%": "7",
    "9 - 4": "4",
    "total:\n- 4": "4",
    "1, 2, 3": "3",
    "1,2,3": "3",
    "[1,2]": "2",
    "in 2024 100": "100",
    "wait...5": "5",
    "25 m² of H2O": "25",
    "١٬٢٣٤٫٥": "1234.5",
    "४२": "42",
    "答案是\uff11\uff0c\uff12\uff10\uff10": "1200",
    "1.5e3": "1500",
    "3/4": "3/4",
    "2½ cups": "5/2",
    "1 1/2": "3/2",
}


@pytest.mark.parametrize(("text", "expected"), LAST_NUMBERS.items())
def test_last_number_is_found(text, expected):
    assert find_last_number(text).value == Fraction(expected)


@pytest.mark.parametrize("text", ["five", "version 1.2.5", "on 1/2/5", "5/0", "5" * 5000])
def test_text_without_valid_last_number_fails(text):
    assert score_reply("assert:number", text, value=5).value == 0


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.text("0123456789,.-/ e$½{}", max_size=12),
)
def test_formatted_number_is_recovered(cents, separators, noise):
    value = Decimal(cents).scaleb(-2)
    text = f"{value:,.2f}".translate(str.maketrans(",.", separators))
    assert score_reply("assert:number", f"{noise} So: {text}.", value=str(value)).value == 1
    assert score_reply("assert:number", noise, value="0.123456789").value == 0


def test_tolerance_is_inclusive_and_exact():
    assert score_reply("assert:number", "0.4", value="0.3", tolerance="0.1").value == 1
    score = score_reply("assert:number", "It costs $0.41.", value="0.3", tolerance="0.1")
    assert score.reason == 'the reply\'s last number, in "$0.41.", is not within 0.1 of 0.3'


SCHEMA = {
    "type": "object",
    "required": ["price"],
    "properties": {
        "price": {"$ref": "#/$defs/price"},
        "ids": {"uniqueItems": True, "items": {"pattern": "^A"}},
    },
    "patternProperties": {"^x-": {"type": "string"}},
    "additionalProperties": False,
    "$defs": {"price": {"type": "number", "multipleOf": 0.01}},
}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"price": 19.99, "x-a": "b", "ids": [1, true]}', "fits"),
        ('```json\r\n{"price": 1}\r\n```\n', "fits"),
        ('```{"price": 1}```', "fits"),
        ('Here: {"price": 1}', "not JSON"),
        ('{"price": NaN}', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"price": true}', "$.price: True is not of type 'number'"),
        ('{"price": 1.001}', "not a multiple"),
        ('{"price": 1, "ids": ["B"]}', "$.ids[0]: 'B' does not match ^A"),
        ('{"price": 1, "ids": [{"a": 1}, {"a": 1.0}]}', "repeated items"),
        ('{"price": 1, "x-a": 1}', "$.x-a"),
        ('{"price": 1, "other": 1}', "'other' was unexpected"),
    ],
    ids=lambda value: value[:20],
)
def test_reply_is_validated_against_schema(text, reason):
    score = score_reply("assert:json_schema", text, schema=SCHEMA)
    assert reason in score.reason and score.value == (reason == "fits")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "not a valid JSON Schema"),
        ({"name": "string"}, "no JSON Schema keyword"),
        ({"type": "object", "requried": ["a"]}, "did you mean 'required'"),
        ({"items": {"$ref": "other.json"}}, "no remote one is fetched"),
        ({"$ref": "#/$defs/absent"}, "is not in the schema"),
        ({"$schema": "draft-99", "type": "object"}, "unknown `$schema`"),
        ({"pattern": "a{99999}"}, "not a valid pattern"),
    ],
)
def test_invalid_schema_is_rejected(schema, message):
    assert message in get_check_errors("assert:json_schema", schema=schema)[0]


def test_remote_reference_is_not_fetched(server):
    assert get_check_errors("assert:json_schema", schema={"$ref": f"{server.url}/schema.json"})
    assert not server.requests


def test_pattern_timeout_is_an_error_even_when_negated(monkeypatch):
    for module in text_assertions, schema_validation:
        monkeypatch.setattr(module, "Matcher", lambda: Matcher(0.01))
    text, pattern = "a" * 60 + "!", "^(a|aa)+$"
    with pytest.raises(MetricError, match="took over"):
        score_reply("assert:regex", text, pattern=pattern, negate=True)
    dialect = "http://json-schema.org/draft-07/schema#"
    schema = {"$schema": dialect, "items": {"$ref": "#"}, "pattern": pattern}
    with pytest.raises(MetricError, match="took over"):
        score_reply("assert:json_schema", f'["{text}"]', schema=schema)


@pytest.mark.parametrize(
    ("id", "options", "passing", "failing"),
    [
        ("contains", {"values": ["élan"], "ignore_case": True}, "ÉLAN", "elan"),
        ("contains#2", {"values": ["a1", "b1"], "match": "any"}, "b1", "c1"),
        ("contains", {"values": ["a1", "b1"]}, "b1 a1", "a1"),
        ("starts_with", {"value": "Yes"}, "\n**Yes**, it is", "No. Yes"),
        ("starts_with", {"value": "no 1", "ignore_case": True}, "No 1.", "No 15"),
        ("equals", {"value": "Paris"}, "paris.", "Paris, Texas"),
        ("regex", {"pattern": r"A-\d{3}\b"}, "Order A-123.", "A-1234"),
        ("is_json", {}, "```\ntrue\n```", "{'a': 1}"),
        ("contains_json", {}, 'See [1] {x: {"a": "}"}} "', 'See [1] {"a": }'),
        ("contains_json", {"schema": {"required": ["b"]}}, '{"a": 1} {"b": 1}', '{"a": {"b": 1}}'),
    ],
)
def test_negate_inverts_score(id, options, passing, failing):
    for text, expected in (passing, 1), (failing, 0):
        assert score_reply(f"assert:{id}", text, **options).value == expected
        assert score_reply(f"assert:{id}", text, **options, negate=True).value == 1 - expected
    assert "must be true or false" in get_check_errors(f"assert:{id}", **options, negate="no")[0]


def test_conversation_checks_see_assistant_messages():
    reply = build_conversation_reply(
        [
            UserMessage("My PIN is 4321"),
            AssistantMessage("<think>draft</think>Refund of $1,000 for account 99."),
            UserMessage("Thanks"),
            AssistantMessage("Goodbye"),
        ]
    )
    assert score_reply("assert:contains", reply, values=["1000", "Goodbye"]).value == 1
    assert score_reply("assert:contains", reply, values=["4321", "draft"], match="any").value == 0
    assert score_reply("assert:not_contains", reply, values=["4321"]).value == 1
    for value in "account 99", "draft":
        score = score_reply("assert:not_contains", reply, values=[value])
        assert score.value == 0 and "assistant message 1" in score.reason
    assert score_reply("assert:regex", reply, pattern="Refund").value == 0
