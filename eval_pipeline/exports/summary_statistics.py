"""The statistics in Lightspeed's summaries."""

from collections.abc import Sequence

import numpy
from numpy.random import default_rng

from eval_pipeline.model import Json

RESAMPLE_COUNT = 10_000
SEED = 0
STRATUM_COUNT = 16


def compute_statistics(values: Sequence[float]) -> Json:
    """Return the count, mean, median, standard deviation, minimum and maximum of `values`."""
    if not values:
        return {"count": 0} | dict.fromkeys(("mean", "median", "std", "min", "max"), 0.0)
    array = numpy.asarray(values, dtype=float)
    return {
        "count": len(values),
        "mean": float(array.mean()),
        "median": compute_percentiles(array, 50)[0],
        "std": float(array.std(ddof=1)) if len(values) > 1 else 0.0,
        "min": float(array.min()),
        "max": float(array.max()),
    }


def compute_timing_statistics(values: Sequence[float]) -> Json:
    """Return `compute_statistics(values)` plus p95 and p99, or only a count of 0 if empty."""
    if not values:
        return {"count": 0}
    return compute_statistics(values) | dict(
        zip(("p95", "p99"), compute_percentiles(values, 95, 99), strict=True)
    )


def compute_percentiles(values: Sequence[float] | numpy.ndarray, *ranks: float) -> list[float]:
    """Return the percentiles of `values` at `ranks` (0 to 100), interpolated linearly."""
    value_ranks = numpy.linspace(0, 100, len(values))
    return [float(value) for value in numpy.interp(ranks, value_ranks, numpy.sort(values))]


def bootstrap_mean(scores: Sequence[float]) -> Json | None:
    """Return a seeded 95% percentile bootstrap interval of the mean; None for under 2 scores.

    Resampling time is independent of the number of scores. Their range is divided into
    `STRATUM_COUNT` equal strata, and a resample is drawn as a count per stratum. This is exact if
    each stratum has one distinct value, as with binary scores. Otherwise the variation within
    strata is drawn from a normal distribution with the same variance.
    """
    if (size := len(scores)) < 2:
        return None
    array = numpy.asarray(scores, dtype=float)
    minimum, maximum = float(array.min()), float(array.max())
    low = high = minimum
    if maximum > minimum:
        stratum_indexes = numpy.rint((array - minimum) / (maximum - minimum) * (STRATUM_COUNT - 1))
        strata = [
            stratum
            for index in range(STRATUM_COUNT)
            if (stratum := array[stratum_indexes == index]).size
        ]
        generator = default_rng(SEED)
        counts = generator.multinomial(
            size, [stratum.size / size for stratum in strata], RESAMPLE_COUNT
        )
        # Not `@`, which would start a BLAS thread on every core.
        sums = (counts * [stratum.mean() for stratum in strata]).sum(axis=1)
        variances = (counts * [stratum.var() for stratum in strata]).sum(axis=1)
        means = generator.normal(sums, numpy.sqrt(variances)) / size
        low, high = compute_percentiles(means.round(12).clip(minimum, maximum), 2.5, 97.5)
    mean = min(max(float(array.mean()), minimum), maximum)
    return {"low": low, "mean": mean, "high": high, "confidence_level": 95.0}
