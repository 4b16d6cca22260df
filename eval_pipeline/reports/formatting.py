"""Text formatting shared by the HTML, terminal and Markdown reports. No result is escaped."""

import shlex
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

from eval_pipeline.model import Counts, Verdict
from eval_pipeline.model.case_summary import NOT_CONTAINS_METRIC
from eval_pipeline.model.text import truncate_text
from eval_pipeline.model.verdict import Spend
from eval_pipeline.reports.breakdown import BreakdownRow
from eval_pipeline.reports.case_titles import apply_titles
from eval_pipeline.reports.cause_accumulator import Cause, Reason, TrialList
from eval_pipeline.reports.overview import Overview, load_overview
from eval_pipeline.reports.report import Report
from eval_pipeline.stats.formatting import describe_removed_cases, format_count, format_name_list
from eval_pipeline.store.store import DEFAULT_STORE

MAX_NAME_LENGTH = 80
_CHAT_DRIVERS = frozenset({"openai", "anthropic"})


class RerunHint(NamedTuple):
    purpose: str
    command: str


def truncate_name(name: str) -> str:
    """Return `name` cut in the middle to `MAX_NAME_LENGTH`. Names often differ at the end."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    half = MAX_NAME_LENGTH // 2
    return f"{truncate_text(name, half)}{name[-half:]}"


def format_sentence(text: str) -> str:
    """Format a reason as a sentence. A name at its start keeps its letter case."""
    if text.startswith("passed "):  # avoid "passed" directly after the heading "Failed"
        return f"The agent {text}"
    return text[0].upper() + text[1:] if text.startswith(("no ", "the ", "estimated ")) else text


def format_score(verdict: Verdict) -> str:
    score = f"{'estimated score' if verdict.estimate else 'score'} {verdict.display_score}"
    return f"{score} with human labels" if verdict.labels else score


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def format_usd(usd: Decimal) -> str:
    """Format an amount in US dollars, with four decimals if it is below $1."""
    if 0 < usd < Decimal("0.0001"):
        return "under $0.0001"
    return f"${usd:,.2f}" if usd >= 1 or not usd else f"${usd:.4f}"


def format_trial_names(trials: TrialList, max_count: int, titles: Mapping[str, str]) -> str:
    """Join the first `max_count` labels. `titles` is `Overview.titles`."""
    labels = ", ".join(
        truncate_name(apply_titles(label, titles)) for label in trials.labels[:max_count]
    )
    return f"{labels} and {trials.count - max_count:,} more" if trials.count > max_count else labels


def describe_removal(overview: Overview, max_names: int) -> tuple[str, str]:
    """Return the numbers of removed and failing cases as a phrase, and the first names."""
    counts = describe_removed_cases(overview.removed_count, overview.removed_failing_count)
    cases = TrialList(overview.removed_count, overview.removed_ids)
    names = format_trial_names(cases, max_names, overview.titles) if overview.removed_ids else ""
    return counts, names


def format_reason(
    reason: Reason, max_names: int, max_length: int, titles: Mapping[str, str]
) -> str:
    names = format_trial_names(reason.trials, max_names, titles)
    new_count = f" ({format_new_count(reason)})" if reason.new_count else ""
    turn = f", turn {reason.turn}" if reason.turn and reason.trials.count == 1 else ""
    return f"{names}{turn}{new_count}: {truncate_text(reason.text, max_length)}"


def format_new_count(reason: Reason) -> str:
    return "new" if reason.new_count == reason.trials.count else f"{reason.new_count:,} new"


def count_cases(report: Report) -> Counts:
    """Count cases by outcome. Cases skipped by early stopping do not count as unknown."""
    return load_overview(report).cases


def format_counts(cases: Counts) -> str:
    return f"{cases.passed:,} passed, {cases.failed:,} failed, {cases.unknown:,} unknown"


def describe_counts(report: Report) -> str:
    """Return the outcome counts, and what they count if a case has several tries or agents."""
    counts, unit = format_counts(count_cases(report)), describe_count_unit(report)
    return f"{counts} ({unit})" if unit else counts


def describe_count_unit(report: Report) -> str | None:
    """Return text such as `120 tries of 40 cases`, or None if each case has one try."""
    suite, verdict = report.record.suite, report.verdict
    if suite.repeats == 1 and len(verdict.agents) < 2:
        return None
    case_count = len(suite.cases) - len(verdict.unplanned)
    cases = format_count(verdict.estimate.sampled if verdict.estimate else case_count, "case")
    agents = f" by {len(verdict.agents)} agents" if len(verdict.agents) > 1 else ""
    return f"{count_cases(report).total:,} tries of {cases}{agents}"


def format_cause_count(cause: Cause, verdict: Verdict) -> str:
    """Return text such as `2 failed`. With repeats it says `cases`, as totals count tries."""
    unit = (" case" if cause.trial_count == 1 else " cases") if verdict.repeats else ""
    return f"{cause.trial_count:,}{unit} {cause.outcome}"


def format_row_name(row: BreakdownRow) -> str:
    return truncate_text(f"{row.name} ({row.agent})" if row.agent else row.name, MAX_NAME_LENGTH)


def format_row_score(row: BreakdownRow) -> str:
    return f"{row.score} ({row.interval})" if row.interval else row.score


def format_spend(spend: Spend) -> str:
    """Format a cost, naming calls with no known price so that they do not appear free."""
    if not spend.unpriced:
        return format_usd(spend.usd)
    return f"{format_usd(spend.usd)} and {spend.unpriced:,} unpriced" if spend.usd else "unpriced"


def get_spend_by_role(verdict: Verdict) -> dict[str, Spend]:
    by_role = {
        "agent": verdict.agent_spend,
        "judges": verdict.judge_spend,
        "simulator": verdict.simulator_spend,
    }
    return {role: spend for role, spend in by_role.items() if spend != Spend()}


def iter_usage_lines(verdict: Verdict) -> Iterator[str]:
    if latency := verdict.latency:
        median, p95, maximum = map(format_duration, (latency.median, latency.p95, latency.max))
        yield f"Latency: median {median}, p95 {p95}, max {maximum}"
    if parts := [
        f"{role} {format_spend(spend)}" for role, spend in get_spend_by_role(verdict).items()
    ]:
        yield f"Cost: {'; '.join(parts)}"


def iter_warnings(verdict: Verdict) -> Iterator[str]:
    if verdict.outcome == "passed" and any(
        summary.metric == NOT_CONTAINS_METRIC and summary.pass_rate < 1
        for summary in verdict.metrics
    ):
        yield (
            "a reply contained a forbidden string, and the suite still met its threshold; "
            "mark such a case as required (`required: yes`) to fail the suite whenever it fails"
        )
    if count := verdict.truncated:
        replies = "1 reply was" if count == 1 else f"{count:,} replies were"
        yield f"{replies} cut off at the token limit"
    if unplanned := [truncate_text(name, MAX_NAME_LENGTH) for name in verdict.unplanned]:
        names = format_name_list(unplanned)
        yield f"{format_count(len(unplanned), 'case')} with no metric did not count: {names}"
    for metric, case_ids in verdict.not_applicable.items():
        case_names = [truncate_text(name, MAX_NAME_LENGTH) for name in case_ids]
        cases = format_count(len(case_names), "case")
        names = format_name_list(case_names)
        yield f"{metric} did not apply to {cases} with no contexts reported: {names}"


def describe_scope(report: Report) -> str | None:
    if any(agent.driver in _CHAT_DRIVERS for agent in report.record.suite.agents):
        return (
            "Called through a chat endpoint: the prompt and model were tested, "
            "not the agent's tools"
        )
    return None


def get_only_failed_hint(report: Report) -> RerunHint | None:
    if not report.verdict.cases.failed:
        return None
    flag = f"--only-failed {report.evaluation.id}"
    return RerunHint("To rerun only what broke, add to your run command", flag)


def iter_rerun_hints(report: Report) -> Iterator[RerunHint]:
    """Yield the commands that rerun failed cases and resume unknown ones, where they apply."""
    if hint := get_only_failed_hint(report):
        yield hint
    if count_cases(report).unknown and report.evaluation.purpose != "rescore":
        location = report.record.store_location
        store = [] if location.endswith(f"/{DEFAULT_STORE}") else ["--store", location]
        command = shlex.join(["eval-pipeline", "run", "--resume", report.evaluation.id, *store])
        if report.verdict.stop_kind == "cost_cap":
            purpose = "To go on, set a higher cap, which includes what is already spent"
            yield RerunHint(purpose, f"{command} --max-cost USD")
        else:
            yield RerunHint("To retry the unknown cases and keep the rest", command)
