import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from eval_pipeline import evaluate, load, metric
from eval_pipeline.engine import metric_scheduler, worker_jobs
from eval_pipeline_tests.support.cli import start_cli

SCRIPT = """
import multiprocessing, os, signal, time
from eval_pipeline.runtime import worker

def compute(n: int) -> tuple[int, bool]:
    is_worker = multiprocessing.parent_process() is not None
    if is_worker and n == 38:
        {fault}
    return n, is_worker

if __name__ == "__main__":
    worker.is_enabled, os.process_cpu_count = True, lambda: 2
    worker.start_worker()
    assert worker.Job(compute, 0).get_result(100) == (0, True)
    {main}
"""
MAP_ITEMS = """
    results = worker.map_with_worker(compute, lambda n: worker.Job(compute, n), range(40))
    first = next(results)
    worker.Job(compute, 0).get_result({timeout})
    numbers, from_worker = zip(first, *results)
    print(numbers == tuple(range(40)), from_worker[38], from_worker[39])
    worker.stop_worker()
"""


def run_script(main, fault="pass"):
    Path("script.py").write_text(SCRIPT.format(fault=fault, main=main))
    command = [sys.executable, "script.py"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return process.stdout, process.stderr


@pytest.mark.parametrize(
    ("fault", "timeout", "expected"),
    [
        ("pass", 100, "True True True"),
        ("os.kill(os.getpid(), signal.SIGINT)", 100, "True True True"),
        ("raise ValueError", 100, "True False True"),
        ("os._exit(1)", 100, "True False"),
        ("time.sleep(600)", 0, "True False"),
    ],
)
def test_results_are_complete_and_ordered_despite_worker_faults(fault, timeout, expected):
    stdout, stderr = run_script(MAP_ITEMS.format(timeout=timeout), fault)
    assert stdout.startswith(expected)
    assert stderr == ""


def test_unencodable_argument_gives_no_result():
    assert run_script("print(worker.Job(compute, object()).get_result(100))") == ("None\n", "")


def test_busy_worker_exits_when_parent_is_killed():
    # `run_script` returns only after the worker has closed the inherited pipes.
    fault = "print('busy', flush=True); os.kill(os.getppid(), 9); time.sleep(150)"
    assert run_script("worker.Job(compute, 38).get_result(150)", fault)[0] == "busy\n"


@pytest.fixture
def large_run():
    rng, words = random.Random(0), ["pods", "restart", "when", "the", "probe", "fails", "twice"]

    def make_text():
        return " ".join(rng.choices(words, k=6))

    turn = {"turn_id": "1", "query": "?", "turn_metrics": ["nlp:bleu", "nlp:rouge"]}
    data = [
        {
            "conversation_group_id": str(n),
            "turns": [turn | {"response": make_text(), "expected_response": [make_text()] * 2}],
        }
        for n in range(worker_jobs.MIN_CHECK_COUNT // 2)
    ]
    Path("data.json").write_text(json.dumps(data))
    return "run", "--eval-data", "data.json", "--json"


def test_worker_gives_same_results_and_files_as_one_process(large_run, monkeypatch):
    def read_files(directory):
        return {path.name: path.read_bytes() for path in Path(directory).glob("evaluation_*")}

    monkeypatch.setenv("EVAL_PIPELINE_LOG", "debug")
    with start_cli(*large_run) as process:
        stdout, stderr = process.communicate()
    assert "worker process" not in stderr
    with start_cli("export", "last", "--output-dir", "again") as process:
        process.communicate()
    assert len(read_files("eval_output")) == 3
    assert read_files("eval_output") == read_files("again")

    monkeypatch.setattr(metric_scheduler, "MAX_BATCH_CASES", 1)
    columns = ["case", "metric", "status", "score", "reason"]
    results = load(json.loads(stdout)["evaluation"]).results
    assert results[columns].equals(evaluate(eval_data="data.json").results[columns])
    assert set(results.status) == {"PASS", "FAIL"}


def test_export_failure_in_worker_is_reported(large_run):
    Path("eval_output").write_text("not a directory")
    with start_cli(*large_run, "--pass-threshold", "0") as process:
        stdout, stderr = process.communicate()
    assert (json.loads(stdout)["verdict"], process.returncode) == ("passed", 3)
    assert "eval_output" in stderr and "eval-pipeline export" in stderr


def test_batched_metric_cannot_be_async():
    async def score_samples(samples):
        return [1] * len(samples)

    with pytest.raises(ValueError, match="cannot be async"):
        metric("test:async", batched=True)(score_samples)
