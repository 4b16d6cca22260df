"""A verdict as output, and as an exit code."""

import json
import sys
from collections.abc import Iterable

from eval_pipeline.cli.main import FAILED, INCONCLUSIVE, PASSED
from eval_pipeline.engine.evaluated import Evaluated
from eval_pipeline.reports import Report


def print_verdict(
    evaluated: Evaluated, *, as_json: bool, every_case: bool = False, report: Report | None = None
) -> None:
    if as_json:
        print(json.dumps(evaluated.summary()), flush=True)
        return
    from eval_pipeline.reports.terminal import print_summary

    print_summary(report or Report.from_record(evaluated.record), sys.stdout, every_case=every_case)
    print(f"\nEvaluation: {evaluated.evaluation}\nReport: {evaluated.report}", flush=True)


def get_exit_code(outcomes: Iterable[str]) -> int:
    """Return FAILED if any outcome failed, PASSED if all passed, else INCONCLUSIVE."""
    distinct_outcomes = set(outcomes)
    return (
        FAILED
        if "failed" in distinct_outcomes
        else PASSED
        if distinct_outcomes == {"passed"}
        else INCONCLUSIVE
    )
