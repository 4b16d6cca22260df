"""Reads the worksheets of an XLSX file as grids."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from openpyxl.utils import range_boundaries

from eval_pipeline.formats.documents import MAX_FILE_BYTES
from eval_pipeline.formats.table.readers.cells import (
    ROW_LIMIT_ERROR,
    SIZE_LIMIT_ERROR,
    Grid,
    RawRow,
)
from eval_pipeline.formats.table.readers.worksheet import Worksheet
from eval_pipeline.formats.table.readers.xlsx_package import Package, open_archive
from eval_pipeline.formats.validation import MAX_CASES, format_suggestion
from eval_pipeline.model import InputError

_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")
_MAX_HEADER_CELL_COUNT = 10_000_000  # in the top rows of all worksheets
_FILLED_ROW = re.compile(rb"[/:](?:v|is)>.*?(?:row>|\Z)", re.DOTALL)


def read_workbook_grids(path: str, sheet: str | None, max_header_row: int) -> list[Grid]:
    """Return the Grid of worksheet `sheet`, or of each visible worksheet if it is None.

    Raises:
        InputError: The file is damaged or exceeds a limit, or `sheet` does not exist.
    """
    with _translate_errors(path):
        archive = open_archive(path)
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{path}: {SIZE_LIMIT_ERROR}")
        package = Package(archive)
        parts = {s.name: s.part for s in package.sheets if s.is_visible or sheet is not None}
        selected_names = [name for name in parts if sheet is None or name.lower() == sheet.lower()]
        if sheet is not None and not selected_names:
            available = ", ".join(map(repr, parts)) + format_suggestion(sheet, parts)
            raise InputError(f"{path}: no worksheet {sheet!r}; the worksheets are {available}")
        grids, header_cell_count = [], 0
        for name in selected_names:
            worksheet = Worksheet(package, parts[name])
            header_candidates = [
                (number, [cells.get(column) for column in range(max(cells, default=-1) + 1)])
                for number, cells in itertools.takewhile(
                    lambda r: r[0] <= max_header_row, worksheet.iter_rows()
                )
            ]
            header_cell_count += sum(len(cells) for _, cells in header_candidates)
            if header_cell_count > _MAX_HEADER_CELL_COUNT:
                raise InputError(
                    f"{path}: too many wide worksheets to search; name one with --sheet"
                )
            rows = functools.partial(_iter_rows, path, worksheet)
            grids.append(Grid(f"worksheet {name!r}", header_candidates, rows))
        return grids


def _iter_rows(
    path: str, sheet: Worksheet, header: RawRow, column_indexes: Sequence[int]
) -> Iterator[RawRow]:
    with _translate_errors(path):
        last_merged_rows = _scan_worksheet(path, sheet, MAX_CASES + header[0])
        # A vertically merged cell gives its value to each row that it spans.
        spans: dict[int, tuple[int, Any]] = dict.fromkeys(column_indexes, (0, None))
        for number, cells in sheet.iter_rows(frozenset(column_indexes)):
            if number > header[0]:
                for column in column_indexes:
                    if number > spans[column][0]:
                        spans[column] = last_merged_rows.get((number, column), 0), cells.get(column)
                yield number, [spans[column][1] for column in column_indexes]


def _scan_worksheet(path: str, sheet: Worksheet, max_row_count: int) -> dict[tuple[int, int], int]:
    """Return the last row of each merged range, by its first row and column index.

    Raises:
        InputError: There are over `max_row_count` filled rows, or over MAX_CASES merged ranges.
    """
    last_merged_rows, row_count, range_count, is_in_row = {}, 0, 0, False
    for xml in sheet.iter_xml_blocks():
        # Counting the rows with the XML parser would take ten times as long.
        row_count -= is_in_row  # the previous block's last row is matched again
        for match in _FILLED_ROW.finditer(b"/v>" + xml if is_in_row else xml):
            row_count += 1
            is_in_row = not match[0].endswith(b"row>")
        if row_count > max_row_count:
            raise InputError(f"{path}: {ROW_LIMIT_ERROR}")
        for match in _MERGED.finditer(xml):
            if (range_count := range_count + 1) > MAX_CASES:
                raise InputError(f"{path}: more than the limit of {MAX_CASES:,} merged ranges")
            column, first_row, _, last_row = range_boundaries(match[1].decode())
            last_merged_rows[first_row, column - 1] = last_row
    return last_merged_rows


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:  # the ZIP and XML parsers' errors share no base class
        cause = f"{type(error).__name__}: {error}"
        hint = "save it as an Excel workbook with no password"
        raise InputError(f"{path}: not a readable XLSX file ({cause}); {hint}") from None
