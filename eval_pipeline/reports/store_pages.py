"""Render the pages of `eval-pipeline view`: the suites, one suite's history, and a comparison."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode

import jinja2

from eval_pipeline.model.statistics import Comparison
from eval_pipeline.reports import formatting
from eval_pipeline.reports.html import compute_csp_hash, concatenate_assets, create_environment
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.store_summary import (
    EvaluationSummary,
    SuiteKey,
    SuiteSummary,
    sum_spends,
)
from eval_pipeline.stats.formatting import describe_removed_cases, format_count, format_p_value
from eval_pipeline.store import Record
from eval_pipeline.transport.secrets import scrub_secrets

PAGE_SIZE = 50
# The suites that need attention come first.
_STATUS_ORDER = "failed", "no verdict", "unreadable", "inconclusive", "passed"


class TrendPoint(NamedTuple):
    """`x` and `y` are percentages of the plot area. `y` is None without a verdict."""

    x: float
    y: float | None
    evaluation: EvaluationSummary


def render_suites_page(location: str, suites: Sequence[SuiteSummary]) -> str:
    """Return the page that has one row for each of `suites`, from the store at `location`."""
    ordered = sorted(suites, key=lambda suite: _STATUS_ORDER.index(_get_status(suite.recent[0])))
    counts = Counter(_get_status(suite.recent[0]) for suite in ordered)
    return _render_page("suites", location=location, suites=ordered, counts=counts)


def render_history_page(
    key: SuiteKey,
    suite: SuiteSummary | None,
    evaluations: Sequence[EvaluationSummary],
    next_id: str | None,
) -> str:
    """Return the page of one suite.

    Args:
        key: The suite.
        suite: Its trend, or None if it has only candidates.
        evaluations: Up to PAGE_SIZE rows, newest first. Any further ones serve only as baselines.
        next_id: The first id of the next page, or None on the last page.
    """
    return _render_page(
        "history",
        key=key,
        suite=suite,
        evaluations=evaluations,
        row_count=sum(not next_id or summary.id > next_id for summary in evaluations),
        next_id=next_id,
    )


def render_comparison_page(comparison: Comparison, before: Record, after: Record) -> str:
    """Return the page of `comparison`, masked with the forbidden strings of both evaluations."""
    masks = Mask(before.suite), Mask(after.suite)
    return _render_page(
        "comparison",
        comparison=comparison,
        before=before,
        after=after,
        mask_text=lambda text: masks[0].text(masks[1].text(text)),
    )


def render_error_page(title: str, message: str) -> str:
    """Return a page that displays `message`, with secrets removed."""
    return _render_page("error", title=title, message=message)


def _get_status(summary: EvaluationSummary) -> str:
    if summary.verdict:
        return summary.verdict.outcome
    return "unreadable" if summary.error else "no verdict"


def _format_suite_title(key: SuiteKey, summaries: Sequence[EvaluationSummary]) -> str:
    """Prefer the names in a header, because a long name's path segment is truncated."""
    header = next((summary.header for summary in summaries if summary.header), None)
    if header:
        return "/".join(filter(None, (header.platform, header.suite)))
    return "/".join(unquote(segment) for segment in key if segment != "_")


def _build_history_url(key: SuiteKey, **parameters: str) -> str:
    return "/suite?" + urlencode({"platform": key.platform, "name": key.suite, **parameters})


def _find_baseline(summaries: Sequence[EvaluationSummary]) -> EvaluationSummary | None:
    """Return the first of `summaries` that scored a case of the deployed agent."""
    for summary in summaries:
        cases = summary.verdict.cases if summary.verdict else None
        if cases and cases.unknown < cases.total and not summary.is_candidate:
            return summary
    return None


def _compute_trend(suite: SuiteSummary) -> list[TrendPoint]:
    """The y axis spans 0 to 1 for every suite, so that rows are comparable."""
    step = 100 / max(1, len(suite.recent) - 1)
    return [
        TrendPoint(
            round(100 - index * step, 2),
            round(100 * (1 - summary.verdict.score), 2) if summary.verdict else None,
            summary,
        )
        for index, summary in enumerate(suite.recent)
    ][::-1]


def _render_page(name: str, **variables: Any) -> str:
    return _load_environment().get_template(f"store_{name}.html.jinja").render(**variables)


@functools.cache
def _load_environment() -> jinja2.Environment:
    environment = create_environment()
    style = concatenate_assets(("page.css", "overview.css", "store.css"))
    theme_script = concatenate_assets(("theme.js",))
    environment.filters.update(p_value=format_p_value, scrub=scrub_secrets)
    environment.globals.update(
        style=style,
        theme_script=theme_script,
        policy=(
            f"default-src 'none'; style-src {compute_csp_hash(style)}; "
            f"script-src {compute_csp_hash(theme_script)}; img-src data:; base-uri 'none'; "
            "form-action 'self'"
        ),
        formatting=formatting,
        format_count=format_count,
        describe_removed_cases=describe_removed_cases,
        get_status=_get_status,
        format_suite_title=_format_suite_title,
        build_history_url=_build_history_url,
        find_baseline=_find_baseline,
        compute_trend=_compute_trend,
        sum_spends=sum_spends,
    )
    return environment
