"""Print the summary for the `run` and `show` commands."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

from eval_pipeline.model.text import sanitize_line, truncate_text
from eval_pipeline.reports import formatting
from eval_pipeline.reports.breakdown import BreakdownRow
from eval_pipeline.reports.case_titles import apply_titles
from eval_pipeline.reports.overview import Overview, compute_complete_overview, load_overview
from eval_pipeline.reports.report import Report
from eval_pipeline.reports.score_change import load_score_change
from eval_pipeline.stats.formatting import describe_statistics

MAX_CAUSES, MAX_REASONS, MAX_NAMES, MAX_ROWS = 6, 3, 3, 10
MAX_REASON_LENGTH, MAX_LINE_LENGTH = 200, 2000

_STYLES = {
    "passed": "1;32",
    "newly passing": "32",
    "failed": "1;31",
    "newly failing": "31",
    "inconclusive": "1;33",
    "unknown": "1;33",
    "newly unknown": "33",
    "title": "1",
    "quiet": "2",
}

Line = Sequence[str | tuple[str, str]]
"""Text segments, each a plain string or a (text, style name) pair."""


def print_summary(report: Report, stream: TextIO, *, every_case: bool = False) -> None:
    """Print the verdict, changes, causes and breakdowns. `every_case` lifts the list limits."""
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    overview = compute_complete_overview(report) if every_case else load_overview(report)
    statistics = [
        apply_titles(line, overview.titles) for line in describe_statistics(report.verdict)
    ]
    paragraphs: list[Iterator[Line]] = [
        _iter_verdict_lines(report, overview, statistics[:1]),
        _iter_change_lines(overview, every_case),
        _iter_cause_lines(report, overview, every_case),
        ([f"- {truncate_text(line, MAX_LINE_LENGTH)}"] for line in statistics[1:]),
        _iter_table_lines("Agent", "score", overview.agents, every_case),
        _iter_table_lines("Metric", "mean", overview.metrics, every_case),
        _iter_footer_lines(report),
    ]
    rendered = ("\n".join(_render_line(line, colour) for line in lines) for lines in paragraphs)
    text, encoding = "\n\n".join(filter(None, rendered)), stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _render_line(line: Line, colour: bool) -> str:
    segments = []
    for segment in line:
        text, style = (segment, "") if isinstance(segment, str) else segment
        code = _STYLES.get(style) if colour else None
        segments.append(
            f"\x1b[{code}m{sanitize_line(text)}\x1b[0m" if code else sanitize_line(text)
        )
    return "".join(segments).rstrip()


def _iter_verdict_lines(
    report: Report, overview: Overview, statistics_lines: Sequence[str]
) -> Iterator[Line]:
    verdict = report.verdict
    yield [
        (verdict.outcome.upper(), verdict.outcome),
        (f"  {report.evaluation.suite}", "title"),
        f"  {formatting.format_score(verdict)}",
    ]
    counts = formatting.describe_counts(report)
    reason = apply_titles(verdict.reason, overview.titles)
    for line in (formatting.format_sentence(reason), counts, *statistics_lines):
        yield [f"  {truncate_text(line, MAX_LINE_LENGTH)}"]
    if change := load_score_change(report.record, verdict):
        yield [f"  {change}"]


def _iter_change_lines(overview: Overview, every_case: bool) -> Iterator[Line]:
    if not overview.previous:
        if overview.history_note:
            yield [("No earlier result", "title"), f": {overview.history_note}"]
        return
    if not (overview.changes or overview.removed_count):
        yield [f"Since {overview.previous}: no case newly fails or passes"]
        return
    yield [(f"Since {overview.previous}", "title")]
    max_names = sys.maxsize if every_case else MAX_NAMES + 2
    for change, trials in overview.changes.items():
        names = formatting.format_trial_names(trials, max_names, overview.titles)
        yield [(f"  {trials.count:,} {change}", change), f": {names}"]
    if overview.removed_count:
        counts, names = formatting.describe_removal(overview, max_names)
        style = "unknown" if overview.removed_failing_count else ""
        yield [(f"  {counts}", style), names and f": {names}"]


def _iter_cause_lines(report: Report, overview: Overview, every_case: bool) -> Iterator[Line]:
    causes = overview.causes
    max_causes, max_reasons, max_names, max_length = (
        (sys.maxsize, sys.maxsize, sys.maxsize, MAX_LINE_LENGTH)
        if every_case
        else (MAX_CAUSES, MAX_REASONS, MAX_NAMES, MAX_REASON_LENGTH)
    )
    for cause in causes[:max_causes]:
        title = truncate_text(cause.title, formatting.MAX_NAME_LENGTH)
        count = formatting.format_cause_count(cause, report.verdict)
        yield [(count, cause.outcome), (f"  {title}", "title")]
        for reason in cause.reasons[:max_reasons]:
            text = formatting.format_reason(reason, max_names, max_length, overview.titles)
            yield [f"  - {text}"]
        if omitted_count := cause.count_omitted_trials(max_reasons):
            yield [(f"  - and {omitted_count:,} more", "quiet")]
    if causes[max_causes:]:
        yield [(f"and {len(causes) - max_causes:,} more causes", "quiet")]
    if causes[max_causes:] or any(cause.count_omitted_trials(max_reasons) for cause in causes):
        yield [(f"`eval-pipeline show {report.evaluation.id} --all` lists them all", "quiet")]


def _iter_table_lines(
    title: str, measure: str, rows: Sequence[BreakdownRow], every_row: bool
) -> Iterator[Line]:
    """Yield a breakdown table, unless it has one row or no scored case and so adds nothing."""
    if len(rows) < 2 or all(row.cases.unknown == row.cases.total for row in rows):
        return
    visible_rows = rows if every_row else rows[:MAX_ROWS]
    labels = [sanitize_line(formatting.format_row_name(row)) for row in visible_rows]
    width = max(map(len, [title, *labels]))
    yield [(f"{title:{width + 2}}  passed  failed  unknown  {measure} (95% interval)", "title")]
    for label, row in zip(labels, visible_rows, strict=True):
        cases = row.cases
        yield [
            f"  {label:{width}}  {cases.passed:6}",
            (f"  {cases.failed:6}", "failed" if cases.failed else "quiet"),
            (f"  {cases.unknown:7}", "unknown" if cases.unknown else "quiet"),
            f"  {formatting.format_row_score(row)}",
        ]
    if len(rows) > len(visible_rows):
        yield [(f"  and {len(rows) - len(visible_rows):,} more", "quiet")]


def _iter_footer_lines(report: Report) -> Iterator[Line]:
    yield from ([line] for line in formatting.iter_usage_lines(report.verdict))
    for line in formatting.iter_warnings(report.verdict):
        yield [("Note", "unknown"), f": {line}"]
    # The `run` command prints the resume command itself, because only it knows the user's flags.
    if hint := formatting.get_only_failed_hint(report):
        yield [f"{hint.purpose}: {hint.command}"]
