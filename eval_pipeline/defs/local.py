"""Running Dagster locally: an instance next to the store, with its UI and daemon."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import dagster as dg
import yaml

from eval_pipeline.defs.files import FileDefinitionsLoader, ProjectScan
from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.defs.runs import fetch_recent_verdicts
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.project import build_project_entry
from eval_pipeline.model import EvalPipelineError, InputError
from eval_pipeline.store import DEFAULT_STORE, Record, Store

INSTANCE_SETTINGS = {
    "telemetry": {"enabled": False},
    "run_monitoring": {"enabled": True},
    "concurrency": {
        "runs": {
            "tag_concurrency_limits": [
                {
                    "key": "eval-pipeline/route",
                    "value": {"applyLimitPerUniqueValue": True},
                    "limit": 1,
                }
            ]
        }
    },
}
_IN_PROGRESS_STATUSES = (
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
)


@contextlib.contextmanager
def open_local_home(store: Store) -> Iterator[Path]:
    """Yield $DAGSTER_HOME if it is set, else create and lock a home directory next to `store`.

    Raises:
        InputError: Another process has locked the directory.
    """
    if configured_home := os.environ.get("DAGSTER_HOME"):
        yield Path(configured_home)
        return
    parent_directory = DEFAULT_STORE if "://" in store.location else store.location
    home = Path(parent_directory, ".dagster").absolute()
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Dagster is already running in {home}") from None
        was_used = (home / "dagster.yaml").exists()
        (home / ".gitignore").write_text("*\n")
        (home / "dagster.yaml").write_text(yaml.safe_dump(INSTANCE_SETTINGS))
        if was_used:
            _fail_abandoned_runs(home)
        yield home


@contextlib.contextmanager
def start_dagster_dev(
    home: Path, host: str, port: int, variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the UI, the daemon and the code server, and stop them when the context exits."""
    workspace = {
        "load_from": [
            {
                "python_module": {
                    "module_name": "eval_pipeline.definitions",
                    "location_name": "eval-pipeline",
                    "working_directory": str(Path.cwd()),
                }
            }
        ]
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(workspace, file)
        command = [sys.executable, "-W", "ignore", "-m", "dagster", "dev", "--workspace", file.name]
        command += ["--host", host, "--port", str(port), "--log-level", "warning"]
        settings = {"DAGSTER_HOME": str(home), "DAGSTER_DISABLE_TELEMETRY": "1", **variables}
        # A separate process group, so that each process receives exactly one stop signal.
        process = subprocess.Popen(command, env=os.environ | settings, start_new_session=True)
        signal.signal(signal.SIGHUP, signal.default_int_handler)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def run_suite_jobs(
    sources: Sequence[Inputs], store: Store, home: Path | None, reports_url: str | None
) -> Iterator[Record]:
    """Run each suite's job in this process, and yield its finished evaluation.

    If `home` is None, the Dagster instance is ephemeral.

    Raises:
        InputError: A suite is invalid.
        EvalPipelineError: A run ended without a verdict.
    """
    loader = FileDefinitionsLoader(
        lambda: list(map(build_project_entry, sources)),
        EvalStore(location=store.location, reports_url=reports_url),
    )
    state = loader.fetch_state()
    scan, definitions = ProjectScan.from_state(state), loader.defs_from_state(state)
    if scan.problems:
        raise InputError(scan.problems)
    # Dagster logs a failed check at ERROR with a traceback; the caller prints the verdict.
    run_config = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    with (
        dg.DagsterInstance.from_config(str(home))
        if home
        else dg.DagsterInstance.ephemeral(settings={"telemetry": INSTANCE_SETTINGS["telemetry"]})
    ) as instance:
        for spec, _ in scan.suites:
            job = definitions.resolve_job_def(spec.job_name)
            result = job.execute_in_process(run_config, instance, raise_on_error=False)
            if not result.get_asset_check_evaluations():
                errors = (e.step_failure_data.error for e in result.get_step_failure_events())
                cause = "".join(error.message for error in errors if error).strip()
                raise EvalPipelineError(
                    f"the Dagster run of {spec.title} reached no verdict: {cause}"
                )
            yield store.find(
                next(iter(fetch_recent_verdicts(instance, spec.get_asset_key("score"))))
            )


def _fail_abandoned_runs(home: Path) -> None:
    """Fail the runs that a killed Dagster left in progress. They would block every later tick."""
    with dg.DagsterInstance.from_config(str(home)) as instance:
        for run in instance.get_runs(dg.RunsFilter(statuses=_IN_PROGRESS_STATUSES)):
            instance.report_run_failed(
                run, "Dagster stopped during this run. Re-execute it to resume."
            )
