"""Writes rows of the case schema as JSONL, JSON, YAML or CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import yaml

from eval_pipeline.formats.spool import Spool
from eval_pipeline.formats.table.readers.cells import format_cell
from eval_pipeline.formats.table.readers.delimited import escape_cell
from eval_pipeline.formats.table.writer.check_fields import CellEncoder
from eval_pipeline.model import Json

WRITABLE_SUFFIXES = ".jsonl", ".json", ".yaml", ".yml", ".csv"


def get_cell_encoder(suffix: str) -> CellEncoder:
    """Return the function that gives the cell which is read back from a file with `suffix`."""
    if suffix == ".csv":
        return lambda value: format_cell(_encode_csv_cell(value).replace("\r", "\n"))
    return format_cell


def write_rows(file: IO[bytes], suffix: str, rows: Iterable[Json]) -> None:
    """Write `rows` to `file` in the format of `suffix`, one row at a time.

    Raises:
        StoreError: For CSV, whose header needs every row, the temporary file cannot be written.
    """
    if suffix == ".csv":
        parts = _iter_csv_parts(rows)
    elif suffix == ".jsonl":
        parts = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        parts = _iter_json_parts(rows) if suffix == ".json" else _iter_yaml_parts(rows)
    file.writelines(map(str.encode, parts))


def _iter_json_parts(rows: Iterable[Json]) -> Iterator[str]:
    yield "["
    for index, row in enumerate(rows):
        yield (",\n" if index else "\n") + json.dumps(row, ensure_ascii=False, indent=2)
    yield "\n]\n"


def _iter_yaml_parts(rows: Iterable[Json]) -> Iterator[str]:
    is_empty = True
    for row in rows:
        is_empty = False
        copy = json.loads(json.dumps(row))  # shared values would be written as anchors
        yield yaml.dump([copy], Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
    if is_empty:
        yield "[]\n"


def _iter_csv_parts(rows: Iterable[Json]) -> Iterator[str]:
    spool, header, row_count = Spool(), dict[str, None](id=None), 0
    for row in rows:
        header |= dict.fromkeys(row)
        row_count = spool.append_block(json.dumps(row).encode()) + 1
    yield "\ufeff" + ",".join(header) + "\r\n"  # Excel needs the byte order mark to read UTF-8
    for index in range(row_count):
        row, line = json.loads(spool.read_block(index)), io.StringIO()
        cells = (escape_cell(_encode_csv_cell(row.get(field, ""))) for field in header)
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
        yield line.getvalue()


def _encode_csv_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip().replace("\0", "\ufffd")  # the reader rejects a file with NUL bytes
    return json.dumps(value, ensure_ascii=False)
