"""The sizes of a Parquet file's columns, found without decompressing a page.

pyarrow exposes no page header, and its `RowGroupMetaData.column` aborts the process on damaged
metadata. The field ids are those of parquet.thrift.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from eval_pipeline.formats.table.readers.thrift import Struct, ThriftReader

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # the footer's length, then the magic
_MIN_VALUE_BYTES = 8  # once it is read; in the file a run of values takes none
_DELTA_ENCODINGS = frozenset({5, 6, 7})
_FILE_ROW_GROUPS, _GROUP_COLUMNS, _COLUMN_METADATA = 4, 1, 3
_GROUP_ROW_COUNT = 3
_CHUNK_ENCODINGS, _CHUNK_VALUE_COUNT = 2, 5
_CHUNK_DATA_OFFSET, _CHUNK_DICTIONARY_OFFSET = 9, 11
_PAGE_UNCOMPRESSED_SIZE, _PAGE_COMPRESSED_SIZE = 2, 3
_DATA_PAGE_HEADERS, _PAGE_VALUE_COUNT = (5, 8), 1


class ColumnSize(NamedTuple):
    """The minimum numbers of bytes that a leaf column takes once it is read."""

    total_bytes: int
    max_data_bytes: int  # in the data pages of one row group, which exclude its dictionary
    max_batch_bytes: int  # in one page, or in a batch of rows of a row group's mean size


class ParquetLayout:
    """Every method raises ValueError, LookupError or TypeError if the metadata is damaged."""

    def __init__(self, file: BinaryIO) -> None:
        trailer_offset = file.seek(max(0, file.seek(0, os.SEEK_END) - _TRAILER_BYTES))
        trailer = file.read()
        if not trailer.endswith(_MAGIC):
            raise ValueError("it does not end with PAR1")
        footer_length = int.from_bytes(trailer[: -len(_MAGIC)], "little")
        self._file, self._reader = file, ThriftReader(file)
        footer = self._reader.read_struct(trailer_offset - footer_length)
        self._row_groups = footer[_FILE_ROW_GROUPS]

    def has_delta_encoding(self, leaf: int) -> bool:
        """Whether any chunk of the leaf column with this index has a delta encoding."""
        return any(
            _DELTA_ENCODINGS.intersection(c[_CHUNK_ENCODINGS]) for c in self._iter_chunks(leaf)
        )

    def measure_column(self, leaf: int, batch_row_count: int) -> ColumnSize:
        """Return the size of the leaf column, if it is read `batch_row_count` rows at a time."""
        total_bytes = max_data_bytes = max_batch_bytes = 0
        for group, chunk in zip(self._row_groups, self._iter_chunks(leaf), strict=True):
            pages = list(self._iter_pages(chunk))
            page_sizes = [max(size, count * _MIN_VALUE_BYTES) for size, count in pages]
            chunk_bytes, row_count = sum(page_sizes), max(group[_GROUP_ROW_COUNT], batch_row_count)
            total_bytes += chunk_bytes
            max_data_bytes = max(max_data_bytes, sum(size for size, count in pages if count))
            mean_batch_bytes = chunk_bytes * batch_row_count // row_count
            max_batch_bytes = max(max_batch_bytes, mean_batch_bytes, *page_sizes)
        return ColumnSize(total_bytes, max_data_bytes, max_batch_bytes)

    def _iter_chunks(self, leaf: int) -> Iterator[Struct]:
        return (group[_GROUP_COLUMNS][leaf][_COLUMN_METADATA] for group in self._row_groups)

    def _iter_pages(self, chunk: Struct) -> Iterator[tuple[int, int]]:
        """Yield each page's size and value count. The footer's totals can be false."""
        if not chunk[_CHUNK_VALUE_COUNT]:
            return
        offset = chunk[_CHUNK_DATA_OFFSET]
        if _CHUNK_DICTIONARY_OFFSET in chunk and 0 < chunk[_CHUNK_DICTIONARY_OFFSET] < offset:
            offset = chunk[_CHUNK_DICTIONARY_OFFSET]
        value_count = 0
        while value_count < chunk[_CHUNK_VALUE_COUNT]:
            page = self._reader.read_struct(offset)
            counts = [page[id][_PAGE_VALUE_COUNT] for id in _DATA_PAGE_HEADERS if id in page]
            if min(page[_PAGE_UNCOMPRESSED_SIZE], page[_PAGE_COMPRESSED_SIZE], *counts) < 0:
                raise ValueError(f"the page at byte {offset} has a negative size")
            value_count += sum(counts)
            offset = self._file.tell() + page[_PAGE_COMPRESSED_SIZE]
            yield page[_PAGE_UNCOMPRESSED_SIZE], sum(counts)
