import json
import re

import jsonschema
import pytest
import yaml

from eval_pipeline.formats.lightspeed.schemas import generate_schemas
from eval_pipeline_tests.formats.lightspeed.support import (
    ROOT,
    load_lightspeed_suite,
    make_conversation,
    make_http_agent,
    make_turn,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases

SYSTEM, DATA = (ROOT / "examples/lightspeed" / name for name in ("system.yaml", "eval_data.yaml"))


def matches_schema(name, document):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text())
    return jsonschema.Draft202012Validator(schema).is_valid(document)


def test_example_passes_without_api_key():
    result = cli("run", "--system-config", SYSTEM, "--eval-data", DATA, "--json")
    assert (result.code, result.json["cases"]["passed"], "warning" in result.err) == (0, 3, False)


def test_documented_configs_are_valid():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/lightspeed.md").read_text(), re.DOTALL)
    systems = [block for block in blocks if block.startswith("# system.yaml")]
    assert systems
    for system in systems:
        assert load_lightspeed_suite(
            system, [make_conversation("c", make_turn(turn_metrics=["assert:answered"]))]
        ).agents
        assert matches_schema("system-config", yaml.safe_load(system))


def test_published_schemas_are_current():
    """Regenerate with `python -m eval_pipeline.formats.lightspeed.schemas schemas`."""
    assert {p.name: p.read_text() for p in (ROOT / "schemas").glob("*.json")} == generate_schemas()


def test_schemas_accept_examples():
    assert matches_schema("system-config", yaml.safe_load(SYSTEM.read_text()))
    assert matches_schema("eval-data", yaml.safe_load(DATA.read_text()))
    assert matches_schema("manifest", make_echo_cases(2, maxLatencyMs=5, maxCostUsd="0.01"))
    tenant_turn = {"turn_id": "1", "query": "q", "expected_response": "r"}
    assert matches_schema("manifest", [make_conversation("c", tenant_turn)])


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("system-config", {"core": {"max_thread": 1}}),
        ("system-config", {"agents": {"a": make_http_agent(endpoint_typ="query")}}),
        ("system-config", {"storage": [{"type": "sqlite"}]}),
        ("system-config", {"metrics_metadata": {"turn_level": {"a:b": {"threshold": 2}}}}),
        ("eval-data", [make_conversation("c", make_turn(expected_keywords=["flat"]))]),
        ("manifest", [make_conversation("c", make_turn(response="my own"))]),
    ],
)
def test_schemas_reject_invalid_documents(name, document):
    assert not matches_schema(name, document)
