"""The verdict's statistics appear in the HTML, Markdown and terminal outputs."""

import html
import re

from eval_pipeline.model import Case, Check, Expected, Score, Turn
from eval_pipeline.reports import Report
from eval_pipeline.store import Store
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_report,
    make_case,
    make_suite,
    render_terminal,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


def read_outputs(report):
    """Return the visible text of the HTML, Markdown and terminal outputs."""
    page = report.record.reports.read_file("report.html").decode().partition("<body>")[2]
    words = html.unescape(re.sub("<[^>]*>", " ", page.partition("<script")[0])).split()
    markdown = report.record.reports.read_file("summary.md").decode().replace("\\", "")
    return " ".join(words), markdown, render_terminal(report)


def test_intervals_repeats_baseline_ranking_and_agreement():
    names = [*(f"c{n}" for n in range(20)), "wobbly", "contested"]
    cases = [make_case(name, Check(JUDGED), expected=Expected(("x",))) for name in names]
    options = {"agents": ("good", "poor"), "judges": ("one", "two"), "repeats": 2}
    baseline = build_report(
        make_suite(cases, **options), lambda *_: "x", lambda *_: Score(1)
    ).evaluation

    def grade(trial, _, judge):
        if trial.case == "contested":
            return Score(1 if judge == "one" else 0.25)
        return Score(trial.repeat - 1 if trial.case == "wobbly" else int(trial.agent == "good"))

    report = build_report(make_suite(cases, baseline=baseline.id, **options), lambda *_: "x", grade)
    verdict = report.verdict
    for text in read_outputs(report):
        assert str(verdict.interval) in text
        assert all(str(metric.mean_interval) in text for metric in verdict.metrics)
        assert re.search(r"pass@2.*pass\^2.*flaky.*wobbly", text, re.IGNORECASE | re.DOTALL)
        assert re.search(r"(Against the baseline|Against \S+): +worse", text)
        assert re.search(r"regressed.*c0", text, re.IGNORECASE)
        assert re.search(r"Ranking.*1\.? good.*2\.? poor", text)
        assert re.search(r"judges agree on 84 of 88 results.*disputed:? contested", text)


def test_early_stop_shows_estimate_and_no_unknown_cases(server):
    cli("run", write_evalsuite(server.url, make_echo_cases(400)), "--stop-early")
    report = Report.from_record(Store().find("last"))
    estimate = report.verdict.estimate
    for text in read_outputs(report):
        assert f"estimate from {estimate.sampled} of 400 cases" in text
        assert str(estimate.interval) in text
        assert "--resume" not in text
        assert not re.search(r"[1-9]\d* unknown", text)
    assert b'"unsampled"' in report.record.reports.read_file("report.html")


def test_suite_without_metrics_has_reports():
    report = build_report(make_suite([Case("idle", (Turn("1", "?"),))]), lambda *_: "x")
    for text in read_outputs(report):
        assert "The suite has no case with a metric" in text
