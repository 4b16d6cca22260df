import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from eval_pipeline.agents.registry import _BUILT_IN as DRIVERS
from eval_pipeline.metrics.registry import _BUILT_IN as METRICS
from eval_pipeline_tests.support.cli import start_cli
from eval_pipeline_tests.support.judge import make_judge_handler

ROOT = Path(__file__).parents[1]
FILES = "--system-config", "system.yaml", "--eval-data", "eval_data.yaml"


def run_subprocess(*arguments, **options):
    """Run the CLI in a subprocess, so that plugin registrations do not leak between tests."""
    process = start_cli("run", *FILES, "--json", *arguments, **options)
    out, err = process.communicate()
    rows = pq.read_table(json.loads(out)["results"]).to_pylist() if out else []
    return process.returncode, [(row["metric"], row["score"]) for row in rows], err


@pytest.fixture
def example():
    shutil.copytree(ROOT / "examples" / "extending", ".", dirs_exist_ok=True)


def test_a_plugin_file_adds_a_metric_and_a_driver(example):
    code, scores, err = run_subprocess("--plugin", "plugin.py")
    assert (code, scores) == (0, [("acme:brevity", 1), ("custom:keywords_eval", 1)] * 2), err


def test_plugin_validator_runs_at_load(example):
    system = Path("system.yaml")
    system.write_text(system.read_text().replace("max_words: 12", "max_words: few"))
    code, _, err = run_subprocess("--plugin", "plugin.py")
    assert code == 2
    assert "`max_words` must be a whole number" in err


def test_an_installed_package_adds_a_metric_and_a_driver(example, tmp_path, monkeypatch):
    monkeypatch.chdir("acme-evals")
    code, _, err = run_subprocess()
    assert code == 2
    assert "'command'" in err
    site = tmp_path / "site"
    offline = "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, "."]
    subprocess.run(install, check=True)
    shutil.rmtree("acme_evals")
    code, scores, err = run_subprocess(env=os.environ | {"PYTHONPATH": str(site)})
    assert (code, scores) == (0, [("acme:json", 1)]), err


def test_the_code_in_the_manual_works(server):
    manual = (ROOT / "docs" / "extending.md").read_text()
    Path("manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)))
    system = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    system["agents"]["desk"]["api_base"] = server.url
    system["llm_pool"] = {"models": {"j": {"provider": "openai", "api_base": server.url}}}
    metrics = {id: {"default": True} for id in ("acme:cites", "acme:polite")}
    system["metrics_metadata"] = {"turn_level": metrics}
    cases = [{"conversation_group_id": "c", "turns": [{"turn_id": "t", "query": "Refund?"}]}]
    Path("system.yaml").write_text(yaml.safe_dump(system))
    Path("eval_data.yaml").write_text(yaml.safe_dump(cases))
    answer = {"text": "Yes: refunds take a week.", "sources": ["refunds take a week", "other"]}
    server.handler = make_judge_handler(0.9, fallback=lambda request: answer)
    code, scores, err = run_subprocess(
        "--plugin", "manual.py", env=os.environ | {"OPENAI_API_KEY": "none"}
    )
    assert (code, scores) == (0, [("acme:cites", 0.5), ("acme:polite", 0.9)]), err
    assert (server.requests[0].path, server.requests[0].body["queue"]) == ("/ask", "billing")


def test_the_manual_lists_every_metric_and_driver():
    metrics, agents = ((ROOT / "docs" / page).read_text() for page in ("metrics.md", "agents.md"))
    ids = [id for ids in METRICS.values() for id in ids.split() if "*" not in id]
    assert [id for id in ids if f"`{id}`" not in metrics] == []
    assert [name for names in DRIVERS.values() for name in names if f"`{name}`" not in agents] == []
