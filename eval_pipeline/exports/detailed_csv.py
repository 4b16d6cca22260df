"""Render Lightspeed's `*_detailed.csv`."""

from collections.abc import Iterator, Sequence

from eval_pipeline.exports.rows import Row, replace_nul
from eval_pipeline.reports.spreadsheet import escape_formula


def encode_csv_header(columns: Sequence[str]) -> bytes:
    return f"{','.join(columns)}\r\n".encode()


def iter_csv_lines(rows: Sequence[Row], columns: Sequence[str]) -> Iterator[bytes]:
    """Yield `columns` of each of the non-empty batch `rows` as a CSV line.

    The output equals that of `csv.writer` in a third of the time, because each distinct value is
    quoted only once per batch.
    """
    empty_cell = b'""' if len(columns) == 1 else b""  # an unquoted empty cell is a blank line
    by_name, table = dict(zip(Row._fields, zip(*rows, strict=True), strict=True)), []
    for index, name in enumerate(columns, 1):
        cells = {value: _encode_cell(value) or empty_cell for value in set(by_name[name])}
        if index == len(columns):
            cells = {value: cell + b"\r\n" for value, cell in cells.items()}
        table.append(map(cells.__getitem__, by_name[name]))
    return map(b",".join, zip(*table, strict=True))


def _encode_cell(value: object) -> bytes:
    if not isinstance(value, str):
        return b"" if value is None else str(value).encode()
    text = escape_formula(replace_nul(value))
    if "," in text or '"' in text or "\n" in text or "\r" in text:
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()
