"""Calibration of an evaluation's judges against human labels."""

from __future__ import annotations  # else `inspect.signature` fails on TYPE_CHECKING imports

import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from eval_pipeline.analysis.disagreements import Disagreement, find_disagreements
from eval_pipeline.analysis.label_accumulator import LabelAccumulator
from eval_pipeline.analysis.label_binding import verify_reviewed_replies
from eval_pipeline.analysis.label_sample import (
    build_sample_rows,
    select_random_results,
    select_results_to_label,
)
from eval_pipeline.analysis.labels import Label, LabelSet, read_labels, resolve_labels
from eval_pipeline.model import Frozen, InputError, Json, Result
from eval_pipeline.model.base import Location
from eval_pipeline.model.labels import CorrectedRate, apply_label
from eval_pipeline.model.panel import aggregate_judgements
from eval_pipeline.model.suite import Panel, Strategy
from eval_pipeline.reports import Report
from eval_pipeline.reports.spreadsheet import escape_formula
from eval_pipeline.stats.agreement import get_judge_scores
from eval_pipeline.stats.calibration import (
    MIN_CASES_PER_LABEL,
    MIN_LABELS,
    LabeledScore,
    Rating,
    compute_rating,
)
from eval_pipeline.stats.formatting import format_count, to_json_value
from eval_pipeline.stats.random_sample import MIN_SAMPLE_SIZE
from eval_pipeline.store import Store
from eval_pipeline.store.object_store import LocalObjectStore

if TYPE_CHECKING:
    import pandas

Rater = tuple[str, bool]
"""A judge's id or a strategy's name, and whether it is a strategy."""

DEFAULT_SAMPLE_SIZE = 60


class Calibration(Frozen, frozen=True):
    """The result of `calibrate`: a rating for each metric and each judge or strategy."""

    evaluation: str
    labels: int
    ratings: tuple[Rating, ...]
    notes: tuple[str, ...]
    disagreements: tuple[Disagreement, ...] = ()
    corrected: tuple[CorrectedRate, ...] = ()  # for each agent whose random sample is labelled

    def summary(self) -> Json:
        """Return the object that `calibrate --json` prints."""
        return dict(to_json_value(self))


def calibrate(
    evaluation: str, labels: Location | pandas.DataFrame, *, store: Location | None = None
) -> Calibration:
    """Rate each judge and each panel strategy against human labels. Calls no model.

    Args:
        evaluation: An evaluation id, a unique prefix or suffix of one, or `last`.
        labels: A table file or DataFrame with the columns `case` and `label`.
        store: The store's directory or S3 URL. Defaults to `$EVAL_PIPELINE_STORE`, else
            `.eval-pipeline`.

    Returns:
        The ratings, the labels that disagree with the judges, the corrected pass rates if the
            labels cover a random sample, and notes on the labels that were not used.

    Raises:
        InputError: The evaluation is unknown, unfinished or has no judge scores, or the labels are
            invalid or too few.
    """
    report = _load_judged_report(evaluation, store)
    record = report.record
    label_set = read_labels(labels, record.id, record.iter_results())
    verify_reviewed_replies(Store(store), record, label_set, check_criteria=False)
    parsed_labels, notes = label_set.labels, list(label_set.notes)
    corrected, correction_notes = _correct_pass_rates(report, label_set)
    groups: dict[str, dict[Rater, list[LabeledScore]]] = {}
    for label in parsed_labels:
        metric = " + ".join(sorted({result.metric for result in label.results}))
        for rater, sample in _iter_labeled_scores(label, record.suite.panel):
            groups.setdefault(metric, {}).setdefault(rater, []).append(sample)
    ratings, sparse = [], []
    for metric, raters in sorted(groups.items()):
        for (name, is_strategy), samples in sorted(raters.items(), key=lambda item: item[0][::-1]):
            if len(samples) >= MIN_LABELS:
                ratings.append(compute_rating(metric, name, is_strategy, samples))
            elif not is_strategy:
                sparse.append(f"{name} has only {format_count(len(samples), 'label')} for {metric}")
    if not (ratings or corrected):
        requirement = f"too few labels: a judge needs {MIN_LABELS} for one metric"
        raise InputError("; ".join([requirement, *(sparse or ["there are none"]), *notes]))
    notes += correction_notes
    notes += [f"{message}, and needs {MIN_LABELS}" for message in sparse]
    if any(rating.held_out is None for rating in ratings):
        notes.append(
            f"a threshold is suggested only from {MIN_CASES_PER_LABEL} cases labelled pass and "
            f"{MIN_CASES_PER_LABEL} labelled fail"
        )
    if any(rating.held_out and rating.suggested_threshold is None for rating in ratings):
        notes.append("no threshold is suggested where none beats chance on the held-out labels")
    disagreements = find_disagreements(report, parsed_labels)
    return Calibration(
        record.id, len(parsed_labels), tuple(ratings), tuple(notes), disagreements, corrected
    )


