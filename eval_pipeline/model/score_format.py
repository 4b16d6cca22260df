"""Round scores for display without moving them across a threshold, or onto 0 or 1."""

import functools
from decimal import ROUND_HALF_UP, Decimal


def format_rate(rate: float, threshold: float | str = 0, decimals: int = 2) -> str:
    """Round `rate` half up to `decimals` places, or to more if the result would mislead.

    The result is on the same side of `threshold` as `rate`, and is 0 or 1 only if `rate` is.
    With the threshold 0.5, 0.49996 is `0.49996`.
    """
    exact, limit = Decimal(repr(float(rate))), Decimal(str(threshold))
    while decimals < -int(exact.as_tuple().exponent):
        rounded = exact.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)
        if (rounded < limit) == (exact < limit) and rounded not in (0, 1):
            return f"{rounded:f}"
        decimals += 1
    return f"{exact:.{decimals}f}"


@functools.lru_cache(1024)
def format_score(score: float, threshold: float | str = 0) -> str:
    """Return `format_rate` with four decimals and no trailing zeros, such as `0.6333` or `1`."""
    return format_rate(score, threshold, 4).rstrip("0").rstrip(".")


@functools.lru_cache(64)
def format_threshold(threshold: float) -> str:
    """Return `threshold` with all its digits and no exponent."""
    return f"{Decimal(repr(float(threshold))).normalize():f}"
