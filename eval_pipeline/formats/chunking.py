"""Splitting a stream of cases into chunks of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import msgspec
from msgspec.structs import replace

from eval_pipeline.formats.spool import Spool
from eval_pipeline.model import Case, Suite
from eval_pipeline.model.case_summary import summarize_cases
from eval_pipeline.model.chunked_cases import CaseHasher, ChunkedCases, encode_chunk

MAX_CHUNK_TRIALS = 10_000
MAX_CHUNK_BYTES = 16 * 2**20
"""The limit on a chunk's cases as JSON, counted once for each trial of a case."""


def collect_cases(cases: Iterable[Case], trials_per_case: int = 1) -> Sequence[Case]:
    """Return `cases` as a tuple if they fit in one chunk, and otherwise as spooled `ChunkedCases`.

    Args:
        cases: The cases, which are consumed once.
        trials_per_case: The number of agents times the number of repeats.

    Raises:
        StoreError: The temporary file cannot be written.
    """
    chunks = _iter_chunks(cases, trials_per_case)
    chunk, is_last = next(chunks)
    if is_last:
        return tuple(chunk)
    spool, hasher, summaries = Spool(), CaseHasher(), []
    for chunk in chain([chunk], (chunk for chunk, _ in chunks)):  # noqa: B020
        spool.append_block(encode_chunk(chunk))
        hasher.add_cases(chunk)
        summaries.append(summarize_cases(chunk))
        chunk.clear()
    return ChunkedCases(summaries, spool.read_block, hasher)


def chunk_suite(suite: Suite) -> Suite:
    """Return `suite` with its cases in chunks that fit its agents and repeats.

    Raises:
        StoreError: The temporary file cannot be written.
    """
    trials_per_case = max(1, len(suite.agents) * suite.repeats)
    if isinstance(suite.cases, ChunkedCases) and trials_per_case == 1:
        return suite
    cases = collect_cases(suite.cases, trials_per_case)
    if isinstance(cases, tuple) and isinstance(suite.cases, tuple):
        return suite
    return replace(suite, cases=cases)


def _iter_chunks(cases: Iterable[Case], trials_per_case: int) -> Iterator[tuple[list[Case], bool]]:
    """Yield each chunk and whether it is the last. A case that exceeds a limit is a chunk."""
    max_count, max_bytes = MAX_CHUNK_TRIALS // trials_per_case, MAX_CHUNK_BYTES // trials_per_case
    encode_case = msgspec.json.Encoder().encode
    chunk: list[Case] = []
    byte_count = 0
    for case in cases:
        case_bytes = len(encode_case(case))
        byte_count += case_bytes
        if chunk and (len(chunk) >= max_count or byte_count > max_bytes):
            yield chunk, False
            chunk, byte_count = [], case_bytes
        chunk.append(case)
    yield chunk, True
