"""Install each tool and build its command for a workload. Peers get their fastest settings."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import CLI_PATH, write_yaml
from benchmarks.workloads import Json, Workload, make_evalsuite, make_system
from eval_pipeline_tests.support.programs import CACHE_DIRECTORY, install_environment

PROMPTFOO_VERSION, INSPECT_VERSION = "0.126.0", "0.3.299"
KEYWORDS, JUDGED = "custom:keywords_eval", "custom:answer_correctness"


@dataclass(frozen=True)
class Job:
    command: list[object]
    count_passed: Callable[[str], int]  # parses the command's output
    environment: dict[str, str] = field(default_factory=dict)


def make_pipeline_job(
    workload: Workload, data: list[Json], server_url: str, directory: Path, *flags: object
) -> Job:
    if workload.metrics == (KEYWORDS,):
        inputs = [write_yaml(directory / "suite.yaml", *make_evalsuite(data, server_url))]
    else:
        system = write_yaml(directory / "system.yaml", make_system(workload, server_url))
        inputs = [
            "--system-config",
            system,
            "--eval-data",
            write_yaml(directory / "data.yaml", data),
        ]

    def count_passed(output: str) -> int:
        [line] = [line for line in output.splitlines() if line.startswith('{"evaluation"')]
        cases = json.loads(line)["cases"]
        assert not cases["unknown"], output
        return int(cases["passed"])

    return Job([CLI_PATH, "run", *inputs, "--json", *flags], count_passed)


def make_promptfoo_job(
    workload: Workload, data: list[Json], server_url: str, directory: Path
) -> Job | None:
    if workload.turns > 1:
        return None
    node, install_directory = (
        install_environment("node", "nodejs 24.*"),
        CACHE_DIRECTORY / f"promptfoo-{PROMPTFOO_VERSION}",
    )
    path = {"PATH": f"{node}{os.pathsep}{os.environ['PATH']}"}
    program = install_directory / "node_modules/.bin/promptfoo"
    if not program.exists():
        install = [
            node / "npm",
            "install",
            "--silent",
            "--prefix",
            install_directory,
            f"promptfoo@{PROMPTFOO_VERSION}",
        ]
        subprocess.run(install, check=True, env=os.environ | path)

    def make_provider(name: str) -> Json:
        return {"id": f"openai:chat:{name}", "config": {"apiBaseUrl": f"{server_url}/v1"}}

    def make_test(turn: Json) -> Json:
        reference = turn["expected_response"]
        assertions = {
            KEYWORDS: {"type": "icontains-all", "value": turn["expected_keywords"][0]},
            JUDGED: {"type": "llm-rubric", "value": f"Agrees with: {reference}"},
            "nlp:rouge": {"type": "rouge-n", "value": reference, "threshold": 0.5},
            "nlp:bleu": {"type": "bleu", "value": reference, "threshold": 0.4},
        }
        text = turn["query"] if workload.live else turn["response"]
        return {"vars": {"text": text}, "assert": [assertions[id] for id in workload.metrics]}

    config = {
        "prompts": ["{{text}}"],
        "providers": [make_provider("agent") if workload.live else "echo"],
        "defaultTest": {"options": {"provider": make_provider("judge-1")}},
        "tests": [make_test(conversation["turns"][0]) for conversation in data],
    }
    (directory / "promptfoo.json").write_text(json.dumps(config))
    disabled_features = (
        "TELEMETRY UPDATE SHARING REMOTE_GENERATION SHARE_WARNING DEBUG_LOG ERROR_LOG"
    )
    environment = {f"PROMPTFOO_DISABLE_{name}": "1" for name in disabled_features.split()}
    # promptfoo sends an event about the opt-out itself; the proxy keeps it on this machine.
    environment |= {"HTTP_PROXY": server_url, "HTTPS_PROXY": server_url, "NO_PROXY": "127.0.0.1"}
    environment |= path | {"PROMPTFOO_CONFIG_DIR": str(directory / "promptfoo"), "NO_COLOR": "1"}
    flags = ["--no-cache", "--no-write", "--no-table", "--no-progress-bar"]
    command = [program, "eval", "-c", "promptfoo.json", *flags, "-j", workload.concurrency]
    return Job(command, lambda output: _parse_count(r"([\d,]+) passed", output), environment)


_INSPECT_TASK = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import json_dataset
from inspect_ai.scorer import Score, accuracy, model_graded_qa, scorer

@scorer(metrics=[accuracy()])
def keywords():
    async def score(state, target):
        return Score(value="C" if all(k in state.output.completion for k in target) else "I")
    return score

judged = sys.argv[1] == "judged"
scoring = model_graded_qa(model="openai-api/stub/judge-1") if judged else keywords()
[log] = eval(
    Task(json_dataset("inspect.json"), scorer=scoring), model="openai-api/stub/agent",
    max_connections=int(sys.argv[2]), log_realtime=False, display="none",
)
print(round(log.results.scores[0].metrics["accuracy"].value * log.results.total_samples), "passed")
"""


def make_inspect_job(
    workload: Workload, data: list[Json], server_url: str, directory: Path
) -> Job | None:
    if workload.turns > 1 or not workload.live:
        return None
    install_directory, uv = (
        CACHE_DIRECTORY / f"inspect-{INSPECT_VERSION}",
        Path(sys.executable).with_name("uv"),
    )
    python = install_directory / "bin/python"
    if not (install_directory / "bin/inspect").exists():
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", install_directory], check=True
        )
        install = [uv, "pip", "install", "-q", "--compile-bytecode", "--python", python]
        subprocess.run([*install, f"inspect-ai=={INSPECT_VERSION}", "openai"], check=True)
    judged = JUDGED in workload.metrics
    samples = [
        {
            "input": turn["query"],
            "target": turn["expected_response"] if judged else turn["expected_keywords"][0],
        }
        for turn in (conversation["turns"][0] for conversation in data)
    ]
    (directory / "inspect.json").write_text(json.dumps(samples))
    (directory / "task.py").write_text(_INSPECT_TASK)
    command = [python, "task.py", "judged" if judged else "keywords", workload.concurrency]
    environment = {"STUB_BASE_URL": f"{server_url}/v1", "STUB_API_KEY": "unused"}
    return Job(command, lambda output: _parse_count(r"(\d+) passed", output), environment)


def _parse_count(pattern: str, output: str) -> int:
    matches = re.findall(pattern, output)
    assert matches, output[-2000:]
    return int(matches[-1].replace(",", ""))
