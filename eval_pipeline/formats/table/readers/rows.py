"""Reads a table of any format into rows of text, keyed by field."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from eval_pipeline.formats.documents import MAX_FILE_BYTES
from eval_pipeline.formats.input_file import MAX_STREAMED_FILE_BYTES, STREAMED_SIZE_LIMIT
from eval_pipeline.formats.list_files import LIST_SUFFIXES
from eval_pipeline.formats.table.readers.cells import (
    ROW_LIMIT_ERROR,
    SIZE_LIMIT_ERROR,
    Grid,
    NormalizedDateCell,
    UnreadableCell,
    format_cell,
)
from eval_pipeline.formats.table.readers.delimited import read_delimited_grids
from eval_pipeline.formats.table.readers.header import ColumnSpec, Header, find_header
from eval_pipeline.formats.table.readers.record_lists import read_list_file_grid, read_python_grid
from eval_pipeline.formats.table.readers.records import read_frame_grid, read_jsonl_grid
from eval_pipeline.formats.validation import MAX_CASES, ErrorCollector
from eval_pipeline.model import InputError

MAX_HEADER_ROW = 50
MAX_ROW_NUMBER = 2 * MAX_CASES + MAX_HEADER_ROW  # some writers add a blank row after each row
EMPTY_LIST_FIELDS = frozenset(
    {"contexts", "tool_calls", "expected_tool_calls", "messages", "turns"}
)
"""The fields in which an empty list differs from a missing value."""


class Row(NamedTuple):
    """One row of a table, as text."""

    number: int  # as a spreadsheet numbers it
    cells: dict[str, str]  # by field; empty cells are left out
    unknown: dict[str, Any] | None = None  # the unconverted values of other columns, by header


@dataclass(frozen=True)
class Table:
    """A table whose headers have been mapped to fields."""

    source: str
    description: str  # the detected format and header row
    header: list[str]
    columns: dict[str, str]  # the header of each field that was found
    rows: list[Row]  # empty if the table is from `open_table`
    warnings: list[str]
    used_headers: Collection[str] = ()  # columns that match no field, but that a template reads

    def format_error(self, row: int, field: str | None, message: str) -> str:
        """Return `message` prefixed with the source, the row number and `field`'s header."""
        column = f", column {self.columns[field]!r}" if field in self.columns else ""
        return f"{self.source}: row {row}{column}: {message}"


def read_rows(source: Any, spec: ColumnSpec, sheet: str | None = None) -> Table:
    """Return the table of `open_table` with all its rows in memory. Raises InputError."""
    table, rows = open_table(source, spec, sheet)
    table.rows.extend(rows)
    return table


def open_table(
    source: Any, spec: ColumnSpec, sheet: str | None = None, keep_unknown: bool = False
) -> tuple[Table, Iterator[Row]]:
    """Return the header of `source`, and an iterator over its rows.

    `source` is a path, a list of dictionaries or a DataFrame. With `keep_unknown`, each row also
    has the cells of the columns that match no field.

    Rows with no cell in a matched column are omitted. The table's warnings are complete once the
    iterator is exhausted.

    Raises:
        InputError: The table is unreadable or exceeds a limit, a required column is missing, or a
            column is ambiguous. The iterator raises the errors in the rows, after the last row.
    """
    name, suffix, grids = read_grids(source, sheet)
    return open_grids(name, grids, spec, suffix, keep_unknown)


def read_grids(source: Any, sheet: str | None) -> tuple[str, str, list[Grid]]:
    """Return the name, file suffix and candidate readings of `source`. Raises InputError."""
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    is_list = isinstance(source, list | tuple)
    name = path or ("the list" if is_list else "the DataFrame")
    suffix = Path(path or "").suffix.lower()
    if sheet is not None and suffix != ".xlsx":
        raise InputError(f"{name}: --sheet applies only to XLSX files")
    if path is not None:
        grids = _read_file_grids(path, suffix, sheet)
    else:
        grids = [read_python_grid(name, source) if is_list else read_frame_grid(source)]
    return name, suffix, grids


