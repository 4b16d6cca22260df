"""The assertion message and the notebook table of an evaluation. Both have masked text only."""

from collections.abc import Iterator, Sequence
from html import escape

from eval_pipeline.model.text import sanitize_line, truncate_text
from eval_pipeline.model.verdict import CaseOutcome
from eval_pipeline.reports import formatting
from eval_pipeline.reports.causes import explain_trial, find_cause_result, get_turn_number
from eval_pipeline.reports.report import Report, TrialReport
from eval_pipeline.reports.score_change import load_score_change
from eval_pipeline.stats.formatting import describe_statistics

MAX_EXPLAINED_TRIALS, MAX_NAMED_TRIALS, MAX_TABLE_ROWS = 20, 100, 50
MAX_TEXT_LENGTH, MAX_LINE_LENGTH = 300, 2000

_COLORS = {
    "passed": "#1a7f37",
    "failed": "#cf222e",
    "unknown": "#9a6700",
    "inconclusive": "#9a6700",
}
_CELL_STYLE = "text-align:left;vertical-align:top;min-width:7em;overflow-wrap:anywhere"


def format_assertion_message(report: Report, report_location: str) -> str:
    """Return the verdict, its reason and the failed and unknown cases, as lines of plain text."""
    verdict, counts = report.verdict, formatting.count_cases(report)
    lines = [
        f"{report.evaluation.suite} {'is ' * (verdict.outcome == 'inconclusive')}"
        f"{verdict.outcome}: {verdict.reason}",
        *_iter_summary_lines(report),
        "",
    ]
    trials = _select_trials(report, ("failed", "unknown"), MAX_NAMED_TRIALS)
    for trial in trials[:MAX_EXPLAINED_TRIALS]:
        required = " (required)" if trial.case.required else ""
        lines.append(f"{trial.outcome.upper()} {_format_label(report, trial)}{required}")
        lines += [f"  {reason}" for reason in _iter_reasons(report, trial)]
        if response := _get_exchange(trial)[1]:
            lines.append(f"  response: {_truncate_line(response)}")
    if labels := [_format_label(report, trial) for trial in trials[MAX_EXPLAINED_TRIALS:]]:
        omitted_count = counts.failed + counts.unknown - len(trials)
        suffix = f" and {omitted_count:,} more" if omitted_count else ""
        lines.append(f"Also not passed: {', '.join(labels)}{suffix}")
    return "\n".join(map(sanitize_line, [*lines, f"Report: {report_location}"]))


def render_notebook_html(report: Report, report_location: str) -> str:
    """Return an HTML fragment with the verdict and a table of cases, the failed ones first."""
    verdict = report.verdict
    trials = _select_trials(report, ("failed", "unknown", "passed"), MAX_TABLE_ROWS)
    headers = "Case", "Outcome", "Query", "Response", "Reason"
    rows = ["".join(f'<th style="{_CELL_STYLE}">{header}</th>' for header in headers)]
    for trial in trials:
        cells = [
            _escape_line(_format_label(report, trial)),
            _render_outcome(trial.outcome),
            *(_escape_line(_truncate_line(text)) for text in _get_exchange(trial)),
            "<br>".join(map(_escape_line, _iter_reasons(report, trial))),
        ]
        rows.append("".join(f'<td dir="auto" style="{_CELL_STYLE}">{cell}</td>' for cell in cells))
    summary = [formatting.format_sentence(verdict.reason), *_iter_summary_lines(report)]
    footer = [f"Report: {report_location}"]
    if omitted_count := formatting.count_cases(report).total - len(trials):
        footer.insert(0, f"{omitted_count:,} more in the report, and in .results")
    # Without these classes, a notebook renders the text between two dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{_render_outcome(verdict.outcome)} <b>{_escape_line(report.evaluation.suite)}</b><br>"
        f"{'<br>'.join(map(_escape_line, summary))}</p>"
        f"<table><thead><tr>{rows[0]}</tr></thead>"
        f"<tbody>{''.join(f'<tr>{row}</tr>' for row in rows[1:])}</tbody></table>"
        f"<p>{'<br>'.join(map(_escape_line, footer))}</p></div>"
    )


def _iter_summary_lines(report: Report) -> Iterator[str]:
    verdict = report.verdict
    yield f"{formatting.describe_counts(report)}; {formatting.format_score(verdict)}"
    if change := load_score_change(report.record, verdict):
        yield str(change)
    for line in (*describe_statistics(verdict), *formatting.iter_warnings(verdict)):
        yield truncate_text(line, MAX_LINE_LENGTH)


def _select_trials(
    report: Report, outcomes: Sequence[CaseOutcome], max_count: int
) -> list[TrialReport]:
    """Return the first `max_count` trials by the order of `outcomes`, then by case order."""
    counts = formatting.count_cases(report)
    remaining_counts: dict[CaseOutcome, int] = {}
    for outcome in outcomes:
        free_count = max_count - sum(remaining_counts.values())
        remaining_counts[outcome] = min(getattr(counts, outcome), free_count)
    trials = []
    for trial in report.iter_trials():
        is_sampled = trial.transcript or not report.verdict.estimate
        if is_sampled and remaining_counts.get(trial.outcome):
            remaining_counts[trial.outcome] -= 1
            trials.append(trial)
        if not any(remaining_counts.values()):
            break
    return sorted(trials, key=lambda t: (outcomes.index(t.outcome), not t.case.required))


def _iter_reasons(report: Report, trial: TrialReport) -> Iterator[str]:
    if trial.outcome == "passed":
        return
    for title, text in explain_trial(trial, report.verdict, report.record.suite.panel).items():
        result = find_cause_result(trial, title)
        turn_number = get_turn_number(trial, result)
        if result and result.status == "ERROR" and trial.transcript and trial.replies:
            title = f"{title} ({result.metric})"
        yield f"{title}{f', turn {turn_number}' if turn_number else ''}: {_truncate_line(text)}"


def _get_exchange(trial: TrialReport) -> tuple[str, str]:
    """Return the query and response of the first turn that did not pass, or else of the last."""
    turn_ids = (r.turn for r in trial.results if r.status != "PASS" and r.turn is not None)
    turn, reply = trial.get_exchange(next(turn_ids, trial.case.turns[-1].id))
    simulation = trial.case.simulation
    query = simulation.goal if simulation else turn.query if turn else ""
    return query, reply.text if reply else ""


def _format_label(report: Report, trial: TrialReport) -> str:
    return formatting.truncate_name(report.format_label(trial.trial))


def _truncate_line(text: str) -> str:
    return " ".join(truncate_text(text, MAX_TEXT_LENGTH).split())


def _escape_line(text: str) -> str:
    return escape(sanitize_line(text))


def _render_outcome(outcome: str) -> str:
    style = f"color:#fff;background:{_COLORS[outcome]};padding:1px 6px;border-radius:4px"
    return f'<b style="{style};white-space:nowrap">{outcome.capitalize()}</b>'
