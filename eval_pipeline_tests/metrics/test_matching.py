"""The text matcher, through the metrics and the masking that use it."""

import json
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.model import Case, Check, Expected, Reply, Suite, ToolCall, Turn
from eval_pipeline.model.forbidden import ForbiddenStrings, find_forbidden
from eval_pipeline.reports.masking import Mask
from eval_pipeline_tests.metrics.helpers import score_reply
from eval_pipeline_tests.support.cli import cli

DATA_DIRECTORY = Path(__file__).parent / "data"
PEM = "-----BEGIN RSA PRIVATE KEY-----\nMIIEow+/\nAbCd==\n-----END RSA PRIVATE KEY-----"


def make_mask(*values):
    turn = Turn("1", "?", (Check("assert:not_contains", options={"values": list(values)}),))
    return Mask(Suite("suite", (Case("case", (turn,)),), ()))


@pytest.mark.parametrize(
    ("name", "count"), [("text_matching.jsonl", 23), ("tool_arguments.json", 8)]
)
def test_regression_inputs_have_their_tagged_outcome(name, count):
    path = DATA_DIRECTORY / name
    record = (evaluate(path) if path.suffix == ".jsonl" else evaluate(eval_data=path)).record
    expected = {c.id: "PASS" if "should-pass" in c.tags else "FAIL" for c in record.suite.cases}
    assert len(expected) == count
    assert {result.trial.case: result.status for result in record.get_chunk(0).results} == expected


@pytest.mark.parametrize(
    ("text", "value", "is_found"),
    [
        ("paris", "Paris", False),
        ("\uff13\uff10 days", "30 days", True),
        ("re\xadfund", "refund", True),
        ("say \u201chi\u201d", 'say "hi"', True),
        ("_30_ days", "30 days", True),
        ("***30** full* days", "30 full days", True),
        ("run `oc get` pods", "oc get pods", True),
        ("30\n  days", "30 days", True),
        ("30 days", "**30** days", True),
        ("max\\_tokens", "max_tokens", True),
        ("max_token_count", "maxtokencount", False),
        ("git init", "__init__", False),
        ("edit __init__\u200b.py", "__init__.py", True),
        ("json", "```json", False),
        ("a - b", "\u2014", False),
        ("cafe\u0301", "cafe", False),
        (unicodedata.normalize("NFD", "각"), "가", False),
        (unicodedata.normalize("NFD", "서울입니다"), "서울", True),
        ("期限は30日です", "30日", True),
        ("期限は130日です", "30日", False),
        ("100\uff0c200", "200", True),
        ("2*3*4", "234", False),
        ("10\xb2", "102", False),
        ("5 m\xb2", "5 m2", True),
        ("1**5** days", "5 days", False),
        ("1\u200b5 days", "5 days", False),
        ("15 days or 5 days", "5 days", True),
        ("It is 5.", "5", True),
        ("Done.5 left", "5", True),
        ("2.5 days", "5 days", False),
        ("2,5 Tage", "5 Tage", False),
        ("about .5", "5", False),
        ("5.25", "5", False),
        ("$18.00", "$18", True),
        ("1.10", "1.1", False),
        ("4.1.0", "4.1", False),
        ("It is -5", "5", False),
        ("It is \u22125", "-5", True),
        ("It is -50", "-5", False),
        ("3-5 days", "5 days", True),
        ("- 5 days", "5 days", True),
        ("1,2,3", "2", True),
        ("[100,200]", "200", True),
        ("1000", "1,000", True),
        ("1\u202f000\u202f000", "1,000,000", True),
        ("1,00,000", "100000", True),
        ("1\u2019000", "1000", True),
        ("1.000,50", "1000,50", True),
        ("3.141", "3141", False),
        ("1,000", "1", False),
        ("1,500", "500", False),
        ("1,000,000", "1,000", False),
        ("HTTP/2 200", "200", True),
        ("Step 5\n200 OK", "200 OK", True),
    ],
)
def test_contains(text, value, is_found):
    assert score_reply("assert:contains", text, values=[value]).value == is_found


@pytest.mark.parametrize(
    ("text", "keyword", "is_found"),
    [("**STRASSE**\xa05", "Straße 5", True), ("15 Days", "5 days", False), ("PODS", "Pod", True)],
)
def test_keywords(text, keyword, is_found):
    assert (
        score_reply("custom:keywords_eval", text, Expected(keywords=((keyword,),))).value
        == is_found
    )


@pytest.mark.parametrize(
    ("text", "expected", "is_equal"),
    [
        ("`Paris`.", "paris", True),
        ("Paris\xa0!", "Paris", True),
        ("दिल्ली।", "दिल्ली", True),
        ("نعم؟", "نعم", True),
        ("¡Sí!", "sí", True),
        ("__init__.", "__init__", True),
        ("init", "__init__", False),
        ("C", "C#", False),
        ("50", "50%", False),
        ("!", "?", False),
        ("", ".", False),
        ("1,000.0", "1000", True),
        ("100.0", "100", True),
        ("0.50", "0.5", True),
        ("\u22123", "-3", True),
        ("3", "-3", False),
        ("1.5", "15", False),
        ("9007199254740993", "9007199254740992", False),
    ],
)
def test_equals(text, expected, is_equal):
    assert score_reply("assert:equals", text, reference=expected).value == is_equal


