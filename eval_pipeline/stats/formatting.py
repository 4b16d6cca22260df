"""A verdict's statistics as text and JSON, shared by every output."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from eval_pipeline.model import Json
from eval_pipeline.model.labels import CorrectedRate
from eval_pipeline.model.requirements import TagScore
from eval_pipeline.model.score_format import format_rate
from eval_pipeline.model.statistics import Agreement, Comparison, Rank, Repeats
from eval_pipeline.model.verdict import Verdict

MAX_LISTED_NAMES = 5
MAX_LISTED_TRY_COUNT = 10


def describe_statistics(verdict: Verdict) -> list[str]:
    """Return summary lines, most important first. They contain user ids, so escape them."""
    lines = []
    if estimate := verdict.estimate:
        lines.append(
            f"The score is an estimate from {estimate.sampled} of {estimate.planned} cases "
            f"({estimate.confidence:.0%} interval {estimate.interval}; seed {estimate.seed})"
        )
    elif verdict.interval:
        lines.append(f"95% interval of the score: {verdict.interval}")
    has_multiple_agents = len(verdict.agents) > 1
    if verdict.labels:
        lines += describe_corrected_rates(verdict.labels.corrected, has_multiple_agents)
    if (required := verdict.required) and not (required.failed or required.unknown):
        lines.append(f"Required cases: {required.count} of {required.count} passed")
    lines += [_describe_tag_score(tag, has_multiple_agents) for tag in verdict.tags]
    if verdict.baseline:
        lines += describe_comparison(verdict.baseline)
    for repeats in verdict.repeats:
        lines.append(_describe_repeats(repeats, has_multiple_agents))
        if repeats.pass_all_by_k:
            lines.append(_describe_pass_all_by_k(repeats, has_multiple_agents))
    if verdict.ranking:
        lines.append(_describe_ranking(verdict.ranking, verdict.threshold))
    if verdict.agreement:
        lines.append(_describe_agreement(verdict.agreement))
    return lines


def serialize_statistics(verdict: Verdict) -> Json:
    """Return the verdict's statistics as JSON, with every key present."""
    fields = "interval", "metrics", "repeats", "baseline", "ranking", "estimate", "agreement"
    return {
        field: to_json_value(getattr(verdict, field))
        for field in (*fields, "required", "tags", "labels")
    }


def to_json_value(value: Any) -> Any:
    """Convert structs in `value` to dictionaries. Unlike the stored form, defaults are kept."""
    if isinstance(value, msgspec.Struct):
        return {name: to_json_value(item) for name, item in msgspec.structs.asdict(value).items()}
    return [to_json_value(item) for item in value] if isinstance(value, tuple | list) else value


def describe_corrected_rates(rates: Sequence[CorrectedRate], with_agent: bool) -> list[str]:
    """Return a line for each of `rates`, which names its agent if `with_agent`."""
    return [
        f"Pass rate{f' of {each.agent}' if with_agent else ''} corrected for the judges' errors: "
        f"{format_rate(each.rate)} (95% interval {each.interval}), from "
        f"{format_count(each.sample_size, 'random labelled case')}; the judges alone give "
        f"{format_rate(each.judged_rate)}"
        for each in rates
    ]


def describe_comparison(comparison: Comparison) -> Iterator[str]:
    """Yield the finding against the baseline, then the lines of `describe_changes`."""
    if comparison.baseline is None:
        yield f"No baseline: {comparison.reason}"
        return
    yield f"Against {comparison.baseline}: {comparison.finding} ({comparison.reason})"
    yield from describe_changes(comparison)


def describe_changes(comparison: Comparison, *, every_case: bool = False) -> Iterator[str]:
    """Yield the regressed and improved cases, truncated unless `every_case`, then caveats."""
    has_multiple_agents = len({difference.agent for difference in comparison.differences}) > 1
    for title, flips in (("Regressed", comparison.regressed), ("Improved", comparison.improved)):
        if names := [
            f"{flip.agent}/{flip.case}" if has_multiple_agents else flip.case for flip in flips
        ]:
            yield f"{title}: {', '.join(names) if every_case else format_name_list(names)}"
    if confirmation := comparison.confirmation:
        for title, flips in (
            (f"Failed all {confirmation.trials} trials", confirmation.confirmed),
            ("Passed a further trial", confirmation.flaky),
        ):
            if flips:
                yield f"{title}: {format_name_list(list(dict.fromkeys(f.case for f in flips)))}"
    if failing_ids := comparison.removed_failing:
        removed = describe_removed_cases(len(comparison.removed), len(failing_ids))
        ids = ", ".join(failing_ids) if every_case else format_name_list(failing_ids)
        yield f"{removed}: {ids}"
    yield from (f"Note: {caveat}" for caveat in comparison.caveats)


