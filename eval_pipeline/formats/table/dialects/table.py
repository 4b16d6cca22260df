"""Opens a table of cases, in our own schema or in another tool's dialect."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from eval_pipeline.formats.table.dialects import results
from eval_pipeline.formats.table.dialects.cell_translation import translate_rows
from eval_pipeline.formats.table.dialects.column_paths import add_path_columns
from eval_pipeline.formats.table.dialects.header_rules import infer_overrides
from eval_pipeline.formats.table.dialects.promptfoo import PromptfooReader, find_test_header
from eval_pipeline.formats.table.readers.rows import Row, Table, open_grids, read_grids
from eval_pipeline.formats.table.schema.columns import build_column_spec


def open_case_table(
    source: Any,
    column_overrides: Mapping[str, str],
    sheet: str | None = None,
    *,
    keep_unknown: bool = False,
    optional_fields: Collection[str] = (),
    has_agent: bool = False,
) -> tuple[Table, Iterator[Row]]:
    """Return the header of `source`, and an iterator over its rows in our schema.

    Args:
        source: A path, a list of dictionaries or a DataFrame.
        column_overrides: The `--column` flags.
        sheet: The worksheet of an XLSX file.
        keep_unknown: Whether rows also have the cells of columns that match no field.
        optional_fields: The fields whose unreadable cells are yielded instead of being errors.
        has_agent: Whether the questions are sent to an agent.

    Raises:
        InputError: As for `open_table`, or the file uses a feature that has no translation.
    """
    spec = dataclasses.replace(build_column_spec(column_overrides), optional=optional_fields)
    name, suffix, grids = read_grids(source, sheet)
    grids = [add_path_columns(name, grid, spec.overrides.values()) for grid in grids]
    used_headers: set[str] = set()
    if results_grid := next(filter(results.is_results_grid, grids), None):
        grid, spec = results.translate_results(name, results_grid, spec, has_agent)
        grids = [grid]
    elif header := find_test_header(name, grids, spec, suffix == ".xlsx"):
        reader = PromptfooReader(name, *header, spec)
        grids, spec, used_headers = [reader.grid], reader.spec, reader.used_headers
    else:
        spec = dataclasses.replace(spec, infer_overrides=infer_overrides)
    table, rows = open_grids(name, grids, spec, suffix, keep_unknown)
    table = dataclasses.replace(table, used_headers=used_headers)
    return table, translate_rows(table, rows, has_only_text=suffix in (".csv", ".tsv", ".xlsx"))
