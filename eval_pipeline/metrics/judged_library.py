"""Helpers shared by the Ragas and DeepEval metrics."""

import functools
import math
from collections.abc import Callable

from eval_pipeline.metrics.registry import MetricError
from eval_pipeline.model import Score

ROUNDING_TOLERANCE = 2e-10  # Ragas adds 1e-10 to a divisor, so a perfect precision is just below 1


def make_version_getter(library: str, adapter_version: int) -> Callable[[], str]:
    """Return a function that gives the metric version, including `library`'s installed version.

    Increment `adapter_version` when a change in how the library is called changes its scores.
    """

    @functools.cache
    def get_version() -> str:
        from importlib import metadata

        return f"{library} {metadata.version(library)} {adapter_version}"

    return get_version


def convert_library_score(value: float | None, reason: str) -> Score:
    """Return `value` as a Score, without the library's rounding error.

    Raises:
        MetricError: `value` is None or not finite.
    """
    if value is None or not math.isfinite(value):
        raise MetricError(f"no score: {reason}")
    nearest = round(value, 6)
    return Score(nearest if abs(value - nearest) < ROUNDING_TOLERANCE else value, reason)
