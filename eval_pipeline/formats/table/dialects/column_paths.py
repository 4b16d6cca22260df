"""Adds a column for each `--column` value that is a dotted path into nested records."""

import contextlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from eval_pipeline.formats.table.readers.cells import Grid, RawRow, UnreadableCell, format_cell
from eval_pipeline.formats.table.schema.structured_cells import load_cell_value
from eval_pipeline.model import InputError

MISSING = object()
_INDEX = re.compile(r"-?[0-9]{1,9}")
_RETAINED_ROOTS = frozenset({"messages", "turns", "metadata", "vars"})
"""These columns keep their own meaning when a path reads a part of them."""


def resolve_path(value: Any, segments: Sequence[str]) -> Any:
    """Return the part of `value` at `segments`, or `MISSING`.

    A segment is a key, or a list index that counts from the end if negative. JSON text is parsed.
    """
    for segment in segments:
        if isinstance(value, UnreadableCell):
            break
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                text = value.strip()
                value = load_cell_value(text, list if text.startswith("[") else dict, "")
        if isinstance(value, dict) and segment in value:
            value = value[segment]
        elif (
            isinstance(value, list | tuple)
            and _INDEX.fullmatch(segment)
            and -len(value) <= int(segment) < len(value)
        ):
            value = value[int(segment)]
        else:
            return MISSING
    return value


def add_path_columns(source: str, grid: Grid, headers: Collection[str]) -> Grid:
    """Return `grid` with a column for each of `headers` that is a path into one of its columns.

    A column whose name has the dots takes precedence. The rows raise InputError at their end if a
    path exists in none of them.
    """
    dotted_headers = [name for name in dict.fromkeys(headers) if "." in name and "{{" not in name]
    if not dotted_headers:
        return grid
    original_rows = dict(grid.header_candidates)
    paths_by_row: dict[int, list[tuple[str, int, list[str]]]] = {}
    candidates: list[RawRow] = []
    for number, cells in grid.header_candidates:
        names = [str(format_cell(cell)) for cell in cells]
        paths = paths_by_row[number] = [
            (path, names.index(segments[0]), segments[1:])
            for path in dotted_headers
            if path not in names and (segments := path.split("."))[0] in names
        ]
        for _, index, _ in paths:
            if names[index] not in _RETAINED_ROOTS and names[index] not in headers:
                names[index] = ""
        candidates.append((number, [*names, *(path for path, _, _ in paths)]))

    def iter_rows(header: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        original, paths = original_rows[header[0]], paths_by_row[header[0]]
        columns = [
            paths[index - len(original)] if index >= len(original) else ("", index, [])
            for index in column_indexes
        ]
        indexes = list(dict.fromkeys(index for _, index, _ in columns))
        missing_paths = {path for path, _, _ in columns if path}
        for number, cells in grid.iter_rows((header[0], original), indexes):
            roots, values = dict(zip(indexes, cells, strict=True)), list[Any]()
            for path, index, segments in columns:
                if (value := resolve_path(roots[index], segments)) is not MISSING:
                    missing_paths.discard(path)
                values.append(None if value is MISSING else value)
            yield number, values
        if missing_paths:
            raise InputError(
                f"{source}: --column: no row has {path!r}" for path in sorted(missing_paths)
            )

    return Grid(grid.description, candidates, iter_rows)
