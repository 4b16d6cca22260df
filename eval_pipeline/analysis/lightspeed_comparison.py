"""The keys of Lightspeed's comparison file, for the tools that read it.

Its tests are unpaired and uncorrected, and count every row as independent. No finding uses them.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from scipy import stats

from eval_pipeline.analysis.summary_file import ComparedRun
from eval_pipeline.model import Json
from eval_pipeline.stats.comparison_side import ScoreRow

Rows = Sequence[ScoreRow]

MAX_FISHER_ROWS = 20  # rows on either side
MAX_EXACT_U_SCORES = 5000  # SciPy's exact test is quadratic if the other sample is small


def compare_unpaired(first: ComparedRun, second: ComparedRun, alpha: float) -> Json:
    """Return Lightspeed's comparison of `first` and `second` at significance level `alpha`."""
    rows = [[row for _, row in run.side.iter_rows()] for run in (first, second)]
    by_metric = _group_rows(first, second, lambda _, row: row.metric)
    by_case = _group_rows(first, second, lambda case_id, _: case_id)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of constant scores; the result is null
        return {
            "summary": {
                "run1": _describe_run(first),
                "run2": _describe_run(second),
                "alpha": alpha,
            },
            "overall_comparison": {
                f"{status.lower()}_rate": _compare_rates(
                    *(100 * _count_status(r, status) / len(r) for r in rows)
                )
                for status in ("PASS", "FAIL", "ERROR")
            },
            "metric_comparisons": {
                id: _compare_metric(
                    id, *row_pair, first.intervals.get(id), second.intervals.get(id), alpha
                )
                for id, row_pair in by_metric.items()
            },
            "conversation_comparisons": {
                id: {"conversation": id} | _compare_counts(*row_pair, alpha)
                for id, row_pair in by_case.items()
            },
        }


def _describe_run(run: ComparedRun) -> Json:
    return {
        "file": run.side.name,
        "timestamp": run.timestamp.isoformat(),
        "total_evaluations": sum(1 for _ in run.side.iter_rows()),
    }


def _group_rows(
    baseline: ComparedRun, candidate: ComparedRun, key: Callable[[str, ScoreRow], str]
) -> dict[str, tuple[Rows, Rows]]:
    groups: dict[str, tuple[list[ScoreRow], list[ScoreRow]]] = {}
    for index, run in enumerate((baseline, candidate)):
        for case_id, row in run.side.iter_rows():
            groups.setdefault(key(case_id, row), ([], []))[index].append(row)
    return {name: groups[name] for name in sorted(groups)}


def _compare_metric(
    id: str, baseline: Rows, candidate: Rows, old: Json | None, new: Json | None, alpha: float
) -> Json:
    count_comparison = _compare_counts(baseline, candidate, alpha)
    before, after = (
        [r.score for r in rows if r.score is not None] for rows in (baseline, candidate)
    )
    scores = _compare_scores(before, after, alpha)
    overlap = _compare_intervals(old, new)
    significance = {
        "score_significant": _has_significant_test(scores),
        "pass_rate_significant": _has_significant_test(count_comparison["pass_rate_comparison"]),
        "confidence_interval_significant": overlap["significant"],
    }
    names = [
        key.removesuffix("_significant").replace("_", " ")
        for key in significance
        if significance[key]
    ]
    summary = f"Differs in: {', '.join(names)}" if names else "No significant difference"
    return (
        {"metric": id}
        | count_comparison
        | {
            "score_comparison": scores,
            "confidence_interval_test": overlap,
            "statistical_significance": significance
            | {"overall_significant": bool(names), "summary": summary},
        }
    )


def _compare_scores(baseline: list[float], candidate: list[float], alpha: float) -> Json | None:
    if not baseline or not candidate:
        return None
    before, after = (
        {
            "mean": float(numpy.mean(scores)),
            "std": float(numpy.std(scores)),
            "median": float(numpy.median(scores)),
            "count": len(scores),
        }
        for scores in (baseline, candidate)
    )
    method = "auto" if max(len(baseline), len(candidate)) <= MAX_EXACT_U_SCORES else "asymptotic"
    tests = {
        "mann_whitney_u": _serialize_test(
            stats.mannwhitneyu(baseline, candidate, method=method), alpha
        )
    }
    if len(baseline) > 1 and len(candidate) > 1:
        tests = {"t_test": _serialize_test(stats.ttest_ind(baseline, candidate), alpha)} | tests
    difference, relative = _compute_change(before["mean"], after["mean"]).values()
    return {
        "run1_stats": before,
        "run2_stats": after,
        "mean_difference": difference,
        "relative_change": relative,
        "tests": tests,
    }


def _compare_counts(baseline: Rows, candidate: Rows, alpha: float) -> Json:
    tallies = (
        _count_status(baseline, "PASS"),
        len(baseline),
        _count_status(candidate, "PASS"),
        len(candidate),
    )
    return {
        "run1_count": len(baseline),
        "run2_count": len(candidate),
        "pass_rate_comparison": _compare_pass_rates(*tallies, alpha)
        if baseline and candidate
        else None,
    }


@functools.lru_cache(maxsize=4096)  # most conversations have one of a few small tables
def _compare_pass_rates(passed1: int, total1: int, passed2: int, total2: int, alpha: float) -> Json:
    table = [[passed1, total1 - passed1], [passed2, total2 - passed2]]
    tests: Json = {"chi_square": {"error": "not applicable: every row passed, or none did"}}
    if 0 < passed1 + passed2 < total1 + total2:
        tests["chi_square"] = _serialize_test(stats.chi2_contingency(table), alpha) | {
            "degrees_of_freedom": 1
        }
    if min(total1, total2) <= MAX_FISHER_ROWS:
        tests["fisher_exact"] = _serialize_test(stats.fisher_exact(table), alpha, "odds_ratio")
    return {
        "run1": {"pass_count": passed1, "total": total1, "pass_rate": passed1 / total1},
        "run2": {"pass_count": passed2, "total": total2, "pass_rate": passed2 / total2},
        **_compute_change(passed1 / total1, passed2 / total2),
        "tests": tests,
    }


def _compare_intervals(old: Json | None, new: Json | None) -> Json:
    overlap = old["low"] <= new["high"] and new["low"] <= old["high"] if old and new else None
    meanings = {None: "A run has no interval", True: "They overlap", False: "They do not overlap"}
    return {
        "test_performed": overlap is not None,
        "intervals_overlap": overlap,
        "significant": overlap is False,
        "interpretation": meanings[overlap],
        "run1_interval": old,
        "run2_interval": new,
        "confidence_level": old["confidence_level"] if old and new else None,
    }


def _serialize_test(result: Any, alpha: float, name: str = "statistic") -> Json:
    statistic, p = (
        float(n) if math.isfinite(n) else None for n in (result.statistic, result.pvalue)
    )
    significant = p is not None and p < alpha
    return {
        name: statistic,
        "p_value": p,
        "significant": significant,
        "interpretation": f"{'Significant' if significant else 'Not significant'} at {alpha:g}",
    }


def _has_significant_test(comparison: Json | None) -> bool:
    tests = comparison["tests"].values() if comparison else ()
    return any(test.get("significant") for test in tests)


def _compare_rates(before: float, after: float) -> Json:
    return {"run1": before, "run2": after} | _compute_change(before, after)


def _compute_change(before: float, after: float) -> Json:
    relative = 100 * (after - before) / before if before else None
    return {"difference": after - before, "relative_change": relative}


def _count_status(rows: Rows, status: str) -> int:
    return sum(row.status == status for row in rows)
