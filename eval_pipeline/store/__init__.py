"""Persistent storage of evaluations, in a local directory or under an S3 prefix.

`Store` creates and finds evaluations, and returns a `Record` for each. A record gives access to
the evaluation's `ReportFiles` and `EvaluationLock`, and to a `ChunkRecord` for each run of
consecutive cases, which has their `WorkLog` and results.
"""

from eval_pipeline.store.chunk_record import ChunkRecord
from eval_pipeline.store.record import Record
from eval_pipeline.store.store import DEFAULT_STORE, Store

__all__ = ["DEFAULT_STORE", "ChunkRecord", "Record", "Store"]
