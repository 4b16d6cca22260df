"""Compute the coordinates of the HTML report's charts, as percentages of the plot area."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from eval_pipeline.model import Reply, Verdict
from eval_pipeline.reports.history import VerdictSummary
from eval_pipeline.reports.report import Report

BIN_COUNT = 24


class Point(NamedTuple):
    x: float
    y: float
    evaluation: str
    outcome: str
    score: float
    day: str
    estimated: bool
    has_labels: bool


class Trend(NamedTuple):
    points: list[Point]
    floor: float  # the score at the bottom of the y axis
    threshold_y: float


class Bin(NamedTuple):
    x: float
    width: float
    height: float
    start: float
    end: float
    replies: int


def compute_score_trend(report: Report) -> Trend | None:
    """Return the points of the score history, or None if there is no earlier evaluation."""
    verdict, threshold = report.verdict, float(report.verdict.threshold)
    if not report.history.earlier:
        return None
    verdicts: dict[str, VerdictSummary | Verdict] = {
        **report.history.earlier,
        report.evaluation.id: verdict,
    }
    lowest = min(threshold, *(summary.score for summary in verdicts.values()))
    floor = max(0, math.ceil(lowest * 10) - 1) / 10

    def compute_y(score: float) -> float:
        return round(100 * (1 - score) / (1 - floor), 2)

    step = 100 / (len(verdicts) - 1)
    points = [
        Point(
            round(n * step, 2),
            compute_y(s.score),
            id,
            s.outcome,
            s.score,
            f"{s.finished_at:%d %b %H:%M}",
            s.estimate is not None,
            s.labels is not None,
        )
        for n, (id, s) in enumerate(verdicts.items())
    ]
    return Trend(points, floor, compute_y(threshold))


class LatencyHistogram:
    """Counts fetched replies by latency. Outliers go in the last bin and do not set the scale."""

    def __init__(self, verdict: Verdict) -> None:
        latency = verdict.latency
        self._maximum = latency.max if latency else 0
        self._width = min(latency.max, 1.5 * latency.p95) / BIN_COUNT if latency else 0
        self._counts: Counter[int] = Counter()

    def add_replies(self, replies: Iterable[Reply]) -> None:
        if self._width:
            self._counts.update(
                min(int(reply.latency / self._width), BIN_COUNT - 1)
                for reply in replies
                if reply.latency is not None and not reply.recorded
            )

    def compute_bins(self) -> list[Bin]:
        """Return the bins, or an empty list for fewer than two replies."""
        counts, width = self._counts, self._width
        if counts.total() < 2:
            return []
        max_count = max(counts.values())
        return [
            Bin(
                round(100 * n / BIN_COUNT, 2),
                round(85 / BIN_COUNT, 2),
                round(max(2, 100 * counts[n] / max_count), 2) if counts[n] else 0,
                n * width,
                self._maximum if n == BIN_COUNT - 1 else (n + 1) * width,
                counts[n],
            )
            for n in range(BIN_COUNT)
        ]
