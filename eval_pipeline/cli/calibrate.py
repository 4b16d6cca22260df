"""`eval-pipeline calibrate`."""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence

from eval_pipeline.analysis.calibrate import (
    DEFAULT_SAMPLE_SIZE,
    Calibration,
    calibrate,
    export_sample,
)
from eval_pipeline.analysis.disagreements import Disagreement
from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_json, add_store
from eval_pipeline.model import InputError
from eval_pipeline.model.statistics import Interval
from eval_pipeline.model.text import sanitize_line, truncate_text
from eval_pipeline.stats.calibration import Rating
from eval_pipeline.stats.formatting import describe_corrected_rates, format_count, format_table

_HEADER = (
    "",
    "labels",
    "agreement",
    "kappa",
    "false pass",
    "false fail",
    "suggested",
    "agreement*",
    "false pass*",
)
_MAX_REASON_LENGTH = 160


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help="an id, a unique prefix or suffix of one, or `last`")
    add("labels", nargs="?", metavar="LABELS", help="a table with the columns `case` and `label`")
    add("--export-sample", metavar="FILE", help="write replies to label (.csv or .jsonl)")
    add(
        "--size",
        type=int,
        default=DEFAULT_SAMPLE_SIZE,
        metavar="N",
        help="rows in the sample (default: 60)",
    )
    add("--random", action="store_true", help="sample cases at random, for a corrected pass rate")
    add_store(parser)
    add_json(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    path, store = arguments.export_sample, arguments.store
    if bool(arguments.labels) == bool(path):
        raise InputError("give either a file of labels, or --export-sample FILE to create one")
    if arguments.random and not path:
        raise InputError("--random needs --export-sample FILE")
    if path:
        rows = export_sample(
            arguments.id, path, size=arguments.size, random=arguments.random, store=store
        )
        summary = {"sample": path, "rows": rows}
        lines = [f"Wrote {format_count(rows, 'row')} to {path}. Put pass or fail under `label`."]
    else:
        calibration = calibrate(arguments.id, arguments.labels, store=store)
        summary, lines = calibration.summary(), list(_describe_calibration(calibration))
    print(json.dumps(summary) if arguments.json else "\n".join(map(sanitize_line, lines)))
    return PASSED


def _describe_calibration(calibration: Calibration) -> Iterator[str]:
    yield f"{calibration.evaluation} against {format_count(calibration.labels, 'label')}"
    for metric, ratings in itertools.groupby(calibration.ratings, lambda rating: rating.metric):
        yield from ("", metric, *format_table([_HEADER, *map(_format_row, ratings)]))
    yield ""
    yield "False pass: the share of the replies labelled fail that were passed. (95% intervals.)"
    yield "False fail: the share of the replies labelled pass that were failed."
    yield "* With the suggested threshold, on labels held out from choosing it."
    yield from ("", f"Disagreements: {len(calibration.disagreements)}")
    yield from _describe_disagreements(calibration.disagreements)
    yield ""
    yield from describe_corrected_rates(calibration.corrected, with_agent=True)
    yield from (f"Note: {note}" for note in calibration.notes)


def _describe_disagreements(disagreements: Sequence[Disagreement]) -> Iterator[str]:
    for each in disagreements:
        repeat = f" #{each.repeat}" if each.repeat > 1 else ""
        turn = f", turn {each.turn}" if each.turn else ""
        yield (
            f"  {each.kind}  {each.agent}/{each.case}{repeat}{turn}, {each.metric}, scored "
            f"{_format_value(each.score)}: {truncate_text(each.reason, _MAX_REASON_LENGTH)}"
        )


def _format_row(rating: Rating) -> tuple[str, ...]:
    current, held_out, threshold = rating.current, rating.held_out, rating.suggested_threshold
    return (
        f"{'strategy' if rating.is_strategy else 'judge'} {rating.rater}",
        str(rating.labels),
        _format_value(current.agreement, current.agreement_interval),
        _format_value(current.kappa),
        _format_value(current.false_pass_rate, current.false_pass_interval),
        _format_value(current.false_fail_rate, current.false_fail_interval),
        "-" if threshold is None else f"{threshold:g}",
        _format_value(held_out.agreement if held_out else None),
        _format_value(held_out.false_pass_rate if held_out else None),
    )


def _format_value(value: float | None, interval: Interval | None = None) -> str:
    return "-" if value is None else f"{value:.2f}" + (f" ({interval})" if interval else "")
