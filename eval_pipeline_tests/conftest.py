import csv
import gc
import os
import re
import sys
import uuid
from pathlib import Path

import absl.logging
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from eval_pipeline.runtime import interpreter, worker
from eval_pipeline.runtime.clock import use_clock
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.llama import Llama
from eval_pipeline_tests.support.manual_clock import ManualClock
from eval_pipeline_tests.support.s3 import Minio
from eval_pipeline_tests.support.server import StubServer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules loaded so far, which would make the examples
# depend on the order of tests. It has no setting for this.
providers._get_local_constants = providers.Constants

# absl (imported by rouge_score) closes its stream on `logging.config.dictConfig`, which Dagster
# calls, unless that stream is a standard one. By default it would hold pytest's capture file.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

# The stores and services sync every write, which on a slow disk takes most of the tests' time.
MEMORY_DIRECTORY = Path("/dev/shm")
if MEMORY_DIRECTORY.is_dir():
    status = os.statvfs(MEMORY_DIRECTORY)
    if status.f_bavail * status.f_frsize >= 8 * 2**30 and not status.f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(MEMORY_DIRECTORY))

# No test may reach a real account, cluster or telemetry service.
for name in list(os.environ):
    if re.match("AWS_|OPENAI_|ANTHROPIC_|EVAL_PIPELINE_|DAGSTER_|KUBE|LANGFUSE_|MLFLOW_", name):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testkey",
    AWS_SECRET_ACCESS_KEY="testsecret123",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    KUBECONFIG=os.devnull,
    DAGSTER_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    DEEPEVAL_TELEMETRY_OPT_OUT="YES",
    DEEPEVAL_DISABLE_DOTENV="1",
    RAGAS_DO_NOT_TRACK="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
)


@pytest.fixture(autouse=True)
def frozen_heap(monkeypatch):
    """Exempt imported libraries from garbage collection, which the engine runs for each chunk."""
    gc.collect()
    gc.freeze()
    # An in-process Dagster run makes this a dedicated process, which would undo the freeze.
    monkeypatch.setattr(gc, "unfreeze", lambda: None)
    switch_interval = sys.getswitchinterval()
    yield
    sys.setswitchinterval(switch_interval)
    interpreter._dedicated = False


@pytest.fixture(autouse=True)
def isolated_directory_and_environment(tmp_path, monkeypatch):
    """Run each test in an empty directory (with its default store), then restore `os.environ`."""
    monkeypatch.chdir(tmp_path)
    saved_environment = dict(os.environ)
    yield
    monkeypatch.undo()  # Must run first, or it would restore values that the test itself set.
    worker.stop_worker()  # an in-process Dagster run enables it
    worker.is_enabled = False
    os.environ.clear()
    os.environ.update(saved_environment)


@pytest.fixture
def clock():
    """A ManualClock that replaces the process-wide clock."""
    with use_clock(ManualClock()) as instance:
        yield instance


@pytest.fixture
def server():
    with StubServer() as instance:
        yield instance


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("s3")) as instance:
        yield instance


@pytest.fixture
def bucket(minio):
    """The URL of an empty bucket. Sets AWS_ENDPOINT_URL to the MinIO server."""
    name = f"test-{uuid.uuid4()}"
    minio.create_client().create_bucket(Bucket=name)
    os.environ["AWS_ENDPOINT_URL"] = minio.url
    return f"s3://{name}"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with Llama(tmp_path_factory.mktemp("llama")) as instance:
        yield instance


@pytest.fixture
def make_judged_command(server):
    """A function that writes `cases.csv` and returns the CLI arguments to judge it with `server`.

    Its `score` argument maps a judge's model and a case index to that judge's score.
    """

    def make_command(case_count, score, judges=("gpt-4o",), reply="answer"):
        def get_score(request):
            case_index = int(request.query.split("number-")[1].split("?")[0])
            return score(request.body["model"], case_index)

        server.handler = make_judge_handler(get_score)
        os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="a-test-key")
        with open("cases.csv", "w", newline="") as file:
            rows = [[f"case-{n}", f"number-{n}?", reply, "truth"] for n in range(case_count)]
            csv.writer(file).writerows([["id", "question", "response", "expected"], *rows])
        flags = (flag for model in judges for flag in ("--judge", f"openai/{model}"))
        return ["run", "cases.csv", *flags]

    return make_command


SERVICE_FIXTURES = {"minio", "llama"}
# Tests that use one of these fixtures run on one worker, so that its server starts once.
GROUPED_FIXTURES = ("kube", "cluster", "mlflow", "table", "open_report", "ollama")
# Tests under these paths start services, a browser or many processes, or read very large inputs.
SLOW_PATHS = (
    "agents/test_agentic_run", "agents/test_function", "agents/test_worker_pool",
    "formats/traces/test_frameworks", "agents/test_a2a", "agents/test_frameworks",
    "analysis/test_baseline", "analysis/test_early_stopping", "cluster/", "defs/",
    "engine/test_chunks", "engine/test_cost_cap", "engine/test_faults", "engine/test_freshness",
    "engine/test_no_false_pass", "engine/test_resume", "engine/test_shard", "cli/test_view",
    "exports/test_encodings", "exports/test_files", "exports/test_langfuse", "exports/test_mlflow",
    "exports/test_sql", "exports/test_streaming", "formats/lightspeed/test_running",
    "formats/table/readers/test_binary_limits", "formats/test_fuzz", "formats/test_limits",
    "formats/test_streaming", "judges/test_direct_providers", "judges/test_judge_faults",
    "judges/test_key_scope", "judges/test_library_parity", "judges/test_litellm_adapter",
    "judges/test_panels", "judges/test_whole_process", "reports/test_chunks",
    "reports/test_hostile_text", "reports/test_html", "reports/test_output_directory",
    "reports/test_parquet", "runtime/test_worker", "stats/test_simulations",
    "store/test_locks_and_stalls", "store/test_store", "store/test_stored_format_2", "test_manual",
    "test_plugins", "transport/test_endpoint_client", "transport/test_reply_body",
    "transport/test_secrets", "transport/test_scrubbed_stream", "analysis/test_regressions",
    "engine/test_label_revision", "engine/test_cost_overshoot", "agents/test_worker_output",
    "cli/test_cases_command", "store/test_score_cache",
)  # fmt: skip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests that share a server, and mark those that need no service as `quick`."""
    for item in items:
        shared = [name for name in GROUPED_FIXTURES if name in item.fixturenames]
        if shared and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{shared[0]}-fixture"))
        is_slow = item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW_PATHS)
        needs_service = not SERVICE_FIXTURES.isdisjoint(item.fixturenames)
        if not (is_slow or needs_service or item.get_closest_marker("real_model")):
            item.add_marker("quick")
