"""Time each interface and command at several sizes: `python -m benchmarks.scale`.

The agent has no latency unless a row says otherwise, so the figures are the pipeline's overhead.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import CLI_PATH, measure_command, start_stub_server, write_yaml
from benchmarks.workloads import WORKLOADS, make_conversations, make_evalsuite, make_system
from eval_pipeline.stats.calibration import MIN_LABELS
from eval_pipeline.store import Store
from eval_pipeline_tests.support.history import add_past_evaluations
from eval_pipeline_tests.support.s3 import Minio

SEED = 7  # not the one that the comparison with peers uses
_API_SCRIPT = "import sys, eval_pipeline; eval_pipeline.evaluate('suite.yaml', store=sys.argv[1])"
_LIGHTSPEED_FLAGS = "--system-config", "system.yaml", "--eval-data", "data.yaml"
_DAGSTER_PATH = CLI_PATH.with_name("dagster")
_EMPTY_JOB = """
import dagster as dg

@dg.job(executor_def=dg.in_process_executor)
def empty_job():
    dg.op(name="do_nothing")(lambda: None)()
"""
PAST_EVALUATION_COUNT = 1000


def measure_and_print(
    directory: Path, *labels: object, command: Sequence[object], **environment: str
) -> None:
    measurement = measure_command(command, directory, environment)
    assert "Traceback" not in measurement.output and "error: " not in measurement.output, (
        measurement.output[-3000:]
    )
    cells = (
        *labels,
        f"{measurement.seconds:.2f}",
        f"{measurement.cpu_seconds:.2f}",
        f"{measurement.megabytes:.0f}",
    )
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def write_suite(directory: Path, size: int, server_url: str) -> None:
    conversations = make_conversations(WORKLOADS["assertions"], size, SEED)
    write_yaml(directory / "suite.yaml", *make_evalsuite(conversations, server_url))


def delete_last_verdict(store: str) -> None:
    """Simulate a kill after the last call by deleting the last evaluation's verdict."""
    record = Store(store).find("last")
    record.files.delete(f"{record.prefix}/verdict.json")


def create_dagster_home(directory: Path) -> str:
    """Return a new directory that has a default SQLite instance, with its tables created."""
    home = tempfile.mkdtemp(dir=directory)
    write_yaml(Path(home, "dagster.yaml"), {"telemetry": {"enabled": False}})
    measure_command([_DAGSTER_PATH, "instance", "info"], directory, {"DAGSTER_HOME": home})
    return home


def measure_dagster_run(directory: Path, store: str, *labels: object, **entry: str) -> None:
    """Time the suite's job as a run worker executes it, with the default SQLite instance."""
    write_yaml(directory / "eval-pipeline.yaml", {"suites": [entry | {"name": "bench"}]})
    variables = {"DAGSTER_HOME": create_dagster_home(directory), "EVAL_PIPELINE_STORE": store}
    name = "bench__bench_job" if "files" in entry else "bench_job"  # an EvalSuite has a Platform
    job = ["job", "execute", "-m", "eval_pipeline.definitions", "-j", name]
    measure_and_print(directory, *labels, command=[_DAGSTER_PATH, *job], **variables)


def measure_empty_dagster_job(directory: Path) -> None:
    """Time a job that does nothing, which no Dagster run can undercut."""
    (directory / "empty_job.py").write_text(_EMPTY_JOB)
    command = [_DAGSTER_PATH, "job", "execute", "-f", "empty_job.py"]
    variables = {"DAGSTER_HOME": create_dagster_home(directory)}
    measure_and_print(directory, "Dagster run", "an empty job", "", command=command, **variables)


def format_case_count(size: int) -> str:
    return f"{size:,} cases" if size > 1 else "1 case"


def measure_interfaces(directory: Path, size: int, store_label: str, store: str) -> None:
    labels = format_case_count(size), store_label
    with start_stub_server("--agent-ms", 0) as server_url:
        write_suite(directory, size, server_url)
        for label, command in {
            "`run`": [CLI_PATH, "run", "suite.yaml", "--store", store],
            "`evaluate()`": [sys.executable, "-c", _API_SCRIPT, store],
        }.items():
            measure_and_print(directory, label, *labels, command=command)
        measure_dagster_run(directory, store, "Dagster run", *labels, files="suite.yaml")


def measure_commands(directory: Path, size: int, store_label: str, store: str) -> None:
    def measure_row(label: str, *command: object) -> None:
        measure_and_print(directory, label, format_case_count(size), store_label, command=command)

    with start_stub_server("--agent-ms", 0) as server_url:
        write_suite(directory, size, server_url)
        for _ in range(2):  # `compare` needs two evaluations
            measure_command([CLI_PATH, "run", "suite.yaml", "--store", store], directory)
    measure_row("`validate`", CLI_PATH, "validate", "suite.yaml", "--store", store)
    measure_row("`show`", CLI_PATH, "show", "last", "--store", store)
    listed = measure_command([CLI_PATH, "list", "--store", store], directory).output.splitlines()
    measure_row(
        "`compare`",
        CLI_PATH,
        "compare",
        *(line.split()[0] for line in listed[1:3]),
        "--store",
        store,
    )
    measure_row("`list`", CLI_PATH, "list", "--store", store)
    measure_row(
        "`export`",
        CLI_PATH,
        "export",
        "last",
        "--output-dir",
        f"files-{store_label}",
        "--store",
        store,
    )
    delete_last_verdict(store)
    measure_row("`--resume`, no call left", CLI_PATH, "run", "--resume", "--store", store)
    measure_row("`rescore`", CLI_PATH, "rescore", "last", "--store", store)
    if size < MIN_LABELS:
        return
    with start_stub_server("--agent-ms", 0, "--judge-ms", 0) as server_url:
        workload = replace(WORKLOADS["judged"], live=False)
        write_yaml(directory / "system.yaml", make_system(workload, server_url))
        write_yaml(directory / "data.yaml", make_conversations(workload, size, SEED))
        measure_command([CLI_PATH, "run", *_LIGHTSPEED_FLAGS, "--store", store], directory)
    labels = (f"case-{n},{'pass' if n % 3 else 'fail'}\n" for n in range(min(size, 1000)))
    (directory / "labels.csv").write_text("".join(["case,label\n", *labels]))
    measure_row("`calibrate`", CLI_PATH, "calibrate", "last", "labels.csv", "--store", store)


