"""Adapting a new evaluation's chunks to its controls."""

import math
import secrets
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from eval_pipeline.engine.shard_limits import find_single_shard_reason
from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.spool import Spool
from eval_pipeline.model import Case, Suite
from eval_pipeline.model.case_summary import CaseSummary, summarize_cases
from eval_pipeline.model.chunked_cases import ChunkedCases, encode_chunk
from eval_pipeline.stats.sampling import hash_case_id

SEED_BITS = 28
MAX_IMBALANCE = 1.05  # of the largest shard's case count to the mean
CHUNKS_PER_SHARD = 4  # with fewer, one extra chunk would make a shard much slower than the others


def arrange_chunks(suite: Suite, *, collect: bool) -> Suite:
    """Return `suite` in sampling order for early stopping, or with enough chunks for its shards.

    `collect` is whether the evaluation calls its agents. Raises StoreError.
    """
    controls = suite.controls
    if controls.stop_early:
        return _shuffle_cases(suite) if isinstance(suite.cases, ChunkedCases) else suite
    shard_count = max(controls.shards or 1, controls.workers or 1)
    if _is_balanced(suite, shard_count) or find_single_shard_reason(suite, collect=collect):
        return suite
    part_count = min(shard_count, math.ceil(CHUNKS_PER_SHARD * shard_count / suite.chunk_count))
    if part_count == 1 or len(suite.cases) < 2:
        return suite
    spool, summaries = Spool(), list[CaseSummary]()
    kept_count = 0
    if isinstance(suite.cases, ChunkedCases) and part_count == shard_count:
        # Each shard gets as many full chunks as the others, and a part of each remaining one.
        kept_count = (suite.chunk_count - 1) // shard_count * shard_count
        summaries += suite.cases.chunk_summaries[:kept_count]
        for index in range(kept_count):
            spool.append_block(suite.cases.read_chunk(index))
    for index in range(kept_count, suite.chunk_count):
        cases = suite.get_chunk(index).cases
        bounds = (len(cases) * part // part_count for part in range(part_count + 1))
        for start, end in pairwise(dict.fromkeys(bounds)):
            spool.append_block(encode_chunk(cases[start:end]))
            summaries.append(summarize_cases(cases[start:end]))
    hasher = suite.cases.get_hasher() if isinstance(suite.cases, ChunkedCases) else None
    return replace(suite, cases=ChunkedCases(summaries, spool.read_block, hasher))


def _shuffle_cases(suite: Suite) -> Suite:
    """Return `suite` with its chunked cases in sampling order, and the same fingerprint."""
    assert isinstance(suite.cases, ChunkedCases)
    seed = secrets.randbits(SEED_BITS) if suite.controls.seed is None else suite.controls.seed
    spool, sort_keys = Spool(), []
    for case in suite.cases:
        index = spool.append_block(msgspec.json.encode(case))
        sort_keys.append(hash_case_id(case.id, seed)[:11] + index.to_bytes(4))
    sort_keys.sort()
    blocks = (spool.read_block(int.from_bytes(key[-4:])) for key in sort_keys)
    decode_case = msgspec.json.Decoder(Case).decode
    cases = collect_cases(map(decode_case, blocks), len(suite.agents) * suite.repeats)
    if not isinstance(cases, ChunkedCases):
        return replace(suite, cases=tuple(suite.cases))
    cases = ChunkedCases(cases.chunk_summaries, cases.read_chunk, suite.cases.get_hasher())
    return replace(suite, cases=cases, controls=replace(suite.controls, seed=seed))


def _is_balanced(suite: Suite, shard_count: int) -> bool:
    """Return whether no shard would get much more than an equal part of the cases."""
    case_counts = [summary.case_count for summary in suite.chunk_summaries]
    max_count = max(sum(case_counts[index::shard_count]) for index in range(shard_count))
    return max_count * shard_count <= MAX_IMBALANCE * sum(case_counts)
