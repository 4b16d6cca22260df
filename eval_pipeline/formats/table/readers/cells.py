"""The intermediate form of every table format, and the conversion of cell values to text."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from eval_pipeline.formats.documents import MAX_FILE_BYTES
from eval_pipeline.formats.validation import MAX_CASES
from eval_pipeline.formats.yaml_tree import UnquotedScalar
from eval_pipeline.model.text import replace_surrogates

RawRow = tuple[int, Sequence[Any]]
"""A row number and the row's cell values."""

MAX_COLUMNS = 2**14  # as in Excel
ROW_LIMIT_ERROR = f"more than the limit of {MAX_CASES:,} rows"
SIZE_LIMIT_ERROR = f"unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB"


@dataclass(frozen=True)
class Grid:
    """One candidate reading of a file: a worksheet, or text split on one delimiter."""

    description: str
    header_candidates: Sequence[RawRow]  # the first rows; row 0 is a header stored outside the rows
    iter_rows: Callable[
        [RawRow, Sequence[int]], Iterable[RawRow]
    ]  # arguments: header, column indexes


class ListCell(str):
    """A list-valued cell, as JSON text. `value` is the list as its reader parsed it."""

    value: Sequence[Any]

    @property
    def items(self) -> tuple[str, ...]:
        """The text of each non-empty item."""
        return tuple(str(text) for item in self.value if (text := format_cell(item)))


class MappingCell(str):
    """A mapping-valued cell, as JSON text. `value` is the mapping as its reader parsed it."""

    value: dict[str, Any]


class UnreadableCell(str):
    """A cell whose text cannot be determined. The string is the error message."""


class NormalizedDateCell(str):
    """A date or time in ISO 8601, from a cell that displays it in another format."""


def format_cell(value: Any) -> str:
    """Convert a cell value to text. Strings are stripped, CRLF becomes LF, and None is empty."""
    if type(value) is str:
        return value.strip().replace("\r\n", "\n")
    if isinstance(value, UnreadableCell | NormalizedDateCell):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, msgspec.Raw | bytes):
        try:
            return format_cell(bytes(value).decode())
        except UnicodeDecodeError:
            return UnreadableCell("holds bytes that are not UTF-8 text")
    if isinstance(value, float):
        # pandas converts an integer column to floats if any cell is empty.
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, dict):
        mapping_cell = MappingCell(_to_json(value))
        mapping_cell.value = value
        return mapping_cell
    if isinstance(value, list | tuple):
        list_cell = ListCell(_to_json(value) if value else "")
        list_cell.value = value
        return list_cell
    return format_cell(str(value)[:])


def _encode_scalar(value: Any) -> Any:
    return value.value if isinstance(value, UnquotedScalar) else str(value)


def _to_json(value: Any) -> str:
    try:
        encoded = msgspec.json.encode(value, enc_hook=_encode_scalar)
    except UnicodeEncodeError:
        encoded = msgspec.json.encode(replace_surrogates(value), enc_hook=_encode_scalar)
    return msgspec.json.format(encoded, indent=0).decode()