def describe_removed_cases(removed_count: int, failing_count: int) -> str:
    """Return a phrase such as `3 cases removed, 2 of them failing`."""
    return f"{format_count(removed_count, 'case')} removed, {failing_count} of them failing"


def format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield `rows` as the lines of an indented table with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(["", *map(str.ljust, row, widths, strict=False)]).rstrip()


def format_p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def format_difference(difference: float) -> str:
    """Return `difference` with its sign and two decimals, or more if it would round to zero."""
    magnitude = round(abs(difference), 9)  # drops floating-point error
    return f"{'-' if magnitude and difference < 0 else '+'}{format_rate(magnitude)}"


def format_name_list(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names` and count the rest: `a, b and 3 more`."""
    suffix = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def format_count(number: int, noun: str) -> str:
    """Return `1 case` or `2 cases`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _describe_tag_score(tag: TagScore, with_agent: bool) -> str:
    agent_suffix = f" on {tag.agent}" if with_agent else ""
    return (
        f"Tag {tag.tag}{agent_suffix}: {tag.outcome} ({tag.passed} of "
        f"{tag.passed + tag.failed + tag.unknown} passed, threshold {tag.threshold})"
    )


def _describe_repeats(repeats: Repeats, with_agent: bool) -> str:
    agent_prefix, k = f"{repeats.agent}: " if with_agent else "", repeats.k
    names = [flaky.case for flaky in repeats.flaky]
    flaky = f"flaky: {format_name_list(names)}" if names else "no flaky case"
    qualifier = "at least " if repeats.unknown else ""
    return (
        f"{agent_prefix}pass@{k} {qualifier}{format_rate(repeats.pass_at_k)}, "
        f"pass^{k} {qualifier}{format_rate(repeats.pass_all_k)}; {flaky}"
    )


def _describe_pass_all_by_k(repeats: Repeats, with_agent: bool) -> str:
    """List every k, or for more than `MAX_LISTED_TRY_COUNT` tries the powers of 2 and the last."""
    entries, intervals = [], repeats.pass_all_intervals
    qualifier = "at least " if repeats.unknown else ""
    for k, rate in enumerate(repeats.pass_all_by_k, 1):
        if repeats.k <= MAX_LISTED_TRY_COUNT or k.bit_count() == 1 or k == repeats.k:
            interval = f" ({intervals[k - 1]})" if intervals else ""
            text = f"{rate:.0e}" if 0 < rate < 1e-4 else format_rate(rate)
            entries.append(f"pass^{k} {qualifier}{text}{interval}")
    agent_suffix = f" of {repeats.agent}" if with_agent else ""
    title = f"Reliability{agent_suffix}{', with 95% intervals' if intervals else ''}"
    return f"{title}: {', '.join(entries)}"


def _describe_ranking(ranking: Sequence[Rank], threshold: str) -> str:
    def describe_rank(rank: Rank) -> str:
        entry = f"{rank.place}. {rank.agent} {format_rate(rank.score, threshold)}"
        if rank.difference is None:
            return entry
        interval = f", 95% interval {rank.difference_interval}" if rank.difference_interval else ""
        return f"{entry} ({format_difference(rank.difference)}{interval})"

    entries = format_name_list(list(map(describe_rank, ranking)))
    tied = len({rank.place for rank in ranking}) < len(ranking)
    return f"Ranking: {entries}" + (
        " (agents with equal rank do not differ significantly)" if tied else ""
    )


def _describe_agreement(agreement: Agreement) -> str:
    line = (
        f"The judges agree on {agreement.unanimous} of {format_count(agreement.results, 'result')}"
    )
    cases = list(dict.fromkeys(dispute.case for dispute in agreement.disputed))
    return f"{line}; most disputed: {', '.join(cases[:MAX_LISTED_NAMES])}" if cases else line
