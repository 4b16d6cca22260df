"""Forbidden strings that are written with inline HTML tags or character references."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.model.forbidden import ForbiddenStrings, find_forbidden

TAGS = "", "<b>", "</EM>", "<wbr/>", "<!-- a > b -->", '<a\nhref="x?a>b">', "<span title=it's>"
spellings = st.tuples(
    *(
        st.sampled_from(
            [f"{form}{tag}" for form in (c, f"&#{ord(c)};", f"&#x{ord(c):X};") for tag in TAGS]
        )
        for c in "hunter2"
    )
).map("".join)


@given(spellings)
def test_every_spelling_is_found(text):
    assert find_forbidden(text, ["hunter2"]) == {"hunter2"}
    assert ForbiddenStrings(["hunter2"]).may_occur_in({"reply": text})


@pytest.mark.parametrize(
    ("text", "value", "is_found"),
    [
        ("AT&amp;T", "AT&T", True),
        ("top&nbsp;secret", "top secret", True),
        ("top<br>secret", "top secret", True),
        ("hun\\u003cb\\u003eter2", "hunter2", True),
        ('<a href="hunter2">', "hunter2", True),
        ("<td>hun</td><td>ter2</td>", "hunter2", False),
        ("hun&lt;b&gt;ter2", "hunter2", False),
        pytest.param('<a "<!--' * 50_000 + "&#" + "9" * 5000, "hunter2", False, id="unclosed"),
    ],
)
def test_html_is_read_as_rendered(text, value, is_found):
    assert bool(find_forbidden(text, [value])) == is_found


def test_case_fails_and_reports_are_masked():
    replies = "It is hun<b>ter2</b>, ok", "It is hunter&#50;, ok"
    rows = [
        {"input": "Password?", "response": reply, "not_contains": "hunter2"} for reply in replies
    ]
    result = evaluate(rows, output_dir="out")
    assert result.cases.failed == 2
    assert set(result.results["response"]) == {"It is [masked], ok"}
    assert "ter2" not in Path("out/report.html").read_text()
