"""A worksheet's cells, each as the text that the spreadsheet shows for it.

openpyxl's read-only worksheet drops rows and cells that are out of order, and cannot tell an empty
cell from a formula with no result, so only its conversions of dates and coordinates are used.
"""

import datetime
import functools
from collections.abc import Collection, Iterator
from typing import Any
from xml.etree.ElementTree import Element

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import from_excel, from_ISO8601

from eval_pipeline.formats.table.readers.cells import (
    NormalizedDateCell,
    UnreadableCell,
    format_cell,
)
from eval_pipeline.formats.table.readers.number_formats import format_number
from eval_pipeline.formats.table.readers.xlsx_package import Package, get_text, unescape_text
from eval_pipeline.formats.table.readers.xlsx_xml import MAIN, iter_elements

BLOCK_BYTES = 2**20
_MAX_TAG_BYTES = 2**16
_ROW, _FORMULA, _VALUE, _INLINE = (MAIN + tag for tag in ("row", "f", "v", "is"))
_MAX_COLUMN_NUMBER = column_index_from_string("ZZZ")
_is_date_format = functools.lru_cache(is_date_format)


class Worksheet:
    def __init__(self, package: Package, part: str) -> None:
        self._package, self._part = package, part

    def iter_xml_blocks(self) -> Iterator[bytes]:
        """Yield the part's bytes in blocks. No tag shorter than _MAX_TAG_BYTES is split."""
        remainder = b""
        with self._package.archive.open(self._part) as source:
            while block := source.read(BLOCK_BYTES):
                block = remainder + block
                tag_index = block.rfind(b"<", -_MAX_TAG_BYTES)
                end = len(block) if tag_index < 0 else tag_index
                yield block[:end]
                remainder = block[end:]
        yield remainder

    def iter_rows(
        self, columns: Collection[int] | None = None
    ) -> Iterator[tuple[int, dict[int, Any]]]:
        """Yield each row's number and its cells, keyed by zero-based column index."""
        number = 0
        for row in iter_elements(self._package.archive, self._part, _ROW):
            previous, number = number, int(float(row.get("r", number + 1)))
            if number <= previous:
                raise ValueError(f"row {number} comes after row {previous}")
            column, cells = 0, {}
            for cell in row:
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                if column > _MAX_COLUMN_NUMBER:
                    raise ValueError(f"{self._part} has more in one row than a worksheet can hold")
                if columns is None or column - 1 in columns:
                    cells[column - 1] = self._format_cell(cell)
            if cells:
                yield number, cells

    def _format_cell(self, cell: Element) -> str | None:
        children = {child.tag: child for child in cell}
        if _INLINE in children:
            return get_text(children[_INLINE])
        kind = cell.get("t", "n")
        text = children[_VALUE].text if _VALUE in children and kind != "inlineStr" else None
        if not text:
            has_empty_result = kind == "str" and _VALUE in children
            if _FORMULA in children and not has_empty_result:
                return UnreadableCell(
                    "is a formula with no saved result; open and save the workbook"
                )
            return None
        match kind:
            case "s":
                return self._package.strings[int(text)]
            case "e":
                return UnreadableCell(f"holds the error {text}")
            case "b":
                return "TRUE" if int(text) else "FALSE"
            case "d":
                return _format_date(from_ISO8601(text), self._get_number_format(cell))
            case "n":
                return self._format_number(float(text), self._get_number_format(cell))
        return unescape_text(text)

    def _format_number(self, number: float, number_format: str) -> str:
        if _is_date_format(number_format):
            try:
                date = from_excel(number, self._package.epoch, is_timedelta_format(number_format))
            except OverflowError, ValueError:
                return UnreadableCell("holds the error #VALUE!")
            return _format_date(date, number_format)
        try:
            return format_number(number, number_format)
        except ValueError as error:
            return UnreadableCell(f"{error}; format the cell as Text and type it again")

    def _get_number_format(self, cell: Element) -> str:
        return (self._package.number_formats or ["General"])[int(cell.get("s") or 0)]


def _format_date(
    value: datetime.date | datetime.time | datetime.timedelta, number_format: str
) -> str:
    text, pattern = format_cell(value), number_format.replace("\\", "").lower()
    return (
        text if pattern == "yyyy-mm-dd" and len(text) == len(pattern) else NormalizedDateCell(text)
    )
