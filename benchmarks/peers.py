"""Time eval-pipeline beside promptfoo and Inspect, in one run: `python -m benchmarks.peers`."""

import argparse
import shutil
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import peers_setup
from benchmarks.measure import Measurement, measure_command, start_stub_server
from benchmarks.workloads import WORKLOADS, make_conversations

PEERS = {"promptfoo": peers_setup.make_promptfoo_job, "Inspect": peers_setup.make_inspect_job}


def compare_tools(name: str, peers: list[str], runs: int, concurrency: int | None) -> None:
    workload = replace(WORKLOADS[name], concurrency=concurrency or WORKLOADS[name].concurrency)
    data = make_conversations(workload, workload.size, seed=0)
    with start_stub_server("--max-in-flight", workload.max_in_flight) as server_url:
        with tempfile.TemporaryDirectory() as temporary_directory:
            job_arguments = workload, data, server_url, Path(temporary_directory)
            jobs = {
                "ours, tuned": peers_setup.make_pipeline_job(
                    *job_arguments, "--concurrency", workload.concurrency
                ),
                "ours, defaults": peers_setup.make_pipeline_job(*job_arguments),
            }
            jobs |= {peer: job for peer in peers if (job := PEERS[peer](*job_arguments))}
            timings: dict[str, list[Measurement]] = {tool: [] for tool in jobs}
            for _ in range(runs):  # interleaved, so that load changes affect every tool
                for tool, job in jobs.items():
                    for output_directory in (
                        ".eval-pipeline",
                        "eval_output",
                    ):  # start each run cold
                        shutil.rmtree(
                            Path(temporary_directory, output_directory), ignore_errors=True
                        )
                    timings[tool].append(
                        measure_command(job.command, Path(temporary_directory), job.environment)
                    )

    median = {
        tool: statistics.median(m.seconds for m in runs_of_tool)
        for tool, runs_of_tool in timings.items()
    }
    best_peer = min((median[tool] for tool in median if tool in PEERS), default=None)
    for tool, runs_of_tool in timings.items():
        lead = f"{best_peer / median[tool]:.1f}x" if best_peer and tool not in PEERS else ""
        cells = (
            name,
            tool,
            f"{median[tool]:.2f}",
            f"{statistics.median(m.cpu_seconds for m in runs_of_tool):.2f}",
            f"{max(m.megabytes for m in runs_of_tool):.0f}",
            f"{min(jobs[tool].count_passed(m.output) for m in runs_of_tool)}/{workload.size}",
            lead,
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--runs", type=int, default=3, help="of each tool; the median is printed")
    parser.add_argument("--concurrency", type=int, help="calls in flight, for each tuned tool")
    arguments = parser.parse_args()
    print(
        "| Workload | Tool | Seconds | CPU seconds | Peak MB | Passed | Lead over the best peer |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.workloads or WORKLOADS:
        compare_tools(name, arguments.peers, arguments.runs, arguments.concurrency)


if __name__ == "__main__":
    main()
