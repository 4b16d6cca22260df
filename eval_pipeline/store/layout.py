"""The keys under which evaluations are stored."""

from urllib.parse import quote

from eval_pipeline.model.suite import compute_digest

FORMAT_VERSION = 2
SHARDS_DIRECTORY = "shards"  # of an evaluation: the plans and summaries of its sharded stages
MAX_SEGMENT_LENGTH = 120


def encode_path_segment(name: str | None) -> str:
    """Return a safe path segment that is unique to `name`. An empty name or None becomes `_`."""
    if not name:
        return "_"
    segment = quote(name, safe="")
    if segment[0] in "._":
        segment = f"%{ord(segment[0]):02X}{segment[1:]}"
    return (
        segment if len(segment) <= MAX_SEGMENT_LENGTH else f"{segment[:80]}~{compute_digest(name)}"
    )


def get_suite_prefix(platform: str | None, suite: str) -> str:
    """Return the key prefix that has one directory for each evaluation of a suite."""
    return f"suites/{encode_path_segment(platform)}/{encode_path_segment(suite)}"


def get_chunk_prefix(evaluation_prefix: str, index: int) -> str:
    """Return the key prefix of a chunk's files in format 2."""
    return f"{evaluation_prefix}/chunks/{index:06}"


def get_header_key(evaluation_id: str) -> str:
    """Return the key of an evaluation's header, whose presence makes the evaluation visible."""
    return f"evaluations/{evaluation_id}.json"
