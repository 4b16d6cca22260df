"""Storing a suite in format 2: its settings, a summary of each chunk, and each chunk's cases."""

import msgspec
from msgspec.structs import replace

from eval_pipeline.model import StoreError, Suite
from eval_pipeline.model.case_summary import CaseSummary
from eval_pipeline.model.chunked_cases import ChunkedCases, encode_chunk
from eval_pipeline.store.layout import get_chunk_prefix
from eval_pipeline.store.object_store import ObjectStore, read_json, read_required


def encode_settings(suite: Suite) -> bytes:
    """Return the content of `suite.json`, which has no cases."""
    return msgspec.json.encode(replace(suite, cases=()))


def write_cases(files: ObjectStore, prefix: str, suite: Suite) -> None:
    """Write the cases of `suite` under an evaluation's `prefix`. Raises StoreError."""
    cases = suite.cases
    for index in range(suite.chunk_count):
        content = (
            cases.read_chunk(index) if isinstance(cases, ChunkedCases) else encode_chunk(cases)
        )
        files.write(_get_cases_key(prefix, index), content)
    files.write(f"{prefix}/chunks.json", msgspec.json.encode(suite.chunk_summaries))


def attach_cases(files: ObjectStore, prefix: str, settings: Suite) -> Suite:
    """Return `settings` with the cases under `prefix`, as a tuple if they are one chunk.

    Raises StoreError.
    """
    summaries = read_chunk_summaries(files, prefix)
    cases = ChunkedCases(
        summaries, lambda index: read_required(files, _get_cases_key(prefix, index))
    )
    suite = replace(settings, cases=cases)
    return suite.get_chunk(0) if len(summaries) == 1 else suite


def read_chunk_summaries(files: ObjectStore, prefix: str) -> list[CaseSummary]:
    """Return the summary of each chunk under `prefix`. Raises StoreError."""
    key = f"{prefix}/chunks.json"
    if not (summaries := read_json(files, key, list[CaseSummary])):
        raise StoreError(f"{files.locate(key)} is missing or empty")
    return summaries


def _get_cases_key(prefix: str, index: int) -> str:
    return f"{get_chunk_prefix(prefix, index)}/cases.json.zst"
