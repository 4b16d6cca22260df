"""Case and agent text is escaped in every output, and no output contains a secret."""

import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet
import pytest
from aiohttp import web
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from eval_pipeline.model import Case, Check, Expected, Failure, Reply, Score, ToolCall, Turn
from eval_pipeline.reports import Report
from eval_pipeline.store import Store
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_report,
    make_case,
    make_contains_check,
    make_suite,
    render_terminal,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import write_evalsuite

MARKUP = [
    "</script><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)><!--<script>',
    "<!-- data -->{{ 7 * 7 }}]]>&amp;",
    "![x](http://127.0.0.1/x.png) | `a` **b**",
    "=HYPERLINK(A1,2)",
    "__proto__",
]
CONTROLS = "\x1b[2J\x1b]0;title\x07\x00\x08\r\n::error::x\x9b\u202e\u2028\uffff"
TEXTS = [*MARKUP, CONTROLS]


def build_hostile_report(store):
    """Use each text as a case's name, tag, query, reference, reply, context, call and reason."""
    cases = [
        Case(
            text,
            (
                Turn(
                    text, text, (make_contains_check(f"{text}!"), Check(JUDGED)), Expected((text,))
                ),
            ),
            tags=(text,),
            description=text,
        )
        for text in TEXTS
    ]
    unplanned = Case(MARKUP[1] + CONTROLS, (Turn("1", "?"),))
    suite = make_suite([*cases, unplanned], judges=MARKUP[:2], name=MARKUP[0] + CONTROLS)

    def make_reply(trial, turn):
        text = trial.case
        return Reply(text, (text,), ((ToolCall(text, {text: text}),),), model=text)

    def grade(trial, turn, judge):
        return Score(0.6 if judge == MARKUP[0] else 0, trial.case)

    build_report(suite, lambda trial, _: f"{trial.case}!", lambda *_: Score(1), store)
    return build_report(suite, make_reply, grade, store)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return build_hostile_report(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def pages(report):
    return {"hostile": Path(report.record.reports.locate_file("report.html"))}


def read_outputs(report):
    """Return every default output as text, with Parquet decoded to JSON."""
    files = {
        name: report.record.reports.read_file(name) for name in report.record.reports.list_names()
    }
    rows = pyarrow.parquet.read_table(io.BytesIO(files.pop("results.parquet"))).to_pylist()
    texts = {name: content.decode() for name, content in files.items()}
    parquet = json.dumps(rows, default=str, ensure_ascii=False)
    return texts | {
        "results.parquet": parquet,
        "terminal": render_terminal(report, every_case=True),
    }


def test_parquet_and_json_preserve_text(report):
    texts = read_outputs(report)
    rows = [row for row in json.loads(texts["results.parquet"]) if row["metric"] == JUDGED]
    assert [(r["case"], r["response"], r["judges"][0]["reason"]) for r in rows] == [
        (t, t, t) for t in TEXTS
    ]
    assert [(e["name"], e["output"]) for e in json.loads(texts["results.json"])] == [
        (t, t) for t in TEXTS
    ]
    assert json.loads(texts["score.json"])["failedCount"] == len(TEXTS)


def test_junit_parses(report):
    root = ElementTree.fromstring(report.record.reports.read_file("junit.xml"))
    assert [test.get("name") for test in root.iter("testcase")][:-1] == MARKUP
    assert {element.tag for element in root.iter()} == {"testsuite", "testcase", "failure"}


def test_terminal_output_has_no_control_sequences_or_ci_commands(report):
    text = render_terminal(report, every_case=True)
    assert all(markup in text for markup in MARKUP)
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\u2028]|^ *::", text, re.MULTILINE)


def test_markdown_has_no_injected_elements(report):
    page = MarkdownIt("commonmark").enable("table").render(read_outputs(report)["summary.md"])
    allowed_tags = "h2 h3 p strong ul li pre code table thead tbody tr th td"
    assert set(re.findall(r"<([^/ >]+)", page)) <= set(allowed_tags.split())
    assert "&lt;script&gt;alert(1)" in page


def test_forbidden_string_is_masked_in_all_outputs():
    secret = "4111222233334444"
    forbids = Check("assert:not_contains", options={"values": [secret[:8]]})
    call = ToolCall("pay", {secret: int(secret)}, [secret], secret)
    leaky = Reply(f"it is {secret}", (secret,), ((call,),), details={"note": secret})
    expected = Expected((secret,), ((secret,),), (secret,), (((call,),),), secret)
    cases = [
        make_case("guard", forbids),
        make_case("other", make_contains_check("absent"), Check(JUDGED)),
        make_case(
            "own", forbids, make_contains_check(f"{secret}!"), query=secret, expected=expected
        ),
        make_case("error"),
    ]
    report = build_report(
        make_suite(cases, judges=("one", "two")),
        lambda t, _: Failure("Server", f"HTTP 500 {secret}") if t.case == "error" else leaky,
        lambda *_: Score(0, f"it gave away {secret}"),
    )
    texts = read_outputs(report)
    assert [name for name, text in texts.items() if secret[:8] in text or secret[8:] in text] == []
    assert [name for name, text in texts.items() if "masked" not in text] == ["score.json"]


def test_echoed_key_is_redacted_and_lone_surrogate_is_replaced(server, monkeypatch):
    key = "sk-live-0123456789abcdef"
    monkeypatch.setenv("EVAL_PIPELINE_API_KEY", key)
    server.handler = lambda request: (
        f"half \ud83d pair {request.headers['authorization']}"
        if request.query == "reply"
        else web.Response(status=400, text=f"bad key {request.headers['authorization']}")
    )
    cases = [{"name": name, "input": name, "expectContains": ["x"]} for name in ("reply", "error")]
    cli_result = cli("run", write_evalsuite(server.url, cases))
    texts = read_outputs(Report.from_record(Store().find("last"))) | {
        "run": cli_result.out + cli_result.err
    }
    assert cli_result.code == 1
    assert [name for name, text in texts.items() if key in text] == []
    for name in ("results.parquet", "results.json", "report.html"):
        assert "half \ufffd pair Bearer [credential removed]" in texts[name]


def test_html_renders_markup_as_text(open_report):
    with open_report("hostile") as page:
        expect(page.locator("h1")).to_contain_text(MARKUP[0])
        for n, text in enumerate(MARKUP):
            page.locator("#list a").nth(n).click()
            for part in ("h3", ".query", ".context", ".call code", ".votes .text >> nth=0"):
                assert page.locator(f"#detail {part}").text_content() == text
        page.locator("#list a").last.click()
        expect(page.locator("#detail .query")).to_contain_text(r"\u001b[2J")
        assert page.locator("img, script:not([type])").count() == 0
        for part in ("#changes .case", "#by-tag a"):
            page.locator(part, has_text="onerror").click()
            expect(page.locator("#detail h3")).to_have_text(MARKUP[1])
        page.reload()
        expect(page.locator("#list b")).to_have_text([MARKUP[1]])
