"""Locates a table's header row and maps its columns to fields."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from eval_pipeline.formats.table.readers.cells import MAX_COLUMNS, Grid, format_cell
from eval_pipeline.model import InputError

MAX_DISPLAYED_COLUMNS = 40
MAX_HEADER_LENGTH = 1000  # a longer cell is data, and slow to compare


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to look for. Header matching ignores case, spaces and punctuation."""

    names: Mapping[str, Sequence[str]]  # the default headers of each field
    required: Collection[str]
    overrides: Mapping[str, str] = field(default_factory=dict)  # `--column`; "" disables the field
    flag: str | None = None  # the flag that sets `overrides`, for messages
    alternatives: Collection[str] = ()  # any of these fields replaces the `required` ones
    optional: Collection[str] = ()  # the fields whose unreadable cells the caller reports
    # Takes a header and `overrides`, and returns more overrides.
    infer_overrides: Callable[[Sequence[str], Mapping[str, str]], dict[str, str]] | None = None

    def list_missing_fields(self, found_fields: Collection[str]) -> list[str]:
        """Return the required fields that `found_fields` neither includes nor replaces."""
        if any(name in found_fields for name in self.alternatives):
            return []
        return [name for name in self.required if name not in found_fields]

    def match_columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return the indexes of the columns in `header` that match each field."""
        keys = [normalize_header(name) for name in header]
        overrides = self.overrides
        if self.infer_overrides:
            overrides = self.infer_overrides(header, overrides) | dict(overrides)
        indexes_by_field = {
            field: [n for n, text in enumerate(header) if text == name]
            or [n for n, text in enumerate(keys) if text == normalize_header(name)]
            for field, name in overrides.items()
            if name
        }
        overridden_indexes = {index for indexes in indexes_by_field.values() for index in indexes}
        for name, default_headers in self.names.items():
            if name not in overrides:
                default_keys = set(map(normalize_header, default_headers))
                indexes_by_field[name] = [
                    n
                    for n, text in enumerate(keys)
                    if text in default_keys and n not in overridden_indexes
                ]
        return {name: indexes for name, indexes in indexes_by_field.items() if indexes}


@dataclass(frozen=True)
class Header:
    grid: Grid
    row: int
    names: list[str]
    column_indexes: dict[str, list[int]]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def describe_columns(header: Sequence[str]) -> str:
    return f"the columns found are {format_headers(header)}"


def format_headers(header: Sequence[str]) -> str:
    names = [repr(name[:60]) for name in header if name]
    suffix = (
        f" and {len(names) - MAX_DISPLAYED_COLUMNS} more"
        if len(names) > MAX_DISPLAYED_COLUMNS
        else ""
    )
    return ", ".join(names[:MAX_DISPLAYED_COLUMNS]) + suffix


def normalize_header(name: str) -> str:
    """Return `name` without case, spaces or punctuation, for comparison."""
    return re.sub(r"[\s_.:?*()\-\ufeff\u200b]+", "", name[:MAX_HEADER_LENGTH].casefold()) or name


def find_header(
    source: str, grids: Sequence[Grid], spec: ColumnSpec, are_worksheets: bool
) -> Header:
    """Return the row that matches the most fields.

    If `are_worksheets`, the grids contain different data, and only one may match.

    Raises:
        InputError: The header is ambiguous, or a required column is missing or ambiguous.
    """
    rows = []
    for grid in grids:
        for number, cells in grid.header_candidates:
            if any(names := [str(format_cell(cell)) for cell in cells[: MAX_COLUMNS + 1]]):
                rows.append(Header(grid, number, names, spec.match_columns(names)))
    if not rows:
        raise InputError(f"{source}: the table is empty")
    complete = [row for row in rows if not spec.list_missing_fields(row.column_indexes)]
    if not complete and not any(row.column_indexes for row in rows):
        # No header is recognized, so use the first row that has the dominant width.
        width_counts = Counter((row.grid.description, row.width) for row in rows if row.width > 1)
        best = max(rows, key=lambda row: width_counts[row.grid.description, row.width] * row.width)
    else:
        best = max(complete or rows, key=lambda row: len(row.column_indexes))
    if len(best.names) > MAX_COLUMNS:
        raise InputError(f"{source}: more than the limit of {MAX_COLUMNS:,} columns")
    other_matches = [row for row in complete if row is not best]
    if are_worksheets and (
        other_sheets := [row for row in other_matches if row.grid is not best.grid]
    ):
        descriptions = ", ".join(
            dict.fromkeys(row.grid.description for row in [best, *other_sheets])
        )
        raise InputError(
            f"{source}: several worksheets fit ({descriptions}); choose one with --sheet"
        )
    for row in other_matches:
        if row.grid is best.grid and row.row < best.row and row.width > 1:
            raise InputError(f"{source}: rows {row.row} and {best.row} both look like the header")
    if errors := list(_find_column_errors(best, spec)):
        location = f"{source}: row {best.row}" if best.row else source
        raise InputError(
            f"{location}: {message}; {describe_columns(best.names)}" for message in errors
        )
    return best


def is_probable_typo(name: str, default_headers: Sequence[str]) -> bool:
    """Return whether `name` is a probable typo of one of `default_headers`."""
    return bool(
        difflib.get_close_matches(
            normalize_header(name), list(map(normalize_header, default_headers)), 1, cutoff=0.85
        )
    )


def _find_column_errors(header: Header, spec: ColumnSpec) -> Iterator[str]:
    extra_names = {name: () for name in header.column_indexes if name not in spec.names}
    for name, default_headers in {**spec.names, **extra_names}.items():
        indexes = header.column_indexes.get(name, [])
        hint = f"; choose one with {spec.flag} {name}=HEADER" if spec.flag else ""
        if len(indexes) > 1:
            conflicting = " and ".join(repr(header.names[index]) for index in indexes)
            yield f"{conflicting} could each be the {name} column{hint}"
        elif not indexes and spec.overrides.get(name):
            yield f"no column {spec.overrides[name]!r}"
        elif name in spec.list_missing_fields(header.column_indexes):
            yield f"no {name} column (usually headed {', '.join(default_headers)}){hint}"
