"""`eval-pipeline cases`."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from eval_pipeline.cli.main import PASSED
from eval_pipeline.cli.options import add_store
from eval_pipeline.engine.case_export import CaseExport, export_cases
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.store import Store


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the evaluation, or `last`")
    parser.add_argument(
        "--output", "-o", metavar="FILE", required=True, help="a .jsonl, .json, .yaml or .csv file"
    )
    parser.add_argument("--failed", action="store_true", help="write only the cases that failed")
    parser.add_argument("--force", action="store_true", help="overwrite FILE if it exists")
    parser.add_argument(
        "--include-forbidden",
        action="store_true",
        help="write forbidden strings unmasked, so that not_contains can be checked",
    )
    add_store(parser)


def execute_command(arguments: argparse.Namespace) -> int:
    export = export_cases(
        Store(arguments.store).find(arguments.id),
        Path(arguments.output),
        only_failed=arguments.failed,
        overwrite=arguments.force,
        include_forbidden=arguments.include_forbidden,
    )
    for warning in _iter_warnings(export):
        print(f"warning: {sanitize_line(warning)}", file=sys.stderr)
    print(f"Wrote {_format_case_count(export.case_count)} to {sanitize_line(arguments.output)}")
    return PASSED


def _iter_warnings(export: CaseExport) -> Iterator[str]:
    for difference, case_count in export.difference_counts.items():
        yield (
            f"{difference.subject}: {'omitted from' if difference.is_omitted else 'changed in'} "
            f"{_format_case_count(case_count)} (first: {export.first_case_ids[difference]!r}): "
            f"{difference.description}"
        )
    if export.masked_count:
        yield (
            f"{_format_case_count(export.masked_count)} with masked values cannot pass until you "
            "restore the values and delete masked_fields; --include-forbidden writes forbidden "
            "strings unmasked"
        )
    if export.unknown_count:
        yield f"--failed leaves out {_format_case_count(export.unknown_count)} of unknown outcome"


def _format_case_count(count: int) -> str:
    return f"{count:,} case{'s' * (count != 1)}"
