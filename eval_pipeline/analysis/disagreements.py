"""The human labels that differ from the judges' results."""

from collections.abc import Sequence
from typing import Literal

from eval_pipeline.analysis.labels import Label
from eval_pipeline.model import Frozen
from eval_pipeline.reports import Report


class Disagreement(Frozen, frozen=True):
    """A result that the judges passed and a person failed, or the reverse. `reason` is masked."""

    kind: Literal["false pass", "false fail"]
    case: str
    agent: str
    repeat: int
    turn: str | None
    metric: str
    score: float | None
    reason: str


def find_disagreements(report: Report, labels: Sequence[Label]) -> tuple[Disagreement, ...]:
    """Return the disagreements of `labels` with the judges, false passes first."""
    disagreements: dict[object, Disagreement] = {}
    for label in labels:
        results = [
            r for r in label.results if r.judge_status == ("FAIL" if label.passed else "PASS")
        ]
        if not label.passed and len(results) < len(label.results):
            continue  # the judges did not pass all of them either
        for result in results:
            (agent, repeat, case_id), judged = result.trial, result.judge_result or result
            disagreements[result.trial, result.turn, result.metric] = Disagreement(
                "false fail" if label.passed else "false pass",
                case_id,
                agent,
                repeat,
                result.turn,
                result.metric,
                judged.score,
                report.mask.text(judged.reason),
            )
    return tuple(sorted(disagreements.values(), key=lambda each: each.kind == "false fail"))
