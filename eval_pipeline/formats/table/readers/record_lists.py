"""Reads a list of mappings as a table: a JSON array, a YAML list, or Python dictionaries."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from eval_pipeline.formats.input_file import InputFile
from eval_pipeline.formats.list_files import is_json_path, iter_list_items
from eval_pipeline.formats.table.readers.cells import ROW_LIMIT_ERROR, Grid, RawRow, UnreadableCell
from eval_pipeline.formats.validation import MAX_CASES, MAX_REPORTED_ERRORS, ErrorCollector
from eval_pipeline.formats.yaml_tree import MAX_DEPTH
from eval_pipeline.model import InputError
from eval_pipeline.model.text import replace_surrogates


def read_list_file_grid(path: str) -> Grid:
    """Return the Grid of a JSON or YAML file, which is parsed one item at a time.

    Raises:
        InputError: The file is malformed, or is not a list of mappings.
    """
    file = InputFile(path)
    description = "a JSON array" if is_json_path(path) else "a YAML list"
    return build_record_grid(path, description, lambda: iter_list_items(file))


def read_python_grid(source: str, items: Sequence[Any]) -> Grid:
    """Return the Grid of the dictionaries `items`. Raises InputError if one is of another type."""

    def iter_records() -> Iterator[Any]:
        for number, item in enumerate(items, 1):
            try:
                yield _convert_to_builtin(item, 0)
            except RecursionError:
                message = f"nested more than {MAX_DEPTH} levels deep"
                raise InputError(f"{source}: row {number}: {message}") from None

    return build_record_grid(source, "dictionaries", iter_records)


def build_record_grid(
    source: str, description: str, iter_records: Callable[[], Iterable[Any]]
) -> Grid:
    """Return a Grid whose header is the union of the keys of `iter_records()`.

    Rows are numbered from 1. `iter_records` is called once for each pass.

    Raises:
        InputError: A record is not a mapping, or there are more than MAX_CASES.
    """
    errors, keys = ErrorCollector(), dict[str, Any]()
    for number, record in enumerate(iter_records(), 1):
        if number > MAX_CASES:
            raise InputError(f"{source}: {ROW_LIMIT_ERROR}")
        if isinstance(record, dict):
            keys |= dict.fromkeys(record)
        elif record is not None and len(errors) < MAX_REPORTED_ERRORS:
            errors.append(f"{source}: row {number}: must be a mapping of fields, such as input")
    errors.raise_if_any()
    header = list(keys)

    def iter_rows(_: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        names = [header[index] for index in column_indexes]
        for number, record in enumerate(iter_records(), 1):
            if record:
                yield number, list(map(record.get, names))

    return Grid(description, [(0, header)], iter_rows)


def _convert_to_builtin(value: Any, depth: int) -> Any:
    """Convert containers, NumPy values and pydantic models. Raises RecursionError on a cycle."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        return replace_surrogates(value)
    if callable(value) or isinstance(value, re.Pattern):
        return UnreadableCell(f"must be a JSON value, not a {type(value).__name__}")
    if hasattr(value, "model_dump"):  # such as a message from the OpenAI SDK
        value = value.model_dump(mode="json")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {
            replace_surrogates(str(key)): _convert_to_builtin(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [_convert_to_builtin(item, depth + 1) for item in value]
    return None if type(value).__name__ in ("NAType", "NaTType") else value
