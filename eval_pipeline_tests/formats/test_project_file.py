from pathlib import Path

import pytest

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.project import build_project_entries, build_project_entry, read_project
from eval_pipeline.model import InputError


def read_inputs(text):
    Path("evals").mkdir(exist_ok=True)
    Path("evals/eval-pipeline.yaml").write_text(text)
    return [entry.build_inputs() for entry in read_project(Path("evals/eval-pipeline.yaml"))]


def test_paths_are_relative_to_the_file_and_scalars_keep_their_text(tmp_path):
    table, pair = read_inputs("""
suites:
  - files: cases.csv
    agent: agent.py:answer
    plugin: [mine.py, my.module]
    column: {input: 2024}
    name: 007
    pass_threshold: 0.90
    repeat: 3
    stop_early: yes
  - eval_data: /data/eval.yaml
    system_config: ../system.yaml
    conv_ids: [010, no]
    schedule:
""")
    directory = tmp_path / "evals"
    assert (table.files, table.agent) == (
        (f"{directory}/cases.csv",),
        f"{directory}/agent.py:answer",
    )
    assert table.plugin == (f"{directory}/mine.py", "my.module")
    assert (table.name, table.pass_threshold, table.column) == ("007", "0.90", {"input": "2024"})
    assert (table.repeat, table.stop_early) == (3, True)
    assert (pair.eval_data, pair.system_config) == (
        "/data/eval.yaml",
        f"{directory}/../system.yaml",
    )
    assert (pair.conv_ids, pair.schedule) == (["010", "no"], None)


@pytest.mark.parametrize("agent", ["http://127.0.0.1:9/v1/agent.json", "my.module:answer"])
def test_agent_url_or_module_is_not_resolved_as_a_path(agent):
    assert read_inputs(f"suites: [{{files: a.csv, agent: '{agent}'}}]")[0].agent == agent


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("suite: []", "did you mean 'suites'"),
        ("suites: []", "suites: is empty"),
        ("suites:\n- name: a", r":2: suites\[0\]: needs files"),
        ("suites:\n- files: a\n  eval-data: b", ":3: .*did you mean 'eval_data'"),
        ("suites:\n- files: a\n  repeat: often", ":3: .*repeat: must be a whole number"),
        ("suites:\n- files: a\n  no_agent_calls: true", "unknown key"),
    ],
)
def test_error_names_its_location(text, message):
    with pytest.raises(InputError, match=message):
        read_inputs(text)


def test_flags_and_python_values_give_the_same_inputs(tmp_path):
    flags = build_project_entry(
        Inputs(files=["a.csv"], judge=["x/y"], timeout=2.5, pass_threshold="0.5")
    )
    keys = {"files": Path("a.csv"), "judge": "x/y", "timeout": 2.5, "pass_threshold": 0.5}
    [written] = build_project_entries([keys], tmp_path)
    assert written.build_inputs() == flags.build_inputs()
    assert flags.build_inputs().files == (f"{tmp_path}/a.csv",)
