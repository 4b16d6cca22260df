"""`eval-pipeline prune`."""

import argparse
from datetime import UTC, datetime, timedelta

from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_store
from eval_pipeline.model import InputError
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.stats.formatting import format_count
from eval_pipeline.store import Store
from eval_pipeline.store.pruning import delete_records, find_prunable_records


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--older-than", type=float, required=True, metavar="DAYS", help="minimum age to delete"
    )
    parser.add_argument(
        "--keep",
        type=int,
        default=10,
        metavar="N",
        help="always keep each suite's newest N (default: 10)",
    )
    parser.add_argument("--yes", action="store_true", help="delete; without it, only list")
    add_store(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.older_than <= 100_000 or arguments.keep < 1:
        raise InputError("--older-than must be from 0 to 100,000 days, and --keep at least 1")
    before = datetime.now(UTC) - timedelta(days=arguments.older_than)
    records = find_prunable_records(Store(arguments.store), before, arguments.keep)
    for record in delete_records(records) if arguments.yes else records:
        print(record.id, sanitize_line(record.evaluation.suite))
    count = format_count(len(records), "evaluation")
    print(f"Deleted {count}." if arguments.yes else f"With --yes, {count} would be deleted.")
    return PASSED
