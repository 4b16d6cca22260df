"""The latest run of each suite that failed before it could create an evaluation.

Without this record, the suite's newest evaluation would appear to be its latest result.
"""

from datetime import UTC, datetime

import msgspec

from eval_pipeline.model import Evaluation
from eval_pipeline.store.layout import encode_path_segment
from eval_pipeline.store.object_store import read_json
from eval_pipeline.store.store import Store, format_id_prefix


def record_failed_start(store: Store, platform: str | None, suite: str, origin: str) -> None:
    """Store a header for a run that failed now, if the suite has evaluations. Raises StoreError."""
    if store.list_suite_ids(platform, suite):
        now = datetime.now(UTC)
        header = Evaluation(format_id_prefix(now), suite, now, "", origin, platform)
        key = _get_key(encode_path_segment(platform), encode_path_segment(suite))
        store.files.write(key, msgspec.json.encode(header))


def read_failed_start(store: Store, platform_segment: str, suite_segment: str) -> Evaluation | None:
    """Return the header that `record_failed_start` stored, or None.

    Its id sorts among those of evaluations.

    Args:
        store: The store to read.
        platform_segment: The Platform's name, from `encode_path_segment`.
        suite_segment: The suite's name, from `encode_path_segment`.

    Raises:
        StoreError: The header cannot be read.
    """
    return read_json(store.files, _get_key(platform_segment, suite_segment), Evaluation)


def _get_key(platform_segment: str, suite_segment: str) -> str:
    return f"failed_starts/{platform_segment}/{suite_segment}.json"
