"""Measure peak memory on large suites: `python -m benchmarks.memory [WORKLOAD=CASES ...]`.

A realistic case has a reply of 4 KB and five contexts of 2 KB. Replies are recorded in the file.
"""

import argparse
import contextlib
import json
import os
import random
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measure import CLI_PATH, measure_command, write_yaml
from benchmarks.workloads import STEPS

type Commands = dict[str, list[str]]
"""The CLI's arguments, by label."""

DEFAULT_RUNS = "realistic=10000", "realistic=100000", "short=100000", "short=1000000"
_WORDS = " ".join(STEPS).split()
_WORDS_PER_KILOBYTE = 170
_SAMPLING_INTERVAL_SECONDS = 0.2
_RUN_AND_SHOW = {"run": ["run", "cases.jsonl"], "show": ["show", "last"]}


def iter_rows(case_count: int, *, is_realistic: bool) -> Iterator[dict[str, object]]:
    """Yield `case_count` seeded cases. One in ten fails."""
    rng = random.Random(0)
    paragraphs = [" ".join(rng.choices(_WORDS, k=_WORDS_PER_KILOBYTE)) for _ in range(5000)]
    for index in range(case_count):
        keyword = f"team-{index}" if index % 10 else "absent"
        row: dict[str, object] = {"input": f"Question {index}?", "contains": keyword}
        row["response"] = f"Ask team-{index}."
        if is_realistic:
            row["response"] = " ".join([str(row["response"]), *rng.sample(paragraphs, 4)])
            row["contexts"] = [" ".join(rng.sample(paragraphs, 2)) for _ in range(5)]
        yield row


def write_table(path: Path, case_count: int, *, is_realistic: bool) -> None:
    """Write the cases of `iter_rows` as JSON Lines."""
    with path.open("w") as file:
        for row in iter_rows(case_count, is_realistic=is_realistic):
            print(json.dumps(row), file=file)


def prepare_realistic(directory: Path, case_count: int) -> Commands:
    write_table(directory / "cases.jsonl", case_count, is_realistic=True)
    return _RUN_AND_SHOW


def prepare_short(directory: Path, case_count: int) -> Commands:
    write_table(directory / "cases.jsonl", case_count, is_realistic=False)
    return _RUN_AND_SHOW


def prepare_stop_early(directory: Path, case_count: int) -> Commands:
    """Realistic cases with a threshold at their pass rate, so that nearly all are sampled."""
    write_table(directory / "cases.jsonl", case_count, is_realistic=True)
    return {"run": ["run", "cases.jsonl", "--stop-early", "--pass-threshold", "0.9"]}


def prepare_baseline(directory: Path, case_count: int) -> Commands:
    write_table(directory / "cases.jsonl", case_count, is_realistic=False)
    return {
        "run": ["run", "cases.jsonl", "--output-dir", "baseline"],
        "run --baseline": ["run", "cases.jsonl", "--baseline", "last-passed"],
        "compare": ["compare", "baseline", "last"],
    }


def prepare_workbook(directory: Path, case_count: int) -> Commands:
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.append(["input", "contains", "response", "contexts"])
    for row in iter_rows(case_count, is_realistic=True):
        sheet.append([*list(row.values())[:3], json.dumps(row["contexts"])])
    workbook.save(directory / "cases.xlsx")
    return {"run": ["run", "cases.xlsx"]}


def prepare_manifest(directory: Path, case_count: int) -> Commands:
    """Short cases in an EvalSuite's manifest. `validate` reads them, and calls no agent."""
    cases = [
        {"name": f"case-{index}", "input": row["input"], "expectContains": [row["contains"]]}
        for index, row in enumerate(iter_rows(case_count, is_realistic=False))
    ]
    (directory / "cases.json").write_text(json.dumps(cases))
    route = ["--endpoint", "http://127.0.0.1:1/v1", "--api", "OpenAI", "--route", "gpt-4o-mini"]
    return {"validate": ["validate", "--manifest", "cases.json", *route]}


def prepare_lightspeed(directory: Path, case_count: int, metric_count: int = 1) -> Commands:
    """Realistic cases in Lightspeed files, with the default exports."""
    options = {"custom:keywords_eval": {}} | {
        f"assert:contains#{index}": {"values": ["team"]} for index in range(1, metric_count)
    }
    system = {"agents": {"enabled": False}, "metrics_metadata": {"turn_level": options}}
    write_yaml(directory / "system.yaml", system)
    with (directory / "data.yaml").open("w") as file:
        for index, row in enumerate(iter_rows(case_count, is_realistic=True)):
            turn = {"turn_id": "1", "query": row.pop("input"), "turn_metrics": list(options)}
            turn |= {"expected_keywords": [[row.pop("contains")]], **row}
            file.write(f"- conversation_group_id: case-{index}\n  turns:\n  -\n")
            file.writelines(f"    {key}: {json.dumps(value)}\n" for key, value in turn.items())
    return {"run": ["run", "--system-config", "system.yaml", "--eval-data", "data.yaml"]}


WORKLOADS: dict[str, Callable[[Path, int], Commands]] = {
    "realistic": prepare_realistic,
    "short": prepare_short,
    "stop-early": prepare_stop_early,
    "baseline": prepare_baseline,
    "xlsx": prepare_workbook,
    "manifest": prepare_manifest,
    "lightspeed": prepare_lightspeed,
    "20-metrics": lambda directory, case_count: prepare_lightspeed(directory, case_count, 20),
}


def iter_descendants(pid: int, depth: int = 1) -> Iterator[tuple[int, int]]:
    """Yield the id and depth of each process under `pid`. Linux only."""
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        for child_pid in map(int, path.read_text().split()):
            yield child_pid, depth
            yield from iter_descendants(child_pid, depth + 1)


def sample_total_memory(samples: list[float], is_finished: threading.Event) -> None:
    """Append the summed resident size of the timer's descendants, in MB, until `is_finished`."""
    while not is_finished.wait(_SAMPLING_INTERVAL_SECONDS):
        with contextlib.suppress(OSError):  # a process has exited
            page_count = sum(
                int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                for pid, depth in iter_descendants(os.getpid())
                if depth > 1
            )
            samples.append(page_count * os.sysconf("SC_PAGE_SIZE") / 2**20)


def measure_workload(name: str, case_count: int) -> None:
    """Print a table row for each command of the workload `name`."""
    with tempfile.TemporaryDirectory() as directory:
        for label, arguments in WORKLOADS[name](Path(directory), case_count).items():
            samples, is_finished = list[float](), threading.Event()
            threading.Thread(target=sample_total_memory, args=(samples, is_finished)).start()
            try:
                result = measure_command([CLI_PATH, *arguments], Path(directory))
            finally:
                is_finished.set()
            has_error = "Traceback" in result.output or "error: " in result.output
            assert not has_error, result.output[-3000:]
            print(
                f"| {case_count} | {name} | {label} | {result.seconds:.2f} | "
                f"{result.cpu_seconds:.2f} | {result.megabytes:.0f} | "
                f"{max([result.megabytes, *samples]):.0f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workload_help = f"WORKLOAD=CASES, where WORKLOAD is one of {', '.join(WORKLOADS)}"
    parser.add_argument("runs", nargs="*", default=DEFAULT_RUNS, help=workload_help)
    runs = parser.parse_args().runs
    print("| Cases | Workload | Command | Seconds | CPU seconds | Largest process, MB | All, MB |")
    print("|--:|---|---|--:|--:|--:|--:|")
    for run in runs:
        name, _, case_count = run.partition("=")
        measure_workload(name, int(case_count))


if __name__ == "__main__":
    main()