def export_sample(
    evaluation: str,
    path: Location,
    *,
    size: int = DEFAULT_SAMPLE_SIZE,
    random: bool = False,
    store: Location | None = None,
) -> int:
    """Write a sample of judged replies to a new file, for a person to label.

    Args:
        evaluation: An evaluation id, a unique prefix or suffix of one, or `last`.
        path: A `.csv` or `.jsonl` file that does not exist.
        size: The maximum number of rows. With `random`, the number of cases for each agent.
        random: Select cases at random, as the corrected pass rate requires. By default, the
            sample favours the results on which the judges are uncertain.
        store: The store's directory or S3 URL, as for `calibrate`.

    Returns:
        The number of rows written.

    Raises:
        InputError: `path` or `size` is invalid, or the evaluation is unknown, unfinished or has no
            judge scores.
    """
    path = Path(path)
    if path.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"{path}: the sample must be a .csv or .jsonl file")
    if size < (min_size := MIN_SAMPLE_SIZE if random else 1):
        raise InputError(f"--size: must be at least {min_size}, not {size}")
    report = _load_judged_report(evaluation, store)
    select_results = select_random_results if random else select_results_to_label
    rows = build_sample_rows(report, select_results(report.record, size))
    if not rows:
        raise InputError(f"no case's outcome in {report.evaluation.id} depends on a judge")
    if random:
        rows = [row | {"random_sample": size} for row in rows]
    content = _render_csv(rows) if path.suffix.lower() == ".csv" else _render_jsonl(rows)
    if not LocalObjectStore(path.parent).create(path.name, content):
        raise InputError(f"{path} exists and may hold labels; choose another name")
    return len(rows)


def _load_judged_report(evaluation: str, store: Location | None) -> Report:
    report = Report.from_record(Store(store).find(evaluation))
    if not any(map(get_judge_scores, report.record.iter_results())):
        raise InputError(f"no judge scored anything in {report.evaluation.id}")
    return report


def _correct_pass_rates(
    report: Report, label_set: LabelSet
) -> tuple[tuple[CorrectedRate, ...], list[str]]:
    """Return the corrected pass rates, and a note on each that the labels cannot support."""
    if report.verdict.estimate:
        return (), ["no corrected pass rate: the evaluation stopped early"]
    if not label_set.sample_size:
        return (), [
            "no corrected pass rate: these labels are not from a random sample; create one in the "
            "report, or with --export-sample FILE --random"
        ]
    labels = resolve_labels(label_set)
    accumulator = LabelAccumulator(report.record, label_set.sample_size)
    for chunk in report.record.iter_chunks():
        accumulator.add_results(
            [
                apply_label(r, labels[key]) if (key := (r.trial, r.turn, r.metric)) in labels else r
                for r in chunk.results
            ]
        )
    summary = accumulator.build_summary()
    return summary.corrected if summary else (), accumulator.describe_incomplete_samples()


def _iter_labeled_scores(label: Label, panel: Panel) -> Iterator[tuple[Rater, LabeledScore]]:
    """Yield each rater's score for `label`: the minimum, if it covers several results."""
    rater_scores = [dict(_iter_rater_scores(result, panel)) for result in label.results]
    for rater in rater_scores[0]:
        if all(rater in by_rater for by_rater in rater_scores):
            scores, passes = zip(*(by_rater[rater] for by_rater in rater_scores), strict=True)
            yield (
                rater,
                LabeledScore(label.results[0].trial.case, label.passed, min(scores), all(passes)),
            )


def _iter_rater_scores(result: Result, panel: Panel) -> Iterator[tuple[Rater, tuple[float, bool]]]:
    """Yield the highest threshold at which each rater passes `result`, and if it passes now."""
    scores, threshold = get_judge_scores(result), result.passing_score
    for judge, score in scores.items():
        yield (judge, False), (score, score >= threshold)
    size = len(panel.get_judges(result.metric))
    for strategy in get_args(Strategy) if 1 < size == len(scores) else ():
        panel_vote = aggregate_judgements(result.judgements, size, strategy, threshold)
        median_score = sorted(scores.values())[(size - 1) // 2]
        score = median_score if strategy == "majority_vote" else panel_vote.score or 0.0
        yield (strategy, True), (score, panel_vote.status == "PASS")


def _render_csv(rows: Sequence[Json]) -> bytes:
    text = io.StringIO()
    lines = [list(rows[0]), *([escape_formula(str(cell)) for cell in row.values()] for row in rows)]
    # Quote every cell: a spreadsheet that splits on semicolons would otherwise split the text.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(lines)
    return text.getvalue().encode("utf-8-sig")


def _render_jsonl(rows: Sequence[Json]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
