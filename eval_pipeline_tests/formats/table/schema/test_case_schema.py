"""The case schema in EvalSuite manifests, and its published JSON Schema."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.table.schema.case_schema import FIELD_SCHEMAS
from eval_pipeline.formats.table.schema.columns import HEADERS_BY_FIELD
from eval_pipeline.model import InputError
from eval_pipeline_tests.support.cli import cli

ROOT = Path(__file__).parents[4]
URL = "http://127.0.0.1:1/v1"
JUDGE_CONFIG = "llm: {provider: openai, model: gpt-4o-mini}\n"
QUESTION = {"role": "user", "content": "q"}
CALL = {"name": "refund", "arguments": {"id": 7}}
EXTRA_CHECKS = {"input": "q", "extra_checks": [{"metric": "assert:is_json"}]}
CASES = [
    {
        "id": "text", "input": "q", "expected": ["a"], "contains": "a", "not_contains": ["b"],
        "refusal": False, "regex": "a+", "json_schema": {"type": "object"}, "number": 1.5,
        "tolerance": 0.1, "rubric": "Polite", "max_latency_ms": 5, "max_cost_usd": "0.1",
        "tag": ["t"], "required": True,
    },
    {
        "id": "tools", "turns": ["a", {"input": "b", "tools": ["refund"]}], "ordered": True,
        "expected_tool_calls": [CALL], "write_tools": ["refund"], "forbidden_tools": "delete",
        "tools": "refund", "max_tool_calls": 3, "expected_state": {"a": 1},
    },
    {"id": "history", "messages": [{"role": "system", "content": "s"}, QUESTION], "contains": "a"},
    {"id": "simulated", "goal": "g", "persona": "p", "max_turns": 2, "contains": "a"},
    {"id": "masked", "input": "q", "not_contains": "[masked]", "masked_fields": ["not_contains"]},
    {
        "conversation": "recorded", "turn": 1, "repeat": 0, "input": "q", "response": "a",
        "contexts": ["c"], "tool_calls": [CALL], "state": {}, "latency_ms": 1.5, "contains": "a",
    },
]  # fmt: skip


def matches_schema(name, document):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text())
    return jsonschema.Draft202012Validator(schema).is_valid(document)


def load_evalsuite(tmp_path, cases, system=None, inline=False):
    spec = {"platformRef": {"name": "p"}, "agentFleetRef": {"name": "f"}}
    spec |= {"cases": cases} if inline else {"casesFromManifest": "cases.json"}
    resource = {"apiVersion": "governance.nanohype.dev/v1alpha1", "kind": "EvalSuite"}
    resource |= {"metadata": {"name": "s"}, "spec": spec}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(resource))
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    (tmp_path / "system.yaml").write_text(system or "")
    inputs = Inputs(
        files=[str(tmp_path / "suite.yaml")],
        system_config=system and str(tmp_path / "system.yaml"),
        endpoint=URL,
        api="OpenAI",
        route="r",
    )
    return load_suites(inputs)[0]


def test_schema_examples_and_manual_cover_every_field():
    fields = {field for case in (*CASES, EXTRA_CHECKS) for field in case}
    assert FIELD_SCHEMAS.keys() == HEADERS_BY_FIELD.keys() == fields
    assert matches_schema("cases", [EXTRA_CHECKS])
    assert not matches_schema("manifest", [EXTRA_CHECKS])
    manual = (ROOT / "docs/cases.md").read_text()
    assert [field for field in HEADERS_BY_FIELD if f"`{field}`" not in manual] == []
    assert matches_schema("cases", CASES) and matches_schema("manifest", CASES)
    assert not matches_schema("manifest", [{"input": "q", "rubrik": "a"}])


def test_documented_cases_are_valid(tmp_path):
    blocks = re.findall(r"```(?:yaml|json)\n(.*?)```", (ROOT / "docs/cases.md").read_text(), re.S)
    assert len(blocks) == 3
    for document in map(yaml.safe_load, blocks):
        cases = document if isinstance(document, list) else [document]
        assert matches_schema("cases", document)
        assert len(load_evalsuite(tmp_path, cases).cases) == len(cases)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": None, "turns": []},
        {"input": None, "turns": [{"input": "a", "goal": "g"}]},
        {"input": {"a": 1}},
        {"messages": [{"role": "bot", "content": "a"}]},
        {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
        {"expected_tool_calls": [{"name": "a", "kwargs": {}}]},
        {"tools": "a", "tool_calls": [{"arguments": {}}]},
        {"max_tool_calls": -1},
        {"expected_state": {}},
        {"expected_state": {"a": 1}, "state": [1]},
        {"number": "many"},
        {"repeat": 1.5},
        {"required": "maybe"},
    ],
    ids=str,
)
def test_schema_and_reader_reject_the_same_values(fields):
    case = {"input": "q", "response": "a", "contains": "a"} | fields
    assert not matches_schema("cases", case)
    with pytest.raises(InputError, match=f"row 1, column '{list(fields)[-1]}'"):
        load_suites(Inputs(frame=[case]))


def test_manifest_gives_the_cases_of_a_table(tmp_path):
    suite = load_evalsuite(tmp_path, CASES, JUDGE_CONFIG)
    [table] = load_suites(Inputs(frame=CASES, agent=URL, judge=["openai/gpt-4o-mini"]))
    assert suite.cases == table.cases
    assert suite.panel.judges and suite.cases[-1].turns[0].supplied is None
    assert "fields not used: 'response'" in suite.warnings[0]


def test_crd_keys_keep_their_meaning_beside_schema_fields(tmp_path):
    crd_cases = [
        {"name": "a", "input": "q", "expectContains": ["x"], "expectRefusal": False},
        {"name": "b", "input": "q", "maxLatencyMs": 0, "maxCostUsd": "0"},
        {"name": "c", "input": "q"},
    ]
    mixed = load_evalsuite(tmp_path, [*crd_cases, {"name": "d", "input": "q", "regex": "a"}])
    assert mixed.cases[:3] == load_evalsuite(tmp_path, crd_cases).cases


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"verify_script": "a.sh"}, "[0] (a).verify_script: unknown key"),
        (EXTRA_CHECKS, "a manifest cannot have extra_checks"),
        ({"input": None, "turns": [EXTRA_CHECKS]}, "a manifest cannot have extra_checks"),
        ({"input": None, "turns": json.dumps([EXTRA_CHECKS])}, "cannot have extra_checks"),
        ({"messages": [IMAGE]}, "row 1, column 'messages': has an image"),
        ({"json_schema": {"$ref": URL}}, "row 1, column 'json_schema'"),
        ({"expected_state": {"a": {"$secret": "KEY"}}}, "cannot use the key $secret"),
        ({"rubric": "Polite"}, "row 1: the operator does not offer custom:rubric"),
        ({"contains": "a", "expectContains": ["b"]}, "is a second value for contains"),
    ],
)
def test_manifest_is_restricted(tmp_path, fields, message):
    system = JUDGE_CONFIG + "metrics_metadata: {turn_level: {'custom:answer_correctness': {}}}"
    with pytest.raises(InputError) as raised:
        load_evalsuite(tmp_path, [{"name": "a", "input": "q", "regex": "a"} | fields], system)
    assert message in str(raised.value)


def test_inline_case_cannot_have_a_field_that_the_cluster_prunes(tmp_path):
    with pytest.raises(InputError, match=r"\(a\).regex: is not in the EvalSuite CRD"):
        load_evalsuite(tmp_path, [{"name": "a", "input": "q", "regex": "a"}], inline=True)


def test_manifest_runs_on_a_route(tmp_path, server):
    cases = [
        {"name": "turns", "turns": ["a", "order 7"], "number": 7, "max_tool_calls": 0},
        {"name": "history", "messages": [{"role": "system", "content": "s"}, QUESTION]},
        {"name": "forged", "input": "q", "response": "a", "regex": "a", "required": True},
    ]
    load_evalsuite(tmp_path, cases)
    flags = "--endpoint", server.url, "--api", "OpenAI", "--route", "r", "--pass-threshold", "0.5"
    result = cli("run", tmp_path / "suite.yaml", *flags, "--store", tmp_path / "store", "--json")
    assert (result.json["verdict"], result.json["cases"]["passed"]) == ("failed", 2)
    assert sorted(len(request.body["messages"]) for request in server.requests) == [1, 1, 2, 3]
