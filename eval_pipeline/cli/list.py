"""`eval-pipeline list`."""

import argparse
import json
from itertools import chain, islice

from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_json, add_store
from eval_pipeline.model import Json
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.model.verdict import format_four_decimals
from eval_pipeline.stats.formatting import format_table
from eval_pipeline.store import Record, Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suite", metavar="NAME", help="list only this suite's evaluations")
    parser.add_argument(
        "--limit", type=int, default=50, metavar="N", help="maximum rows; 0 for all (default: 50)"
    )
    add_store(parser)
    add_json(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    store = Store(arguments.store)
    ids = store.list_ids_by_suite_name(arguments.suite) if arguments.suite else store.list_ids()
    newest, limit = ids[::-1], max(0, arguments.limit) or len(ids)
    # Older records are read only to replace newer ids that have no readable record.
    records = chain(store.iter_records(newest[:limit]), store.iter_records(newest[limit:]))
    entries = list(map(_build_entry, islice(records, limit)))
    if arguments.json:
        for entry in entries:
            print(json.dumps(entry))
    elif entries:
        _print_table(entries)
        if len(ids) > limit:
            print(f"and {len(ids) - limit} older; --limit 0 lists all")
    else:
        print(f"No evaluations in {store.location}.")
    return PASSED


def _build_entry(record: Record) -> Json:
    header, verdict = record.evaluation, record.verdict
    return {
        "evaluation": header.id,
        "suite": header.suite,
        "platform": header.platform,
        "verdict": verdict.outcome if verdict else "unfinished",
        "score": verdict.score if verdict else None,
        "passed": f"{verdict.cases.passed}/{verdict.cases.total}" if verdict else None,
        "origin": header.origin,
        "purpose": _describe_purpose(record),
    }


def _describe_purpose(record: Record) -> str:
    if record.verdict and record.verdict.labels:
        return "human labels"
    return "estimate" if record.verdict and record.verdict.estimate else record.evaluation.purpose


def _print_table(entries: list[Json]) -> None:
    rows = [[key.upper() for key in entries[0]]]
    for entry in entries:
        score = None if entry["score"] is None else format_four_decimals(entry["score"])
        rows.append([sanitize_line(value or "-") for value in (entry | {"score": score}).values()])
    print(*(line.lstrip() for line in format_table(rows)), sep="\n")
