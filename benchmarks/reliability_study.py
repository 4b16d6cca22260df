"""A seeded simulation of the coverage of the pass^k intervals.

Run `python -m benchmarks.reliability_study`. It prints a table of docs/simulations.md.
"""

import argparse

import numpy
from numpy.random import default_rng

from benchmarks.statistics_study import NoisyAgent, print_table
from eval_pipeline.stats.reliability import compute_pass_all_intervals

SIZES = 5, 20, 50, 200
AGENTS = (
    NoisyAgent(0.4, 0.4, 4),
    NoisyAgent(0.5, 0.01, 8),
    NoisyAgent(0.85, 0.3, 8),
    NoisyAgent(0.97, 0.8, 8),
    NoisyAgent(0.7, 0.1, 16),
)


def estimate_pass_all_coverage(agent: NoisyAgent, case_count: int, runs: int) -> numpy.ndarray:
    """Return, for each k, how often the interval contains the true pass^k of `agent`."""
    rng, try_count = default_rng(3), agent.results
    # pass^k is the k-th moment of the beta distribution of the cases' pass probabilities.
    size, steps = 1 / agent.correlation - 1, numpy.arange(try_count)
    true_rates = numpy.cumprod((agent.mean * size + steps) / (size + steps))
    results = agent.draw_results(rng, agent.draw_levels(rng, runs, case_count))
    covered = []
    for passes in results.sum(-1).astype(int):
        failures = try_count - passes
        intervals = compute_pass_all_intervals(passes.tolist(), failures.tolist(), try_count)
        covered.append([i.low <= r <= i.high for i, r in zip(intervals, true_rates, strict=True)])
    return numpy.mean(covered, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="for each cell (default: 2000)")
    runs = parser.parse_args().runs
    print_table(
        "Coverage of the 95% intervals of pass^k (the lowest over k)",
        ["Agent", *(f"{size} cases" for size in SIZES)],
        (
            [a, *(f"{estimate_pass_all_coverage(a, n, runs).min():.1%}" for n in SIZES)]
            for a in AGENTS
        ),
    )


if __name__ == "__main__":
    main()
