import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from eval_pipeline import evaluate
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.project import read_project
from eval_pipeline_tests.formats.table.support import load_table_suite, write_file
from eval_pipeline_tests.support.cli import cli

ROOT = Path(__file__).parents[2]


def test_the_starter_project_passes_in_ci_and_loads_as_a_scheduled_suite(monkeypatch):
    assert cli("init", "new project").code == 0
    monkeypatch.chdir("new project")
    workflow = yaml.safe_load(Path(".github/workflows/eval.yaml").read_text())
    steps = [step.get("run", "") for step in workflow["jobs"]["evaluate"]["steps"]]
    [command] = [step for step in steps if step.startswith("eval-pipeline")]
    command, baseline_flag = command.split(" ${BASELINE:+")
    assert baseline_flag == '--baseline "$BASELINE"}'
    first_id = cli(*shlex.split(command)[1:], "--json").json["evaluation"]
    shutil.move("reports", "artifact")
    result = cli(*shlex.split(command)[1:], "--baseline", "artifact", "--json")
    assert result.json["baseline"]["baseline"] == first_id
    assert (result.code, result.json["score"], result.err) == (0, 1, "")

    [entry] = read_project(Path("eval-pipeline.yaml"))
    [suite] = load_suites(entry.build_inputs())
    assert (suite.name, suite.schedule) == (result.json["suite"], "0 6 * * *")
    assert not evaluate("cases.csv", agent=lambda question, history: "Hello")


GH_STUB = """gh() {
  case "$1 $2" in
    "run list") [ "$RUN_ID" != error ] && echo "$RUN_ID" ;;
    "run download") mkdir "$7" ;;
    *) echo "$ARTIFACT_ID" ;;
  esac
}
"""


@pytest.mark.parametrize(
    ("run_id", "artifact_id", "expected_files"),
    [
        ("7", "8", ["baseline", "env"]),
        ("", "", ["summary"]),
        ("7", "", ["summary"]),
        ("error", "", []),
    ],
)
def test_workflow_has_no_baseline_only_if_no_artifact_exists(run_id, artifact_id, expected_files):
    cli("init")
    workflow = yaml.safe_load(Path(".github/workflows/eval.yaml").read_text())
    [script] = [
        s["run"] for s in workflow["jobs"]["evaluate"]["steps"] if "gh " in s.get("run", "")
    ]
    os.mkdir("runner")
    environment = {
        "PATH": os.defpath,
        "RUN_ID": run_id,
        "ARTIFACT_ID": artifact_id,
        "RUNNER_TEMP": "runner",
        "GITHUB_ENV": "runner/env",
        "GITHUB_STEP_SUMMARY": "runner/summary",
    }
    process = subprocess.run(["bash", "-ec", GH_STUB + script], env=environment)
    assert process.returncode == (run_id == "error")
    assert sorted(os.listdir("runner")) == expected_files


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["eval-pipeline.yaml", "other.yaml"], "a project file is run by itself"),
        (["loop/eval-pipeline.yaml"], "a project file is run by itself"),
        (["--pass-threshold", ""], "--pass-threshold is empty"),
    ],
)
def test_project_file_with_conflicting_arguments_exits_2(arguments, expected_error):
    cli("init")
    write_file("loop/eval-pipeline.yaml", "suites: [{files: eval-pipeline.yaml}]")
    result = cli("validate", *arguments)
    assert result.code == 2 and expected_error in result.err


def test_init_overwrites_nothing():
    write_file("agent.py", "mine")
    write_file("other/.gitignore", "mine")
    result = cli("init")
    assert result.code == 2 and "agent.py exists" in result.err
    assert sorted(os.listdir()) == ["agent.py", "other"]
    assert cli("init", "agent.py").code == 2
    assert cli("init", "other").code == 0
    assert Path("agent.py").read_text() == Path("other/.gitignore").read_text() == "mine"


@pytest.mark.parametrize("page", ["README.md", "docs/tables.md"])
def test_quickstart_command_writes_a_report(page):
    shutil.copytree(ROOT / "examples/sheet", "examples/sheet")
    text = (ROOT / page).read_text()
    command = re.search(r"^eval-pipeline (run examples/sheet.*)", text, re.MULTILINE)[1]
    report_path = re.search(r'^python -m webbrowser "file://\$PWD/(.*)"', text, re.MULTILINE)[1]
    assert cli(*shlex.split(command)).code == 0
    assert "What is the capital of France?" in Path(report_path).read_text()
    assert len(Path("examples/sheet/agent.py").read_text().splitlines()) <= 10


def test_the_manuals_http_agent_and_python_example_work():
    blocks = {}
    for language, page in ("yaml", "agents.md"), ("python", "function-agents.md"):
        text = (ROOT / "docs" / page).read_text()
        blocks[language] = re.search(rf"```{language}\n(.*?)```", text, re.S)[1]
    cases = write_file("cases.csv", "input,expected\na,b")
    [agent] = load_table_suite(cases, agent=write_file("bot.yaml", blocks["yaml"])).agents
    assert agent.endpoint.credentials[0].env == "BOT_TOKEN"
    exec(blocks["python"], names := {})
    assert names["result"].score == 1
