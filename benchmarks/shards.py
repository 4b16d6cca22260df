"""Measure what workers gain, and what a shard and the merge cost: `python -m benchmarks.shards`.

Each case has a recorded reply and one check. `plugin` is a metric that compares two texts with
difflib, which takes milliseconds, and `contains` is the cheapest built-in check.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import CLI_PATH, measure_command
from benchmarks.scale import SEED, start_s3
from benchmarks.workloads import STEPS
from eval_pipeline.engine import local_shards
from eval_pipeline.engine.stages import aggregate_results, create_evaluations, finalize_evaluation
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.runtime.interpreter import relax_gc
from eval_pipeline.store import Store

PLUGIN = """
import difflib
from eval_pipeline import metric

@metric("own:similarity")
def score_similarity(sample):
    return difflib.SequenceMatcher(None, sample.query, sample.response, autojunk=False).ratio()
"""
METRICS = {"plugin": "own:similarity", "contains": "assert:contains"}


def write_inputs(directory: Path, kind: str, case_count: int) -> Inputs:
    rng = random.Random(SEED)
    table, plugin = directory / f"{kind}.jsonl", directory / "plugin.py"
    with table.open("w") as file:
        for _ in range(case_count):
            texts = {name: " ".join(rng.sample(STEPS, 4)) for name in ("input", "response")}
            print(
                json.dumps(texts | ({"contains": "the"} if kind == "contains" else {})), file=file
            )
    plugin.write_text(PLUGIN)
    return Inputs(files=[str(table)], plugin=[str(plugin)], metrics=[METRICS[kind]], workers=2)


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_phases(inputs: Inputs, store: str) -> dict[str, float]:
    """Run `inputs` on two workers, and return the CPU seconds of each phase."""
    seconds = {}

    @contextlib.contextmanager
    def measure_phase(name: str) -> Iterator[None]:
        started_at = time.process_time()
        with relax_gc():
            yield
        seconds[name] = time.process_time() - started_at

    with measure_phase("reading"):
        [record] = create_evaluations(Store(store), load_suites(inputs), "api")
    children_seconds = get_children_cpu_seconds()
    with measure_phase("coordination"):
        asyncio.run(local_shards.run_local_shards(record, 2, collect=True))
    seconds["shards"] = get_children_cpu_seconds() - children_seconds
    with measure_phase("merge"):
        aggregate_results(record)
        verdict = finalize_evaluation(record).verdict
    assert not verdict.cases.unknown, verdict.reason
    return seconds


def measure_workers(inputs: Inputs, store: str, directory: Path) -> list[float]:
    """Return the CLI's wall-clock seconds with one worker and with two."""
    command = [CLI_PATH, "run", *inputs.files, "--plugin", *inputs.plugin, "--store", store]
    command += ["--metrics", *inputs.metrics, "--json"]
    measurements = [measure_command([*command, "--workers", n], directory) for n in (1, 2)]
    assert all('"unknown": 0' in m.output for m in measurements), measurements
    return [measurement.seconds for measurement in measurements]


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 20_000])
    parser.add_argument("--kinds", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--stores", nargs="+", choices=("local", "S3"), default=("local", "S3"))
    parser.add_argument("--cpu-only", action="store_true", help="skip the wall-clock comparison")
    arguments = parser.parse_args()
    header = ["Check", "Cases", "Store", "Reading, CPU s", "Both shards, CPU s", "Merge, CPU s"]
    header += [] if arguments.cpu_only else ["1 worker, s", "2 workers, s", "Speed-up"]
    print_row(*header)
    print_row(*["---"] * len(header))
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for label in arguments.stores:
            root = stack.enter_context(start_s3(directory)) if label == "S3" else directory
            measure_phases(write_inputs(directory, "contains", 2), f"{root}/imports")
            for kind in arguments.kinds:
                for size in arguments.sizes:
                    inputs, store = write_inputs(directory, kind, size), f"{root}/{kind}-{size}"
                    cpu = measure_phases(inputs, store)
                    cells = [cpu["reading"], cpu["shards"], cpu["coordination"] + cpu["merge"]]
                    if not arguments.cpu_only:
                        one, two = measure_workers(inputs, f"{store}-cli", directory)
                        cells += [one, two, one / two]
                    print_row(kind, f"{size:,}", label, *cells)


if __name__ == "__main__":
    main()