def open_grids(
    name: str, grids: list[Grid], spec: ColumnSpec, suffix: str, keep_unknown: bool = False
) -> tuple[Table, Iterator[Row]]:
    """Return what `open_table` does, for `grids` from the source `name` of the type `suffix`."""
    header = find_header(name, grids, spec, are_worksheets=suffix == ".xlsx")
    column_indexes = {field: index for field, [index] in header.column_indexes.items()}
    has_id = "id" in column_indexes or "id" in spec.overrides or "id" not in spec.names
    if suffix in LIST_SUFFIXES and "name" in header.names and not has_id:  # as in a manifest
        column_indexes["id"] = header.names.index("name")
    columns = {field: header.names[index] for field, index in column_indexes.items()}
    description = header.grid.description + (f", header in row {header.row}" if header.row else "")
    table = Table(name, description, [n for n in header.names if n], columns, [], [])
    used_indexes = set(column_indexes.values())
    unknown_indexes = [
        index
        for index, text in enumerate(header.names)
        if keep_unknown and text and index not in used_indexes
    ]
    is_streamed = suffix != ".xlsx"
    rows = _iter_rows(table, header, column_indexes, unknown_indexes, is_streamed, spec.optional)
    return table, rows


def _iter_rows(
    table: Table,
    header: Header,
    column_indexes: dict[str, int],
    unknown_indexes: list[int],
    is_streamed: bool,
    optional_fields: Collection[str],
) -> Iterator[Row]:
    max_size = MAX_STREAMED_FILE_BYTES if is_streamed else MAX_FILE_BYTES
    size_error = f"unpacks to more than {STREAMED_SIZE_LIMIT}" if is_streamed else SIZE_LIMIT_ERROR
    row_count = 0
    errors, normalized_dates, size = ErrorCollector(), dict[str, tuple[int, str]](), 0
    unknown_names = [header.names[index] for index in unknown_indexes]
    list_positions = {f: n for n, f in enumerate(column_indexes) if f in EMPTY_LIST_FIELDS}
    with errors:
        for number, values in header.grid.iter_rows(
            (header.row, header.names), [*column_indexes.values(), *unknown_indexes]
        ):
            cells = {
                f: text
                for f, v in zip(column_indexes, values, strict=False)
                if (text := format_cell(v))
            }
            for field, position in list_positions.items():
                if field not in cells and isinstance(values[position], list | tuple):
                    cells[field] = "[]"
            unknown = None
            if unknown_names:
                unknown = dict(zip(unknown_names, values[len(column_indexes) :], strict=True))
                size += sum(len(value) for value in unknown.values() if isinstance(value, str))
            for field, text in cells.items():
                size += len(text)
                if type(text) is str:
                    continue
                if isinstance(text, UnreadableCell) and field not in optional_fields:
                    errors.append(table.format_error(number, field, text))
                elif isinstance(text, NormalizedDateCell):
                    cells[field] = str(text)
                    normalized_dates.setdefault(field, (number, text))
            # Concatenated files repeat their header.
            is_data = bool(cells) and (cells != table.columns or not header.row)
            row_count += is_data
            if row_count > MAX_CASES or number > MAX_ROW_NUMBER:
                raise InputError(f"{table.source}: {ROW_LIMIT_ERROR}")
            if size > max_size:  # shared strings can expand past the file's size
                raise InputError(f"{table.source}: {size_error}")
            if is_data and not errors:
                yield Row(number, cells, unknown)
    errors.raise_if_any()
    for field, (number, text) in normalized_dates.items():
        message = f"dates and times are read like {text}; format the column as Text to keep others"
        table.warnings.append(table.format_error(number, field, message))


def _read_file_grids(path: str, suffix: str, sheet: str | None) -> list[Grid]:
    if suffix == ".xlsx":
        from eval_pipeline.formats.table.readers.workbook import read_workbook_grids

        return read_workbook_grids(path, sheet, MAX_HEADER_ROW)
    if suffix in (".csv", ".tsv"):
        return read_delimited_grids(path, MAX_HEADER_ROW)
    if suffix == ".jsonl":
        return [read_jsonl_grid(path)]
    if suffix in LIST_SUFFIXES:
        return [read_list_file_grid(path)]
    if suffix == ".parquet":
        from eval_pipeline.formats.table.readers.parquet import read_parquet_grid

        return [read_parquet_grid(path)]
    raise InputError(
        f"{path}: a table must be a .csv, .tsv, .xlsx, .jsonl, .json, .yaml or .parquet file"
    )
