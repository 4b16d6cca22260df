"""Build Arrow arrays from Python values.

`pyarrow.array` is avoided because it imports pandas, which makes a small run 50% slower.
"""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy
import pyarrow as pa


def build_arrow_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    """Build an array of strings, lists, bools, 64-bit numbers or structs (tuples, never None)."""
    if pa.types.is_struct(type):
        fields = [build_arrow_array([row[n] for row in values], f.type) for n, f in enumerate(type)]
        return pa.Array.from_buffers(type, len(values), [None], children=fields)
    is_text, is_list = pa.types.is_string(type), pa.types.is_list(type)
    validity, children = None, None
    validity_flags = [value is not None for value in values]
    if (null_count := len(values) - sum(validity_flags)) == len(values):
        return pa.nulls(null_count, type)
    if null_count:
        validity_bits = numpy.packbits(validity_flags, bitorder="little")
        validity, blank = pa.py_buffer(validity_bits), "" if is_text else () if is_list else 0
        values = [blank if value is None else value for value in values]
    buffers: list[object]
    if is_text:
        content = "".join(values).encode()
        offsets = _compute_offsets(values)
        if offsets[-1] != len(content):  # some characters take several bytes
            offsets = _compute_offsets(list(map(str.encode, values)))
        buffers = [offsets, content]
    elif is_list:
        buffers = [_compute_offsets(values)]
        children = [build_arrow_array(list(chain.from_iterable(values)), type.value_type)]
    elif pa.types.is_boolean(type):
        buffers = [numpy.packbits(values, bitorder="little")]
    else:
        buffers = [array("d" if pa.types.is_floating(type) else "q", values)]
    parts = [validity, *map(pa.py_buffer, buffers)]
    return pa.Array.from_buffers(type, len(values), parts, children=children)


def _compute_offsets(values: Sequence[Any]) -> numpy.typing.NDArray[numpy.int32]:
    lengths = numpy.fromiter(chain((0,), map(len, values)), numpy.int32, len(values) + 1)
    return lengths.cumsum(dtype=numpy.int32)
