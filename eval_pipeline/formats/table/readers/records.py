"""Reads JSONL files and DataFrames, which have column names but no header row."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from eval_pipeline.formats.documents import sanitize_json
from eval_pipeline.formats.table.readers.cells import ROW_LIMIT_ERROR, Grid, RawRow
from eval_pipeline.formats.table.readers.text_file import TextFile
from eval_pipeline.formats.validation import MAX_CASES, ErrorCollector
from eval_pipeline.formats.yaml_tree import MAX_DEPTH
from eval_pipeline.model import InputError
from eval_pipeline.model.text import replace_surrogates


def read_jsonl_grid(path: str) -> Grid:
    """Return the file's Grid. Raises InputError listing each line that is not a JSON object."""
    file, errors, keys = TextFile(path), ErrorCollector(), dict[str, Any]()
    for number, line in _iter_nonblank_lines(file):
        if number > MAX_CASES:
            raise InputError(f"{path}: {ROW_LIMIT_ERROR}")
        if number == 1 and line.startswith("["):
            raise InputError(f"{path}: starts a JSON array, but each line must be one JSON object")
        try:
            keys |= dict.fromkeys(_parse_record(line))
        except json.JSONDecodeError as error:
            errors.append(f"{path}: row {number}: not one JSON object on a line: {error.msg}")
        except RecursionError:
            errors.append(f"{path}: row {number}: nested more than {MAX_DEPTH} levels deep")
        except ValueError as error:
            errors.append(f"{path}: row {number}: {error}")
    errors.raise_if_any()
    header = list(keys)

    def iter_rows(_: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        names = [header[index] for index in column_indexes]
        for number, line in _iter_nonblank_lines(file):
            yield number, list(map(_parse_record(line).get, names))

    return Grid("JSON lines", [(0, header)], iter_rows)


def read_frame_grid(frame: Any) -> Grid:
    """Return the Grid of `frame`. Raises InputError if it is not a DataFrame."""
    import numpy
    import pandas

    if not isinstance(frame, pandas.DataFrame):
        expected = "a list of dictionaries, a file's path or a DataFrame"
        raise InputError(f"expected {expected}, not a {type(frame).__name__}")
    if index_names := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(index_names)

    def to_builtin(value: Any) -> Any:
        if isinstance(value, numpy.ndarray | list | tuple):
            return [to_builtin(item) for item in value]
        if isinstance(value, dict):
            return {replace_surrogates(key): to_builtin(item) for key, item in value.items()}
        if isinstance(value, numpy.floating):
            return float(str(value))
        if isinstance(value, numpy.generic):
            value = value.item()
        return None if value is pandas.NA or value is pandas.NaT else replace_surrogates(value)

    def iter_rows(_: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        columns = [map(to_builtin, frame.iloc[:, index].array) for index in column_indexes]
        return enumerate(zip(*columns, strict=True), 1)

    return Grid("DataFrame", [(0, [str(name) for name in frame.columns])], iter_rows)


def _iter_nonblank_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. The last has no trailing whitespace."""
    previous = None
    with file.open_text() as lines:
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                if previous:
                    yield previous
                previous = number, line
    if previous:
        yield previous[0], previous[1].rstrip()


def _parse_record(line: str) -> dict[str, Any]:
    record = RECORD_DECODER.decode(line.lstrip("\ufeff"))
    if not isinstance(record, dict):
        raise ValueError("each line must be one JSON object")
    # Only an escape can yield a lone surrogate, and only a container can be nested too deeply.
    if "\\u" in line or not {dict, list}.isdisjoint(map(type, record.values())):
        return dict(sanitize_json(record))
    return record


def _build_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys: set[str] = set()
        for key, _ in pairs:
            if key in keys:
                raise ValueError(f"the key {key!r} is repeated")
            keys.add(key)
    return record


# Numbers are kept as written, so that 1.10 does not become 1.1.
RECORD_DECODER = json.JSONDecoder(
    parse_float=msgspec.Raw, parse_int=msgspec.Raw, object_pairs_hook=_build_record
)