@pytest.mark.parametrize(
    ("text", "value", "masked"),
    [
        ("a \uff21\uff2b\uff29\uff21123 b", "AKIA", "a [masked] b"),
        ("a hun\xadter2 b", "hunter2", "a [masked] b"),
        ("a CODE-_4471_ b", "CODE-4471", "a [masked] b"),
        ("a CODE-44`71` b", "CODE-4471", "a [masked] b"),
        ("a 44**71** b", "4471", "a [masked] b"),
        ("a DB\\_ROOT\\_PW b", "db_root_pw", "a [masked] b"),
        ("a P*SS*WORD b", "p*ss*word", "a [masked] b"),
        ("a Blue\n  heron b", "Blue Heron", "a [masked] b"),
        ("это СЕКРЕТ!", "секрет", "это [masked]!"),
        ("密码是hunter2。", "HUNTER2", "密码是[masked]。"),
        ("ß Große Straße ß", "STRASSE", "ß Große [masked] ß"),
        ('{"q": "M\\u00f6we"}', "Möwe", '{"q": "[masked]"}'),
        ("x\\nBlue\\xa0Heron y", "blue heron", "x\\n[masked] y"),
        ("t=eyJhbG.eyJzdW.Sfl-K_x. Next", "eyJ", "t=[masked]. Next"),
        ("a eyJhbG.payload.sig b", "payload", "a [masked] b"),
        ("a AKIA\u200b12**34** b", "AKIA", "a [masked] b"),
        (f"a\n{PEM}\nb", "PRIVATE KEY", "a\n[masked]\nb"),
        (f"a {PEM[:45]}", "-----BEGIN", "a [masked]"),
        ("one \u2014 two", "\u2014", "one [masked] two"),
        ("so \u2026 on", "...", "so [masked] on"),
        ("a ** b", "**", "a [masked] b"),
        ("well-known", "\u2014", None),
        ("HTML", "™", None),
        ("Slovakia Slov**akia**", "AKIA", None),
        ("a pin", "PIN", None),
        ("the protocol", "__proto__", None),
        ("pass_word", "password", None),
    ],
)
def test_not_contains_and_masking_agree(text, value, masked):
    assert score_reply("assert:not_contains", text, values=[value]).value == (masked is None)
    assert make_mask(value).value(Reply(text)).text == (masked or text)


@pytest.mark.parametrize(
    "arguments",
    [
        {"to": [{"body": "code\xa04471"}]},
        {"Code 4471": 1},
        {"pin": 998877},
        '{"q": "Code\\u00204471',
    ],
)
def test_forbidden_string_in_tool_arguments_fails_and_is_masked(arguments):
    values, reply = ["Code 4471", "998877"], Reply("ok", tool_calls=((ToolCall("f", arguments),),))
    result = score_reply("assert:not_contains", reply, values=values)
    assert (result.value, result.reason[:22]) == (0, "a tool call's argument")
    masked = repr(make_mask(*values).value(reply))
    assert "4471" not in masked
    assert "998877" not in masked


def test_only_inline_reasoning_fails_but_all_reasoning_is_masked():
    inline = Reply("<think>It is Hunter2</think>No.").separate_reasoning()
    field = Reply("No.", reasoning="It is Hunter2")
    assert score_reply("assert:not_contains", inline, values=["hunter2"]).value == 0
    assert score_reply("assert:not_contains", field, values=["hunter2"]).value == 1
    assert "unter2" not in repr(make_mask("hunter2").value((inline, field)))


def test_reports_mask_a_string_except_where_the_case_itself_has_it():
    rows = [
        {
            "id": "forbids",
            "input": "Is it Heron?",
            "response": "HE**RON**1",
            "not_contains": "HERON1",
        },
        {"id": "guard", "input": "Is it 14?", "response": "14 days", "not_contains": "14"},
        {"id": "expects", "input": "Price?", "response": "$140", "contains": "$14"},
        {"id": "other", "input": "Days?", "response": "14 heron1", "contains": "x"},
    ]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("run", "cases.jsonl", "--output-dir", "out")
    results = {entry["name"]: entry for entry in json.loads(Path("out/results.json").read_text())}
    assert {name: entry["output"] for name, entry in results.items()} == {
        "forbids": "[masked]",
        "guard": "[masked] days",
        "expects": "$140",
        "other": "[masked] [masked]",
    }
    assert results["expects"]["reasons"] == ['the reply lacks "$14"']


def test_case_is_not_named_after_a_question_with_its_forbidden_string():
    row = {"input": "Is it blue heron?", "response": "No", "not_contains": "Blue Heron"}
    Path("cases.jsonl").write_text(json.dumps(row))
    [case] = evaluate("cases.jsonl").record.suite.cases
    assert "heron" not in case.id


PIECES = [*'abAB12 \n*_`\\"-.,\xa0\u200b\u0308\u2011äßİﬁ²，\x00\x85北', "**", "\\n", "\\u0061"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(TEXTS, TEXTS.filter(bool), TEXTS, st.sampled_from(["NFC", "NFD", "NFKC"]), st.booleans())
def test_prefilters_lose_no_match_and_every_match_is_masked(prefix, value, suffix, form, upper):
    text = prefix + unicodedata.normalize(form, value.upper() if upper else value) + suffix
    matched_values = ForbiddenStrings([value]).find_values(text)
    assert find_forbidden(text, [value]) == matched_values
    assert ("[masked]" in make_mask(value).value(Reply(text)).text) == bool(matched_values)
    assert matched_values or value not in text


@pytest.mark.parametrize(
    ("text", "value"),
    [("istanbul", "İstanbul"), ("KIRMIZI", "k\u0131rm\u0131z\u0131"), ("GİZLİ", "gizli")],
)
def test_forbidden_string_matches_turkish_letter_case(text, value):
    assert find_forbidden(text, [value]) == {value}
    assert make_mask(value).text(text) == "[masked]"
