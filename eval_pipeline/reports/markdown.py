"""Render `summary.md`, for pull requests and CI job pages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from eval_pipeline.model import Verdict
from eval_pipeline.model.score_format import format_rate
from eval_pipeline.model.statistics import Comparison
from eval_pipeline.model.text import sanitize_line, truncate_text
from eval_pipeline.reports import formatting
from eval_pipeline.reports.breakdown import BreakdownRow
from eval_pipeline.reports.case_titles import apply_titles
from eval_pipeline.reports.overview import Overview, load_overview
from eval_pipeline.reports.report import Report
from eval_pipeline.reports.score_change import load_score_change
from eval_pipeline.stats.formatting import (
    describe_statistics,
    format_difference,
)

MAX_SUMMARY_BYTES = 60_000  # GitHub limits a comment to 65,536 characters
MAX_CAUSES, MAX_REASONS, MAX_NAMES, MAX_ROWS = 8, 5, 5, 20
MAX_REASON_LENGTH, MAX_LINE_LENGTH = 240, 600

_OUTCOME_ICONS = {"passed": "✅", "failed": "❌", "inconclusive": "⚠️"}
_TRUNCATION_NOTICE = b"\n\nThe rest is in `report.html`.\n"
_MARKUP = re.compile(r"[\\`*\[\]|~$#{}]|(?<![^\W_])_|_(?![^\W_])|^[-+=:]")
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](?: |$))")
# GitHub autolinks URLs, mentions and issue references after it resolves escapes, so a word joiner
# is inserted at these positions.
_AUTOLINK_POSITIONS = re.compile(
    r"(?<=:)(?=//)|(?<=www)(?=\.)|(?<=#)(?=\d)|(?<=@)(?=\S)(?!(?<=pass@)\d+ )", re.IGNORECASE
)
_WORD_JOINER = "\u2060"


def escape_markdown(text: str) -> str:
    """Return `text` as one line that renders verbatim in a paragraph or table cell.

    The result produces no markup, link or mention.
    """
    line = _AUTOLINK_POSITIONS.sub(_WORD_JOINER, sanitize_line(text).strip())
    line = _LIST_NUMBER.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", line))
    return escape(line, quote=False)


def render_markdown(report: Report) -> bytes:
    verdict, overview = report.verdict, load_overview(report)
    agents = overview.agents
    statistics = [apply_titles(line, overview.titles) for line in describe_statistics(verdict)]
    blocks = [
        *_render_verdict(report, statistics[:1]),
        escape_markdown(str(load_score_change(report.record, verdict) or "")),
        *_render_changes(overview),
        *_render_causes(overview, verdict),
        *(
            f"{hint.purpose}:\n\n```\n{sanitize_line(hint.command)}\n```"
            for hint in formatting.iter_rerun_hints(report)
        ),
        "### Details",
        _render_list(statistics[1:]),
        _render_breakdown("Agent", "Score", agents if len(agents) > 1 else []),
        _render_breakdown("Metric", "Mean", overview.metrics),
        _render_differences(verdict.baseline, len(agents) > 1) if verdict.baseline else "",
        _render_list(
            [
                *formatting.iter_usage_lines(verdict),
                *formatting.iter_warnings(verdict),
                formatting.describe_scope(report) or "",
            ]
        ),
        f"Evaluation `{report.evaluation.id}`\n",
    ]
    content = "\n\n".join(filter(None, blocks)).encode()
    if len(content) > MAX_SUMMARY_BYTES:
        return (
            content[: MAX_SUMMARY_BYTES - len(_TRUNCATION_NOTICE)].rpartition(b"\n\n")[0]
            + _TRUNCATION_NOTICE
        )
    return content


def _render_verdict(report: Report, statistics_lines: Sequence[str]) -> Iterator[str]:
    verdict, suite = report.verdict, _escape_line(report.evaluation.suite)
    yield f"## {_OUTCOME_ICONS[verdict.outcome]} {verdict.outcome.capitalize()}: {suite}"
    score = formatting.format_score(verdict).capitalize()
    reason = apply_titles(verdict.reason, load_overview(report).titles)
    yield f"**{score}.** {_escape_line(formatting.format_sentence(reason))}"
    yield _render_list([formatting.describe_counts(report), *statistics_lines])


def _render_changes(overview: Overview) -> Iterator[str]:
    if not overview.previous:
        if overview.history_note:
            yield _escape_line(f"No earlier result: {overview.history_note}.")
        return
    lines = [
        f"- **{trials.count:,} {change}**: "
        + _escape_line(formatting.format_trial_names(trials, MAX_NAMES, overview.titles))
        for change, trials in overview.changes.items()
    ]
    if overview.removed_count:
        counts, names = formatting.describe_removal(overview, MAX_NAMES)
        lines.append(f"- **{counts}**" + (names and f": {_escape_line(names)}"))
    yield f"### Since {_escape_line(overview.previous)}"
    yield "\n".join(lines) or "No case newly fails or passes."


def _render_causes(overview: Overview, verdict: Verdict) -> Iterator[str]:
    if causes := overview.causes:
        yield "### What broke"
    for cause in causes[:MAX_CAUSES]:
        yield f"**{formatting.format_cause_count(cause, verdict)}**: {_escape_line(cause.title)}"
        lines = [
            formatting.format_reason(reason, 3, MAX_REASON_LENGTH, overview.titles)
            for reason in cause.reasons[:MAX_REASONS]
        ]
        omitted_count = cause.count_omitted_trials(MAX_REASONS)
        yield _render_list([*lines, f"and {omitted_count:,} more" if omitted_count else ""])
    if causes[MAX_CAUSES:]:
        yield f"And {len(causes) - MAX_CAUSES:,} more causes."


def _render_breakdown(title: str, measure: str, breakdown: Sequence[BreakdownRow]) -> str:
    headers = [title, "Passed", "Failed", "Unknown", f"{measure} (95% interval)"]
    rows = [
        [
            formatting.format_row_name(row),
            *(f"{n:,}" for n in (row.cases.passed, row.cases.failed, row.cases.unknown)),
            formatting.format_row_score(row),
        ]
        for row in breakdown
    ]
    return _render_table(headers, rows)


def _render_differences(comparison: Comparison, with_agent: bool) -> str:
    rows = [
        [
            f"{d.measure} ({d.agent})" if with_agent else d.measure,
            format_rate(d.before),
            format_rate(d.after),
            format_difference(d.change) + (f" ({d.interval})" if d.interval else ""),
            d.finding,
        ]
        for d in comparison.differences
    ]
    return _render_table(["Against the baseline", "Before", "After", "Change", "Finding"], rows)


def _render_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [headers, [":--", *["--:"] * (len(headers) - 1)]]
    lines += [[_escape_line(cell) for cell in row] for row in rows[:MAX_ROWS]]
    if rows[MAX_ROWS:]:
        lines.append([f"and {len(rows) - MAX_ROWS:,} more"])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _render_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape_line(line)}" for line in lines if line)


def _escape_line(text: str) -> str:
    return escape_markdown(truncate_text(text, MAX_LINE_LENGTH))
