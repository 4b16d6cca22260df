"""`eval-pipeline dev`."""

import argparse
import contextlib
import functools
import json
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from eval_pipeline.cli.main import INCONCLUSIVE, PASSED
from eval_pipeline.cli.options import add_inputs, add_store, build_inputs
from eval_pipeline.cli.reports_server import HOST, serve_reports
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.project import (
    CLUSTER_VARIABLE,
    PROJECT_FILE,
    PROJECT_VARIABLE,
    build_project_entry,
    find_project,
    is_project,
    read_project,
)
from eval_pipeline.formats.project_errors import FLAGS_FILE
from eval_pipeline.model import InputError
from eval_pipeline.store import Store

SYSTEM_VARIABLE = "EVAL_PIPELINE_SYSTEM_CONFIG"


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    add_store(parser)
    add_port(parser)
    parser.add_argument("--schedule", metavar="CRON", help="also evaluate on this schedule")
    parser.add_argument("--cluster", action="store_true", help="use the cluster's EvalSuites")


def add_port(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, default=3000, help="the UI's port; reports use PORT+1 (default: 3000)"
    )


def execute_command(arguments: argparse.Namespace) -> int:
    inputs, store = build_inputs(arguments), Store(arguments.store)
    check_ports(arguments.port)
    configure_suites = _configure_cluster_suites if arguments.cluster else _configure_file_suites
    with configure_suites(inputs) as variables:  # environment of the code location
        from eval_pipeline.defs.local import open_local_home

        with open_local_home(store) as home:
            return serve_ui(store, home, arguments.port, variables)


def check_ports(port: int) -> None:
    for candidate_port in (port, port + 1):
        try:
            socket.create_server((HOST, candidate_port or -1)).close()
        except OSError, OverflowError:
            raise InputError(
                f"port {candidate_port} cannot be used; choose another --port"
            ) from None


def get_reports_url(port: int) -> str:
    """Return the report server's URL. It is derived from `port`, so earlier links stay valid."""
    return f"http://{HOST}:{port + 1}"


def serve_ui(store: Store, home: Path, port: int, variables: Mapping[str, str]) -> int:
    """Run Dagster and the report server until Ctrl-C, and return the exit code."""
    from eval_pipeline.defs.local import start_dagster_dev
    from eval_pipeline.defs.resources import REPORTS_VARIABLE

    locations = {"EVAL_PIPELINE_STORE": store.location, REPORTS_VARIABLE: get_reports_url(port)}
    variables = {**variables, **locations}
    with serve_reports(store, HOST, port + 1):
        with (
            contextlib.suppress(KeyboardInterrupt),
            start_dagster_dev(home, HOST, port, variables) as dev,
        ):
            print("Starting Dagster...", file=sys.stderr)
            while dev.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            if dev.poll() is None:
                print(f"Dagster is at http://{HOST}:{port}/jobs (Ctrl-C stops it)")
                print(f"The suites and reports are at {get_reports_url(port)}/", flush=True)
            dev.wait()
            return INCONCLUSIVE
    return PASSED


@contextlib.contextmanager
def create_temporary_project(*sources: Inputs) -> Iterator[Path]:
    """Yield a temporary project file that holds `sources`, for Dagster's processes to read."""
    with tempfile.TemporaryDirectory(prefix="eval-pipeline-") as directory:
        project = Path(directory, FLAGS_FILE)
        entries = [build_project_entry(inputs).document.data for inputs in sources]
        project.write_text(json.dumps({"suites": entries}))
        yield project


@contextlib.contextmanager
def _configure_file_suites(inputs: Inputs) -> Iterator[dict[str, str]]:
    with contextlib.ExitStack() as stack:
        if inputs.has_source and not any(map(is_project, inputs.files)):
            project = stack.enter_context(create_temporary_project(inputs))
        else:
            project = _find_project_file(inputs)
        _check_project(project)
        yield {PROJECT_VARIABLE: str(project), CLUSTER_VARIABLE: ""}


def _find_project_file(inputs: Inputs) -> Path:
    project = Path(inputs.files[0]).absolute() if inputs.files else find_project()
    if not project:
        raise InputError(
            f"nothing to evaluate: give files or --cluster, or list suites in {PROJECT_FILE}"
        )
    if inputs.files[1:] or _get_set_options(inputs) - {"files"}:
        raise InputError(
            f"{PROJECT_FILE} cannot be combined with other input files or flags; "
            "add them to an entry under `suites` in that file"
        )
    return project


@contextlib.contextmanager
def _configure_cluster_suites(inputs: Inputs) -> Iterator[dict[str, str]]:
    if _get_set_options(inputs) - {"system_config"}:
        raise InputError("--cluster takes no files or flags but --system-config")
    from eval_pipeline.cluster.api import REQUESTS, SUITES, KubernetesApi

    for kind in SUITES, REQUESTS:  # report a missing login or CRD now, not in a sensor tick
        KubernetesApi().list(kind, limit="1")
    config = inputs.system_config and str(Path(inputs.system_config).absolute())
    yield {CLUSTER_VARIABLE: "1", **({SYSTEM_VARIABLE: config} if config else {})}


def _get_set_options(inputs: Inputs) -> set[str]:
    return set(build_project_entry(inputs).document.data)


def _check_project(project: Path) -> None:
    """Raise InputError if no suite is valid. Otherwise the UI lists the invalid ones."""
    from eval_pipeline.defs.files import scan_project

    discovery = scan_project(functools.partial(read_project, project))
    if not (discovery.suites or discovery.traces):
        raise InputError(discovery.problems)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
