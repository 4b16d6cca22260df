"""Cases that are kept compressed outside memory, and decoded one chunk at a time."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import overload

import msgspec

from eval_pipeline.model.case import Case
from eval_pipeline.model.case_summary import CaseSummary, merge_case_summaries
from eval_pipeline.model.errors import StoreError


class CaseHasher:
    """Computes `compute_digest([cases, *settings])` from cases that are added incrementally."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256(b"[[")
        self._separator = b""

    def add_cases(self, cases: Sequence[Case]) -> None:
        if cases:
            self._hash.update(self._separator)
            self._hash.update(memoryview(msgspec.json.encode(cases, order="deterministic"))[1:-1])
            self._separator = b","

    def compute_digest(self, settings: list[object]) -> str:
        """Return the digest of the cases added so far and the non-empty list `settings`."""
        final_hash = self._hash.copy()
        final_hash.update(b"]," + msgspec.json.encode(settings, order="deterministic")[1:])
        return final_hash.hexdigest()[:32]


class ChunkedCases(Sequence[Case]):
    """A read-only sequence of cases, of which at most one chunk is in memory.

    Iteration decodes every chunk again. Indexing caches the chunk that it decoded last.

    Args:
        chunk_summaries: The summary of each chunk, in order.
        read_chunk: Returns the `encode_chunk` bytes of the chunk with the given index.
        hasher: A hasher that has all the cases, which spares a pass in `get_hasher`.
    """

    def __init__(
        self,
        chunk_summaries: Sequence[CaseSummary],
        read_chunk: Callable[[int], bytes],
        hasher: CaseHasher | None = None,
    ) -> None:
        self.chunk_summaries = tuple(chunk_summaries)
        self.read_chunk = read_chunk
        self._hasher = hasher
        self._offsets = [0, *accumulate(summary.case_count for summary in chunk_summaries)]
        self._cached_chunk: tuple[int, tuple[Case, ...]] = (-1, ())

    @cached_property
    def summary(self) -> CaseSummary:
        return merge_case_summaries(self.chunk_summaries)

    def load_chunk(self, index: int) -> tuple[Case, ...]:
        """Decode chunk `index`. Raises StoreError if it is corrupt or has the wrong length."""
        from compression import zstd

        expected_count = self.chunk_summaries[index].case_count
        try:
            encoded = zstd.decompress(self.read_chunk(index))
            cases = msgspec.json.decode(encoded, type=tuple[Case, ...])
        except (zstd.ZstdError, msgspec.DecodeError) as error:
            raise StoreError(f"chunk {index} of the cases is corrupt: {error}") from error
        if len(cases) != expected_count:
            raise StoreError(f"chunk {index} has {len(cases)} cases, expected {expected_count}")
        return cases

    def get_hasher(self) -> CaseHasher:
        """Return a hasher that has all the cases. The first call may decode every chunk."""
        if self._hasher is None:
            hasher = CaseHasher()
            for index in range(len(self.chunk_summaries)):
                hasher.add_cases(self.load_chunk(index))
            self._hasher = hasher
        return self._hasher

    def __len__(self) -> int:
        return self._offsets[-1]

    def __iter__(self) -> Iterator[Case]:
        return chain.from_iterable(map(self.load_chunk, range(len(self.chunk_summaries))))

    @overload
    def __getitem__(self, index: int) -> Case: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Case, ...]: ...
    def __getitem__(self, index: int | slice) -> Case | tuple[Case, ...]:
        if isinstance(index, slice):
            return tuple(map(self.__getitem__, range(len(self))[index]))
        index = range(len(self))[index]
        chunk_index = bisect_right(self._offsets, index) - 1
        cached_index, cases = self._cached_chunk
        if cached_index != chunk_index:
            cases = self.load_chunk(chunk_index)
            self._cached_chunk = chunk_index, cases
        return cases[index - self._offsets[chunk_index]]


def encode_chunk(cases: Sequence[Case]) -> bytes:
    """Return the tuple or list `cases` as a zstd-compressed JSON array, with a checksum."""
    from compression import zstd

    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: 1, parameter.checksum_flag: 1}
    return zstd.compress(msgspec.json.encode(cases), options=options)
