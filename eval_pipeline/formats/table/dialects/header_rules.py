"""Maps the headers whose meaning depends on the other columns of a table."""

from collections.abc import Mapping, Sequence

from eval_pipeline.formats.table.readers.header import normalize_header
from eval_pipeline.formats.table.schema.columns import HEADERS_BY_FIELD

_KEYS_BY_FIELD = {
    field: frozenset(map(normalize_header, names)) for field, names in HEADERS_BY_FIELD.items()
}
_FALLBACK_HEADERS = {
    "expected": ("target", "ground_truths", "ideal"),  # Inspect, Ragas, OpenAI Evals
    "tool_calls": ("tools_called",),  # DeepEval
    "tools": ("reference_tool_calls",),  # Ragas
}
"""Each is read only if its field has no other column."""


def infer_overrides(header: Sequence[str], overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the header of each field that another tool's convention decides.

    Args:
        header: The column names.
        overrides: The `--column` flags, whose fields and headers are left as they are.
    """
    overridden_keys = set(map(normalize_header, overrides.values()))
    names = {key: name for name in header if (key := normalize_header(name)) not in overridden_keys}
    inferred: dict[str, str] = {}

    def has_headers(*headers: str) -> bool:
        return all(normalize_header(name) in names for name in headers)

    def has_field(field: str) -> bool:
        return not _KEYS_BY_FIELD[field].isdisjoint(names)

    def assign_header(field: str, name: str) -> None:
        if field not in overrides and field not in inferred and has_headers(name):
            inferred[field] = names[normalize_header(name)]

    # Ragas before 0.2 calls the reply `answer`.
    has_reference = has_headers("ground_truth") or has_headers("ground_truths")
    if has_reference and has_headers("answer", "contexts") and not has_field("response"):
        assign_header("response", "answer")
        if "response" in inferred:
            del names["answer"]
    for field, fallback_names in _FALLBACK_HEADERS.items():
        if not has_field(field):
            for name in fallback_names:
                assign_header(field, name)
    if has_headers("context"):  # in DeepEval, the ideal documents and not the retrieved ones
        assign_header("contexts", "retrieval_context")
    if has_headers("choices") and normalize_header(inferred.get("expected", "")) == "target":
        assign_header("choices", "choices")
    if has_headers("expectations", "additional_metadata"):  # DeepEval
        assign_header("expectations", "expectations")
    if has_headers("scenario", "expected_outcome") and not has_field("input"):  # DeepEval
        assign_header("goal", "scenario")
        assign_header("rubric", "expected_outcome")
        assign_header("persona", "user_description")
        assign_header("messages", "turns")
    elif has_headers("question_id", "turns"):  # MT-Bench
        for field, name in ("id", "question_id"), ("tag", "category"):
            if not has_field(field):
                assign_header(field, name)
    return inferred
