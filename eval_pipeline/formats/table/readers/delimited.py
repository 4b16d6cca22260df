"""Reads CSV and TSV files."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from eval_pipeline.formats.documents import MAX_FILE_BYTES
from eval_pipeline.formats.table.readers.cells import Grid, RawRow
from eval_pipeline.formats.table.readers.text_file import WORD_JOINER, TextFile
from eval_pipeline.formats.validation import ErrorCollector

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_QUOTING_ERROR = "a cell that starts with a quote must end with one, and double any quote inside it"
_HEADER_SEARCH_LENGTH = 4 * 2**20  # characters
_FORMULA_START = re.compile(rf"{WORD_JOINER}*[=+@-]")


def escape_cell(cell: str) -> str:
    """Prefix the stripped `cell` with a word joiner if a spreadsheet would evaluate it.

    The reader removes the prefix. It could not tell the usual apostrophe from a quotation's.
    """
    return WORD_JOINER + cell if _FORMULA_START.match(cell) else cell


def _unescape_cell(cell: str) -> str:
    return cell.removeprefix(WORD_JOINER) if _FORMULA_START.match(cell) else cell


def read_delimited_grids(path: str, max_header_row: int) -> list[Grid]:
    """Return one Grid per delimiter. `find_header` selects the one whose header matches best."""
    file = TextFile(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    with file.open_text() as text:
        prefix = text.read(_HEADER_SEARCH_LENGTH)
    return [
        Grid(
            f"text separated by {DELIMITERS[delimiter]}",
            list(
                itertools.islice(
                    enumerate(_make_reader(_iter_lines(prefix), delimiter), 1), max_header_row
                )
            ),
            functools.partial(_iter_rows, file, delimiter),
        )
        for delimiter in sorted(
            DELIMITERS, key=lambda d: d != "\t" or path.lower().endswith(".csv")
        )
    ]


def _iter_rows(
    file: TextFile, delimiter: str, header: RawRow, column_indexes: Sequence[int]
) -> Iterator[RawRow]:
    width, is_always_padded = len(header[1]), True
    long_rows: list[tuple[int, int, bool]] = []
    errors = ErrorCollector()
    for number, cells in _parse_rows(file, delimiter, errors):
        if number <= header[0]:
            continue
        if file.has_word_joiner:
            cells = list(map(_unescape_cell, cells))
        if len(cells) <= width:
            is_always_padded = is_always_padded and not any(cells)
        elif "".join(cells[width - 1 :]).strip():
            long_rows.append((number, len(cells), bool("".join(cells[width:]).strip())))
        yield number, [cells[index] if index < len(cells) else "" for index in column_indexes]
    # An extra empty cell is harmless if every row has one. Otherwise the row may be misaligned.
    errors[:0] = (
        f"{file.path}: row {row}: has {length} cells but the header has {width}; "
        f"put quotes around any cell that contains {delimiter!r}"
        for row, length, overflows in long_rows
        if overflows or not is_always_padded
    )
    errors.raise_if_any()


def _parse_rows(
    file: TextFile, delimiter: str, errors: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield numbered rows, up to the first with malformed quotes, which is added to `errors`."""
    number = 0
    with file.open_text() as lines, contextlib.suppress(csv.Error):
        for number, cells in enumerate(_make_reader(lines, delimiter, strict=True), 1):
            yield number, cells
        return
    # Strict mode also rejects spaces after a closing quote, so validate the rest without them.
    # Removing them can alter text inside a quoted cell, so the cells come from a second reader.
    padded_quote = re.compile(rf'" +(?=[{delimiter}\n]|\Z)')
    with file.open_text() as lines:
        original_lines, copied_lines = itertools.tee(lines)
        stripped_lines = (padded_quote.sub('"', line) for line in copied_lines)
        row_pairs = zip(
            _make_reader(stripped_lines, delimiter, strict=True),
            _make_reader(original_lines, delimiter),
            strict=False,
        )
        try:
            for _, cells in itertools.islice(row_pairs, number, None):
                number += 1
                yield number, cells
        except csv.Error:
            errors.append(f"{file.path}: row {number + 1}: {_QUOTING_ERROR}")


def _make_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _iter_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text`. `io.StringIO` would copy it, at four bytes per character."""
    return map(re.Match.group, re.finditer(r".*\n|.+", text))
