"""Seeded simulations of the product's own intervals, comparisons and early stopping.

Run `python -m benchmarks.statistics_study`. It prints the tables of docs/simulations.md.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy
from numpy.random import Generator, default_rng
from scipy import stats

from eval_pipeline.model.statistics import ALPHA
from eval_pipeline.stats.betting import is_mean_above
from eval_pipeline.stats.confirmation import (
    CONFIRMATION_TRIAL_COUNT,
    CaseTrials,
    compute_p_value_bounds,
)
from eval_pipeline.stats.flip_counts import get_flip_outcome
from eval_pipeline.stats.intervals import compute_mean_interval
from eval_pipeline.stats.paired import compute_corrected_p_values, compute_sign_flip_p_value
from eval_pipeline.stats.sampling import ERROR_PROBABILITY, iter_rounds

SIZES = 20, 50, 200, 2000
POPULATION, THRESHOLD = 2000, 0.85
POWER = 0.8

DropTest = Callable[[numpy.ndarray, numpy.ndarray], Iterable[bool]]


class NoisyAgent(NamedTuple):
    """A simulated agent with a pass probability (level) per case.

    `correlation` is the correlation between results of the same case.
    """

    mean: float
    correlation: float
    results: int  # turns times repeats
    graded: bool = False  # scores between 0 and 1, instead of passes and failures

    def __str__(self) -> str:
        kind = "scores" if self.graded else "passes"
        return f"{kind}, mean {self.mean}, {self.results} a case, correlation {self.correlation}"

    def draw_levels(self, rng: Generator, runs: int, cases: int) -> numpy.ndarray:
        size = 1 / self.correlation - 1
        return rng.beta(self.mean * size, (1 - self.mean) * size, (runs, cases, 1))

    def draw_results(self, rng: Generator, levels: numpy.ndarray) -> numpy.ndarray:
        """Return results indexed by run, case and attempt."""
        shape = *levels.shape[:2], self.results
        if self.graded:
            return rng.beta(8 * levels + 1e-9, 8 * (1 - levels) + 1e-9, shape)
        return (rng.random(shape) < levels).astype(float)


AGENTS = (
    NoisyAgent(0.5, 0.5, 1),
    NoisyAgent(0.95, 0.5, 1),
    NoisyAgent(0.5, 0.3, 12),
    NoisyAgent(0.85, 0.6, 12),
    NoisyAgent(0.97, 0.8, 5),
    NoisyAgent(0.8, 0.3, 6, graded=True),
    NoisyAgent(0.95, 0.6, 6, graded=True),
)


def estimate_coverage(agent: NoisyAgent, cases: int, runs: int) -> tuple[float, float]:
    """Return the coverage of the per-case interval and of a naive per-result interval."""
    rng = default_rng(1)
    results = agent.draw_results(rng, agent.draw_levels(rng, runs, cases))
    intervals = [compute_mean_interval(means) for means in results.mean(-1).tolist()]
    clustered = numpy.mean([i is not None and i.low <= agent.mean <= i.high for i in intervals])
    rows = results.reshape(runs, -1)
    naive = abs(rows.mean(-1) - agent.mean) <= 1.96 * stats.sem(rows, axis=-1)
    return float(clustered), float(naive.mean())


def estimate_false_positive_rate(
    agent: NoisyAgent, cases: int, runs: int, metrics: int = 3
) -> float:
    """Return how often two runs of one agent differ significantly in score or any metric."""
    rng, false_positives = default_rng(2), 0
    for _ in range(runs):
        levels = agent.draw_levels(rng, 1, cases).repeat(metrics, 0)
        sides = [agent.draw_results(rng, levels) for _ in range(2)]
        before, after = (
            numpy.vstack([(s >= 0.5).all(0, keepdims=True), s]).mean(-1) for s in sides
        )
        false_positives += min(compute_corrected_p_values((after - before).tolist())) < ALPHA
    return false_positives / runs


def detect_drop_paired(before: numpy.ndarray, after: numpy.ndarray) -> Iterator[bool]:
    for changes in after - before:
        yield (
            changes.sum() < 0 and compute_sign_flip_p_value(changes[changes != 0].tolist()) < ALPHA
        )


def detect_drop_unpaired(before: numpy.ndarray, after: numpy.ndarray) -> Iterable[bool]:
    test = stats.ttest_ind(before, after, axis=-1)
    return (test.statistic > 0) & (test.pvalue < ALPHA)


def detect_drop_randomized(before: numpy.ndarray, after: numpy.ndarray) -> Iterable[bool]:
    """Randomized McNemar test, for one binary result per case.

    It is the most powerful unbiased test, but its verdict depends on a random draw.
    """
    improved, changed = (after > before).sum(-1), (after != before).sum(-1)
    uniform_draws = default_rng(5).random(len(improved))
    flips = stats.binom(changed, 0.5)
    return flips.cdf(improved - 1) + uniform_draws * flips.pmf(improved) < ALPHA / 2


def find_required_case_count(
    detect_drop: DropTest, agent: NoisyAgent, drop: float, runs: int
) -> int:
    """Return the case count at which `detect_drop` finds a score drop of `drop` with POWER."""

    def estimate_power(cases: int) -> float:
        rng = default_rng(3)
        levels = agent.draw_levels(rng, runs, cases)
        broken = levels * (rng.random(levels.shape) >= drop / agent.mean)
        before, after = (
            agent.draw_results(rng, case_levels).mean(-1) for case_levels in (levels, broken)
        )
        return float(numpy.mean(numpy.fromiter(detect_drop(before, after), bool)))

    low, high = 30, 3000
    while high > 1.03 * low + 1:
        middle = round((low * high) ** 0.5)
        low, high = (low, middle) if estimate_power(middle) >= POWER else (middle, high)
    return high


class GateRates(NamedTuple):
    """The fractions of runs that do not pass against their baseline."""

    recorded: float  # by the paired test or the flip counts
    combined: float  # by the paired test or the confirmation test


def estimate_gate_rates(agent: NoisyAgent, cases: int, broken_count: int, runs: int) -> GateRates:
    """Return how often a run fails after `broken_count` cases stop passing for good.

    The broken cases are among those that passed in the baseline. With none, the agent is
    unchanged. `agent.results` is the number of repeats.
    """
    rng, recorded_count, combined_count = default_rng(6), 0, 0
    repeats = agent.results
    trial_count = max(repeats, CONFIRMATION_TRIAL_COUNT)
    for _ in range(runs):
        if agent.correlation == 1:
            levels = (rng.random((cases, 1)) < agent.mean).astype(float)
        else:
            levels = agent.draw_levels(rng, 1, cases)[0]
        before = (rng.random((cases, repeats)) < levels).sum(-1)
        levels[numpy.flatnonzero(before == repeats)[:broken_count]] = 0
        later = rng.random((cases, trial_count)) < levels
        changes = (later[:, :repeats].sum(-1) - before) / repeats
        is_worse = all(detect_drop_paired(numpy.zeros((1, cases)), changes[None]))
        trials = (
            CaseTrials(old, repeats - old, new, trial_count - new, 0)
            for old, new in zip(before.tolist(), later.sum(-1).tolist(), strict=True)
        )
        flip_counts = int((changes == -1).sum()), int((changes > 0).sum())
        recorded_count += is_worse or get_flip_outcome(*flip_counts) != "passed"
        combined_count += is_worse or compute_p_value_bounds(trials).is_significant
    return GateRates(recorded_count / runs, combined_count / runs)


GATE_AGENTS = (
    NoisyAgent(0.9, 1, 1),
    NoisyAgent(0.9, 0.95, 1),
    NoisyAgent(0.9, 0.8, 1),
    NoisyAgent(0.9, 0.5, 1),
    NoisyAgent(0.5, 0.3, 1),
    NoisyAgent(0.9, 0.8, 3),
)


def print_gate_tables(runs: int) -> None:
    def format_rates(agent: NoisyAgent, cases: int, broken_count: int, precision: int) -> str:
        rates = estimate_gate_rates(agent, cases, broken_count, runs)
        return f"{rates.combined:.{precision}%} ({rates.recorded:.{precision}%})"

    print_table(
        "An unchanged agent fails the baseline gate (in brackets, with recorded replies)",
        ["Agent", *(f"{size} cases" for size in SIZES)],
        ([a, *(format_rates(a, n, 0, 1) for n in SIZES)] for a in GATE_AGENTS),
    )
    broken_counts = 1, 2, 3, 5, 8
    print_table(
        "A run of 50 cases fails after some break (in brackets, with recorded replies)",
        ["Agent", *(f"{count} broken" for count in broken_counts)],
        ([a, *(format_rates(a, 50, n, 0) for n in broken_counts)] for a in GATE_AGENTS),
    )


class EarlyStopResult(NamedTuple):
    calls: numpy.ndarray  # number of cases started, per run
    wrong: float  # fraction of runs whose verdict differs from the full run's


def simulate_early_stopping(
    passing: int, runs: int, *, in_completion_order: bool = False
) -> EarlyStopResult:
    """Simulate early stopping on a suite in which exactly `passing` cases pass.

    Each round waits for its slowest case, so latency cannot bias the sample. `in_completion_order`
    simulates the biased alternative: 128 calls in flight, counted as they finish, with failures ten
    times slower.
    """
    rng = default_rng(4)
    ends = numpy.array([part.stop for part in iter_rounds(POPULATION)])
    should_pass = passing >= THRESHOLD * POPULATION
    calls, wrong = [], 0
    for start in range(0, runs, 200):
        suite = numpy.arange(POPULATION) < passing
        drawn = rng.permuted(numpy.tile(suite, (min(200, runs - start), 1)), axis=-1)
        if in_completion_order:
            finished = numpy.arange(POPULATION) / 128 + numpy.where(drawn, 1, 10)
            drawn = numpy.take_along_axis(drawn, finished.argsort(-1), -1)
        passed = is_mean_above(drawn, POPULATION, THRESHOLD, ERROR_PROBABILITY)[:, ends - 1]
        failed = is_mean_above(~drawn, POPULATION, 1 - THRESHOLD, ERROR_PROBABILITY)[:, ends - 1]
        passed[:, -1], failed[:, -1] = should_pass, not should_pass
        last = (passed | failed).argmax(-1)
        calls += ends[last].tolist()
        wrong += int((failed[numpy.arange(len(last)), last] == should_pass).sum())
    return EarlyStopResult(numpy.array(calls), wrong / runs)


def print_table(title: str, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    names = list(header)
    print(f"\n{title}\n")
    for row in (names, ["---"] * len(names), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="for each cell (default: 2000)")
    parser.add_argument("--gate-only", action="store_true", help="only the baseline gate's tables")
    arguments = parser.parse_args()
    runs = arguments.runs
    print_gate_tables(runs)
    if arguments.gate_only:
        return
    sizes = ["Agent", *(f"{size} cases" for size in SIZES)]
    print_table(
        "Coverage of 95% intervals (in brackets, with every result taken as independent)",
        sizes,
        (
            [a, *("{:.1%} ({:.0%})".format(*estimate_coverage(a, n, runs)) for n in SIZES)]
            for a in AGENTS
        ),
    )
    false_positives = {
        (a, n): estimate_false_positive_rate(a, n, runs) for a in AGENTS[1::2] for n in SIZES
    }
    print_table(
        "Two runs of one agent called different, in the score or any of three metrics",
        sizes,
        ([a, *(f"{false_positives[a, n]:.1%}" for n in SIZES)] for a in AGENTS[1::2]),
    )
    highest = max(false_positives, key=false_positives.__getitem__)
    print(
        "\nThe highest, with ten times the runs: "
        f"{estimate_false_positive_rate(*highest, 10 * runs):.1%}"
    )
    drops = [
        (NoisyAgent(0.85, c, r), d)
        for c, r in ((0.95, 1), (0.9, 1), (0.8, 1), (0.5, 1), (0.8, 3))
        for d in (0.05, 0.1)
    ]

    def build_sample_size_row(agent: NoisyAgent, drop: float) -> list[object]:
        paired_count, unpaired_count = (
            find_required_case_count(test, agent, drop, runs)
            for test in (detect_drop_paired, detect_drop_unpaired)
        )
        best = agent.results == 1 and find_required_case_count(
            detect_drop_randomized, agent, drop, runs
        )
        return [
            agent,
            drop,
            paired_count,
            unpaired_count,
            f"{paired_count / unpaired_count:.2f}",
            f"{best / unpaired_count:.2f}" if best else "-",
        ]

    print_table(
        f"Cases needed to find a drop {POWER:.0%} of the time",
        ["Agent", "Drop", "Paired", "Unpaired", "Ratio", "Best possible"],
        (build_sample_size_row(*row) for row in drops),
    )
    stops = (
        (n, simulate_early_stopping(n, 5 * runs))
        for n in (2000, 1900, 1800, 1700, 1699, 1600, 1400)
    )
    print_table(
        f"Stopping early, for {POPULATION} cases and a threshold of {THRESHOLD}",
        ["True score", "Median calls", "Mean calls", "Saving", "Runs within 200", "Wrong"],
        (
            [
                n / POPULATION,
                f"{numpy.median(calls):.0f}",
                f"{calls.mean():.0f}",
                f"{POPULATION / calls.mean():.1f}x",
                f"{(calls <= 200).mean():.0%}",
                f"{wrong:.2%}",
            ]
            for n, (calls, wrong) in stops
        ),
    )
    biased_error_rate = simulate_early_stopping(1400, runs, in_completion_order=True).wrong
    print(f"\nCounted as they finish, with slow failures, at 0.70: {biased_error_rate:.0%} wrong")


if __name__ == "__main__":
    main()
