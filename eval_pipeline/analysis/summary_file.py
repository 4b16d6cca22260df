"""Lightspeed's `*_summary.json`, read as one side of a comparison."""

from collections import Counter
from datetime import datetime
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from eval_pipeline.formats.documents import parse_json, read_bytes
from eval_pipeline.formats.validation import LenientModel, validate
from eval_pipeline.model import InputError, Json, Result, Status, Trial
from eval_pipeline.model.statistics import Comparison
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.stats.comparison_side import ComparisonSide


class ComparedRun(NamedTuple):
    """One side of a comparison, with the extra data that the unpaired tests report."""

    side: ComparisonSide
    timestamp: datetime
    intervals: dict[str, Json]  # of each metric's mean: `low`, `mean`, `high`, `confidence_level`
    comparison: Comparison | None = None  # with its own baseline, as part of its verdict


_Number = Annotated[float, Field(allow_inf_nan=False)]


class _JudgeScore(LenientModel):
    judge_id: str


class _Row(LenientModel):
    conversation_group_id: str
    turn_id: str | None = None
    metric_identifier: str
    result: Status
    score: Annotated[_Number, Field(ge=0, le=1)] | None = None
    threshold: _Number | None = None
    judge_scores: list[_JudgeScore] | None = None


class _Interval(LenientModel):
    low: _Number
    mean: _Number
    high: _Number
    confidence_level: _Number = 95.0


class _Scores(LenientModel):
    confidence_interval: _Interval | None = None


class _Metric(LenientModel):
    score_statistics: _Scores = _Scores.model_construct()


class _Statistics(LenientModel):
    by_metric: dict[str, _Metric] = {}


class _Summary(LenientModel):
    timestamp: datetime
    results: list[_Row]
    summary_stats: _Statistics = _Statistics.model_construct()
    configuration: dict[str, Any] | None = None


def read_summary(path: str) -> ComparedRun:
    """Read the summary file at `path`. Raises InputError if it is invalid or has no results."""
    document = parse_json(path, read_bytes(path))
    if not isinstance(document.data, dict) or not document.data.get("results"):
        raise InputError(f"{path}: not a Lightspeed summary with `results`, so nothing to compare")
    summary = validate(document, _Summary)
    results, seen = [], Counter[object]()
    for row in summary.results:
        case, turn, metric = key = row.conversation_group_id, row.turn_id, row.metric_identifier
        seen[key] += 1  # a duplicate key is another repeat
        score = row.score if row.result in ("PASS", "FAIL") else None
        trial = Trial("agent", seen[key], case)
        results.append(Result(trial, turn, metric, row.result, "", score, row.threshold))
    sections = summary.configuration or {}
    settings = compute_digest([sections.get(name) for name in ("llm", "llm_pool", "judge_panel")])
    ids = {judge.judge_id for row in summary.results for judge in row.judge_scores or ()}
    intervals = {
        id: interval.model_dump()
        for id, metric_summary in summary.summary_stats.by_metric.items()
        if (interval := metric_summary.score_statistics.confidence_interval)
    }
    judges = dict.fromkeys(sorted(ids) or ["none named"], settings)
    side = ComparisonSide(path, ["agent"], judges)
    side.add_results(results)
    return ComparedRun(side, summary.timestamp, intervals)
