import re

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from eval_pipeline.model.text import sanitize_line
from eval_pipeline.reports.markdown import MAX_SUMMARY_BYTES, escape_markdown, render_markdown
from eval_pipeline_tests.reports.helpers import (
    build_outcome_report,
    build_report,
    make_case,
    make_contains_check,
    make_suite,
)

GFM = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [
    *"\\`*_[]()<>!|~$#&;:@-+=.1a \n\t\x1b",
    "://",
    "www.",
    "&lt;",
    "<b>",
    "---",
    "1. ",
    "![x](y)",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
@example("1) one")
@example("a\\|b")
@example("__init__ snake_case")
def test_escaped_text_renders_verbatim_in_paragraph_list_and_table(text):
    expected = sanitize_line(text).strip().replace("\u2060", "")
    for template in ("{}", "- {}", "| {} |\n|-|"):
        tokens = GFM.parse(template.format(escape_markdown(text)))
        if expected:
            assert [t.type for t in tokens] == [t.type for t in GFM.parse(template.format("x"))]
        parts = [child for token in tokens for child in token.children or ()]
        assert {part.type for part in parts} <= {"text"}
        assert "".join(part.content for part in parts).replace("\u2060", "") == expected


def test_urls_mentions_and_references_are_not_autolinked():
    text = escape_markdown("https://a.example WWW.a.example me@a.example @team #12")
    assert not re.search(r"://|www\.|@\w|#\d", text, re.IGNORECASE)


def test_summary_has_verdict_changes_causes_and_table():
    build_outcome_report(a=True, b=True)
    page = GFM.render(
        build_outcome_report(a=False, b=True).record.reports.read_file("summary.md").decode()
    )
    assert page.startswith("<h2>❌ Failed: smoke</h2>")
    assert "<li><strong>1 newly failing</strong>: a</li>" in page
    assert "<li>a (new): the reply lacks &quot;yes&quot;</li>" in page
    assert ">assert:contains</td>" in page
    assert "not the agent's tools" in page


def test_summary_fits_github_comment_limit():
    cases = [
        make_case(f"{n}{'<' * 300}", make_contains_check(f"{n}{'&' * 900}")) for n in range(30)
    ]
    agents = [f"{n}{'&' * 100}" for n in range(25)]
    report = build_report(make_suite(cases, agents=agents, name="&" * 5000), lambda *_: "no")
    assert len(render_markdown(report)) <= MAX_SUMMARY_BYTES


def test_truncated_summary_ends_with_notice(monkeypatch):
    monkeypatch.setattr("eval_pipeline.reports.markdown.MAX_SUMMARY_BYTES", 200)
    content = render_markdown(build_outcome_report(a=False))
    assert len(content) <= 200
    assert content.decode().endswith("\n\nThe rest is in `report.html`.\n")
