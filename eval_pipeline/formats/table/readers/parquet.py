"""Reads Parquet. A few bytes can expand to gigabytes, so sizes are checked before decoding."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow
import pyarrow.compute
import pyarrow.parquet
from pyarrow import types

from eval_pipeline.formats.documents import MAX_FILE_BYTES
from eval_pipeline.formats.input_file import MAX_STREAMED_FILE_BYTES, STREAMED_SIZE_LIMIT, InputFile
from eval_pipeline.formats.table.readers.cells import (
    ROW_LIMIT_ERROR,
    SIZE_LIMIT_ERROR,
    Grid,
    RawRow,
)
from eval_pipeline.formats.table.readers.parquet_layout import ParquetLayout
from eval_pipeline.formats.validation import MAX_CASES
from eval_pipeline.model import InputError

_BATCH_ROW_COUNT = 512
_READ_BUFFER_BYTES = 2**20
_MAX_DICTIONARY_BYTES = 16 * 2**20


def read_parquet_grid(path: str) -> Grid:
    """Return the file's Grid. Raises InputError if it is damaged or exceeds a limit."""
    input_file = InputFile(path)
    with input_file.open_binary() as stream, _translate_errors(path):
        ParquetLayout(stream)  # first, as it bounds the size of the footer
        file = pyarrow.parquet.ParquetFile(stream)
        header, row_count = file.schema_arrow.names, file.metadata.num_rows
        column_paths = file.reader.column_paths
    if row_count > MAX_CASES:
        raise InputError(f"{path}: {ROW_LIMIT_ERROR}")

    def iter_rows(_: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        names = [header[index] for index in column_indexes]
        number = 0
        with input_file.open_binary() as stream, _translate_errors(path):
            leaves = [n for n, column_path in enumerate(column_paths) if column_path[0] in names]
            for batch in _iter_batches(path, stream, names, leaves):
                for cells in zip(*(_to_python_values(batch[name]) for name in names), strict=True):
                    number += 1
                    yield number, cells

    return Grid("Parquet", [(0, header)], iter_rows)


def _iter_batches(
    path: str, stream: BinaryIO, names: list[str], leaves: list[int]
) -> Iterator[Any]:
    """Yield record batches of the columns `names`, whose leaf columns have the indexes `leaves`."""
    layout = ParquetLayout(stream)
    sizes = {leaf: layout.measure_column(leaf, _BATCH_ROW_COUNT) for leaf in leaves}
    batch_size_error = f"{path}: a batch of {_BATCH_ROW_COUNT} rows {SIZE_LIMIT_ERROR}"
    if sum(size.total_bytes for size in sizes.values()) > MAX_STREAMED_FILE_BYTES:
        raise InputError(f"{path}: unpacks to more than {STREAMED_SIZE_LIMIT}")
    if sum(size.max_batch_bytes for size in sizes.values()) > MAX_FILE_BYTES:
        raise InputError(batch_size_error)
    # As a dictionary, a repeated text is one copy. However, pyarrow keeps every distinct text of a
    # row group in it, and cannot build it from a delta encoding.
    dictionary_leaves = [
        leaf
        for leaf, size in sizes.items()
        if size.max_data_bytes <= _MAX_DICTIONARY_BYTES and not layout.has_delta_encoding(leaf)
    ]
    file = pyarrow.parquet.ParquetFile(
        stream, read_dictionary=dictionary_leaves, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False
    )
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH_ROW_COUNT, [group], names, use_threads=False):
            batch.validate(full=True)
            if sum(map(_measure_unpacked_size, batch.columns)) > MAX_FILE_BYTES:
                raise InputError(batch_size_error)
            yield batch


def _measure_unpacked_size(array: Any) -> int:
    if types.is_dictionary(array.type):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(lengths.sum().as_py() or 0)
    if types.is_struct(array.type):
        return sum(map(_measure_unpacked_size, array.flatten()))
    return (
        _measure_unpacked_size(array.values) if types.is_nested(array.type) else int(array.nbytes)
    )


def _to_python_values(array: Any) -> Any:
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_float32(array.type):  # otherwise 1.1 becomes 1.100000023841858
        array = array.cast("string").cast("float64")
    if types.is_nested(array.type):
        return [_drop_null_fields(value, array.type) for value in array.to_pylist()]
    return array.to_pylist()


def _drop_null_fields(value: Any, value_type: Any) -> Any:
    """Remove the nulls with which a struct pads the keys that only other rows have.

    A field of type null has no value in any row, so it was written as null and is kept.
    """
    if isinstance(value, dict) and types.is_struct(value_type):
        return {
            field.name: _drop_null_fields(value[field.name], field.type)
            for field in value_type
            if value[field.name] is not None or types.is_null(field.type)
        }
    if isinstance(value, list) and types.is_nested(value_type) and not types.is_map(value_type):
        return [_drop_null_fields(item, value_type.value_type) for item in value]
    return value


@contextlib.contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (
        pyarrow.ArrowException,
        OSError,
        ValueError,
        OverflowError,
        LookupError,
        TypeError,
    ) as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from None
