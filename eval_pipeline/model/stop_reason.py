"""Why an attempt at an evaluation ended before all of its trials had run."""

from typing import Literal

from eval_pipeline.model.base import Frozen

StopKind = Literal["settled", "cost_cap", "circuit_open", "interrupted", "shard_failed", "other"]
"""With `settled`, a sample decided the verdict, and the remaining trials are skipped."""


class StopReason(Frozen, frozen=True):
    """Code branches on `kind` and `failure_kind`. `message` is only displayed."""

    kind: StopKind
    message: str
    failure_kind: str | None = None  # with `circuit_open`: the `Failure.kind` that opened it


SETTLED = StopReason("settled", "the verdict was settled")
INTERRUPTED = StopReason("interrupted", "the run was interrupted")