def measure_history(directory: Path, store_label: str, store: str) -> None:
    def measure_row(label: str, *command: object) -> None:
        measure_and_print(
            directory,
            label,
            f"{PAST_EVALUATION_COUNT:,} past evaluations",
            store_label,
            command=command,
        )

    def measure_cli(label: str, *arguments: object) -> None:
        measure_row(label, CLI_PATH, *arguments, "--store", store)

    with start_stub_server("--agent-ms", 0) as server_url:
        write_suite(directory, 1, server_url)  # this seed's case fails, unless the threshold is 0
        measure_command([CLI_PATH, "run", "suite.yaml", "--store", "template"], directory)
        add_past_evaluations(
            Store(store), Store(directory / "template").find("last"), PAST_EVALUATION_COUNT
        )
        run = "run", "suite.yaml", "--pass-threshold", 0
        measure_row("`evaluate()`", sys.executable, "-c", _API_SCRIPT, store)
        measure_cli("`--baseline`, none has passed", *run, "--baseline", "last-passed")
        measure_cli("`--baseline`", *run, "--baseline", "last-passed")
        measure_cli("`run`", *run)
        delete_last_verdict(store)
        measure_cli("`--resume`, no call left", *run, "--resume")
    measure_cli("`list`", "list")
    measure_cli("`show`", "show", "last")
    measure_cli("`prune`, none due", "prune", "--older-than", 30, "--yes")
    measure_cli("`prune`, all due", "prune", "--older-than", 0, "--yes")


def measure_workload_shapes(directory: Path) -> None:
    run = [CLI_PATH, "run", "suite.yaml"]
    with start_stub_server("--agent-ms", 0, "--reply-length", 100) as server_url:
        write_suite(directory, 1000, server_url)
        measure_and_print(directory, "`run`", "1,000 replies of 30 kB", "local", command=run)
    with start_stub_server("--slow-tail", 0.05) as server_url:
        write_suite(directory, 1000, server_url)
        measure_and_print(
            directory, "`run`", "1,000 cases at 0.2 s, 5% at 2 s", "local", command=run
        )
    lightspeed_command = [CLI_PATH, "run", *_LIGHTSPEED_FLAGS]
    with start_stub_server("--agent-ms", 0) as server_url:
        workload = replace(WORKLOADS["assertions"], turns=20)
        system = make_system(workload, server_url)
        system["agents"]["stub"]["endpoint_type"] = "streaming"
        write_yaml(directory / "system.yaml", system)
        write_yaml(directory / "data.yaml", make_conversations(workload, 250, SEED))
        measure_and_print(
            directory,
            "`run`",
            "250 streamed conversations of 20 turns",
            "local",
            command=lightspeed_command,
        )
    with start_stub_server() as server_url:
        write_suite(directory, 2000, server_url)
        measure_and_print(directory, "`run`", "`assertions`", "local", command=run)
        measure_dagster_run(
            directory, "store", "Dagster run", "`assertions`", "local", files="suite.yaml"
        )
    workload = WORKLOADS["offline"]
    write_yaml(directory / "system.yaml", make_system(workload, server_url))
    write_yaml(directory / "data.yaml", make_conversations(workload, workload.size, SEED))
    measure_and_print(directory, "`run`", "`offline`", "local", command=lightspeed_command)
    files = {"system_config": "system.yaml", "eval_data": "data.yaml"}
    measure_dagster_run(directory, "store", "Dagster run", "`offline`", "local", **files)


@contextlib.contextmanager
def start_s3(directory: Path) -> Iterator[str]:
    keys = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret123"}
    os.environ.update(keys, AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    with Minio(directory) as minio:
        os.environ["AWS_ENDPOINT_URL"] = minio.url
        minio.create_client().create_bucket(Bucket="bench")
        yield "s3://bench"


def main() -> None:
    parts = "interfaces", "commands", "history", "shapes"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 1000, 100_000])
    arguments = parser.parse_args()
    print("| What | Input | Store | Seconds | CPU seconds | Peak MB |\n|---|---|---|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        start_s3(directory := Path(temporary_directory)) as bucket,
    ):
        if "interfaces" in arguments.only:
            measure_empty_dagster_job(directory)
        for store_label, root in (("local", temporary_directory), ("S3", bucket)):
            for size in arguments.sizes if "interfaces" in arguments.only else ():
                measure_interfaces(directory, size, store_label, f"{root}/store-{size}")
            for size in arguments.sizes if "commands" in arguments.only else ():
                measure_commands(directory, size, store_label, f"{root}/commands-{size}")
            if "history" in arguments.only:
                measure_history(directory, store_label, f"{root}/history")
        if "shapes" in arguments.only:
            measure_workload_shapes(directory)


if __name__ == "__main__":
    main()
