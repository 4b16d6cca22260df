import io
import re
from decimal import Decimal

import pytest

from eval_pipeline.model import Case, Check, Cost, Expected, Failure, Reply, Score, Turn
from eval_pipeline.reports.terminal import print_summary
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_outcome_report,
    build_report,
    make_case,
    make_contains_check,
    make_suite,
    render_terminal,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


class Terminal(io.StringIO):
    def isatty(self):
        return True


def parse_reasons(text):
    return [line[4:] for line in text.splitlines() if line.startswith("  - ")]


def test_summary_order_is_verdict_changes_causes():
    build_outcome_report(a=True, b=False, c=False)
    text = render_terminal(build_outcome_report(a=False, b=True, c=False))
    assert text.startswith("FAILED  smoke  score 0.3333\n")
    assert text.index("1 newly failing: a") < text.index("2 failed  assert:contains")
    assert parse_reasons(text) == ['a, c (1 new): the reply lacks "yes"']


def test_outage_is_reported_in_one_line(server):
    server.handler = lambda request: 401
    cli_result = cli("run", write_evalsuite(server.url, make_echo_cases(300)))
    [line] = parse_reasons(cli_result.out)
    assert "300 unknown  No reply" in cli_result.out
    assert "and 297 more" in line and "HTTP 401" in line


def test_errors_are_grouped_ignoring_request_id_but_not_status():
    def make_failure(trial, _):
        n = int(trial.case)
        return Failure("Server", f"HTTP {502 if n else 500} request {n * 7919:08x} at 10:00:{n:02}")

    lines = parse_reasons(
        render_terminal(
            build_report(make_suite(make_case(str(n)) for n in range(40)), make_failure)
        )
    )
    assert [re.search(r"HTTP \d+", line)[0] for line in lines] == ["HTTP 502", "HTTP 500"]


def test_reasons_quote_failing_judge_and_name_erroring_judge():
    cases = [make_case(name, Check(JUDGED, 0.7), expected=Expected(("x",))) for name in "ab"]
    grades = {
        ("a", "kind"): Score(0.6, "Nearly."),
        ("a", "harsh"): Score(0.2, "Wrong year."),
        ("b", "kind"): Score(1, "Fine."),
        ("b", "harsh"): Failure("RateLimit", "HTTP 429"),
    }
    suite = make_suite(cases, judges=("kind", "harsh"))
    report = build_report(suite, lambda *_: "text", lambda t, _, judge: grades[t.case, judge])
    assert parse_reasons(render_terminal(report)) == [
        "a: mean score 0.4, needs 0.7; 0 of 2 judges gave 0.7 or more: Wrong year.",
        "b: harsh: RateLimit: HTTP 429",
    ]


def test_failure_list_is_truncated_unless_every_case_is_set():
    suite = make_suite(make_case(f"c{n}", make_contains_check(f"word {n}")) for n in range(50))
    report = build_report(suite, lambda *_: "no")
    assert parse_reasons(render_terminal(report))[3:] == ["and 47 more"]
    assert "--all" in render_terminal(report)
    assert len(parse_reasons(render_terminal(report, every_case=True))) == 50


def test_summary_lists_agents_metrics_usage_and_warnings():
    cases = [
        make_case("a", make_contains_check("yes"), Check("assert:answered")),
        Case("idle", (Turn("1", "?"),)),
    ]
    replies = {
        "old": Reply("yes", latency=0.5, cost=Cost(Decimal("1.5"), "m")),
        "new": Reply("ye", latency=1.5, stop_reason="max_tokens"),
    }
    text = render_terminal(
        build_report(make_suite(cases, agents=("old", "new")), lambda t, _: replies[t.agent])
    )
    assert re.search(r"\n  new +0 +1 +0 ", text)
    assert re.search(r"\n  assert:contains \(old\) +1 +0 +0 ", text)
    assert "Latency: median 1.0 s" in text
    assert "Cost: agent $1.50 and 1 unpriced" in text
    assert "1 reply was cut off" in text
    assert "1 case with no metric did not count: idle" in text


@pytest.mark.parametrize(
    ("environment", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_does_not_change_text(monkeypatch, environment, coloured):
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | environment).items():
        monkeypatch.setenv(name, value)
    report, terminal = build_outcome_report(a=False, b=None), Terminal()
    print_summary(report, terminal)
    assert ("\x1b[" in terminal.getvalue()) == coloured
    assert re.sub("\x1b\\[[0-9;]+m", "", terminal.getvalue()) == render_terminal(report)


def test_unencodable_character_is_escaped():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    print_summary(build_outcome_report(café=False), stream)
    assert rb"caf\xe9" in stream.buffer.getvalue()


def test_rerun_hint_reruns_only_failed_cases(server):
    path = write_evalsuite(server.url, make_echo_cases(5, failing=2))
    hint = re.search("add to your run command: (.*)", cli("run", path).out)[1]
    server.requests.clear()
    cli("run", path, *hint.split())
    assert sorted(server.queries) == ["say 0", "say 1"]
