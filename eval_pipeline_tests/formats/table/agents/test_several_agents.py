"""Several agents in one evaluation of a table."""

from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.formats.agent_specs import parse_agent_specs
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.project import build_project_entry
from eval_pipeline_tests.support.cli import cli

CASES = "input,contains\nhello,hello\nbye,bye\n"


@pytest.fixture(autouse=True)
def write_files(isolated_directory_and_environment):
    Path("team").mkdir()
    Path("team/cases.csv").write_text(CASES)
    Path("team/agent.py").write_text("def answer(question):\n    return 'hello'\n")


def test_flags_mix_kinds_of_agent_and_every_agent_must_pass(server):
    agents = "--agent", f"chat={server.url}", "--agent", "old=team/agent.py:answer"
    result = cli("run", "team/cases.csv", *agents, "--model", "m", "--json")
    assert result.code == 1 and result.json["agents"] == {"chat": 1, "old": 0.5}
    assert [request.body["model"] for request in server.requests] == ["m", "m"]
    assert cli("rescore", "last", "team/cases.csv", *agents, "--model", "m").code == 1
    assert len(server.requests) == 2


def test_evaluate_takes_a_mapping_of_callables():
    evaluated = evaluate("team/cases.csv", agent={"new": lambda q: q, "old": lambda q: "no"})
    assert {a.agent: a.score for a in evaluated.details.agents} == {"new": 1, "old": 0}


@pytest.mark.parametrize(
    "value",
    ["{a: 'agent.py:answer', b: 'agent.py:answer'}", "['b=agent.py:answer', 'a=agent.py:answer']"],
)
def test_project_file_resolves_each_path(value):
    Path("team/eval-pipeline.yaml").write_text(f"suites:\n- files: cases.csv\n  agent: {value}\n")
    [suite] = load_suites(Inputs(files=["team/eval-pipeline.yaml"]))
    assert suite.name == "team-cases-a-b"
    expected = f"{Path.cwd()}/team/agent.py:answer"
    assert [agent.settings["function"] for agent in suite.agents] == [expected] * 2


def test_flags_survive_conversion_to_a_project_entry():
    entry = build_project_entry(Inputs(files=["a.csv"], agent=["a=x.py:f", "http://h/?b=c.json"]))
    specs = parse_agent_specs(entry.build_inputs().agent)
    assert specs == [("a", f"{Path.cwd()}/x.py:f"), (None, "http://h/?b=c.json")]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["team/agent.py:answer"] * 2, "2 agents are named 'answer'"),
        (["a=team/agent.py:answer", "a=http://127.0.0.1:1"], "2 agents are named 'a'"),
        (["a=team/agent.py:answer", "b="], "--agent must be"),
    ],
)
def test_invalid_agents_exit_2(specs, message):
    result = cli("run", "team/cases.csv", *(f"--agent={spec}" for spec in specs))
    assert result.code == 2 and message in result.err


def test_one_key_is_never_sent_to_several_hosts(server, monkeypatch):
    monkeypatch.setenv("EVAL_PIPELINE_API_KEY", "default-key-1234")
    monkeypatch.setenv("A_KEY", "key-of-a-1234")
    other_url = server.url.replace("127.0.0.1", "localhost")
    run = "run", "team/cases.csv", "--agent", f"a={server.url}", "--agent", f"b={other_url}"
    for flags in (), ("--api-key-env", "A_KEY"):
        result = cli(*run, *flags)
        assert result.code == 2 and "--api-key-env NAME=VARIABLE" in result.err
    assert not server.requests
    named = "--model", "a=m1", "--model", "b=m2", "--api", "b=Anthropic"
    assert cli(*run, "--api-key-env", "a=A_KEY", *named).code == 0
    sent = {(r.path, r.body["model"], r.headers.get("authorization")) for r in server.requests}
    assert sent == {
        ("/chat/completions", "m1", "Bearer key-of-a-1234"),
        ("/v1/messages", "m2", None),
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["c=m"], "no --agent NAME=URL has the name 'c'"),
        (["a=m", "a=n"], "more than one value"),
        (["a=m", "n"], "given more than once"),
    ],
)
def test_invalid_named_values_exit_2(server, values, message):
    flags = (f"--model={value}" for value in values)
    result = cli("run", "team/cases.csv", "--agent", f"a={server.url}", *flags)
    assert result.code == 2 and message in result.err
