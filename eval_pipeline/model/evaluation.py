"""One execution of a suite."""

from datetime import datetime
from typing import Literal

from eval_pipeline.model.base import Frozen

CANDIDATE_LABEL = "candidate"
"""The label of an evaluation of something that is not deployed."""
REVIEW_LABEL = "review"
"""The label of a revision that applies human labels. Its value is their random sample's size."""
RERUN_SUFFIX = "-rerun"
"""Appended to the name of a suite that reruns only the failed cases of an evaluation."""


class Evaluation(Frozen, frozen=True):
    """An evaluation's header. Ids sort by the first revision's start time, then by revision."""

    id: str
    suite: str
    created_at: datetime
    fingerprint: str
    origin: str  # `cli`, `api`, `dagster` or `cluster`
    platform: str | None = None
    purpose: Literal["run", "resume", "rescore"] = "run"
    revises: str | None = None
    labels: dict[str, str] = {}
    format: int = 1  # the version of the layout of this evaluation's files


def get_original_id(evaluation_id: str) -> str:
    """Return `evaluation_id` without its revision suffix."""
    return evaluation_id.partition("-r")[0]
