"""A manifest whose cases are spooled is read like one that is parsed whole."""

import json

import pytest
import yaml

from eval_pipeline.formats import chunking
from eval_pipeline.formats.evalsuite import manifests
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.model import InputError

CRD_CASES = [{"name": f"c{n}", "input": "q", "maxLatencyMs": n} for n in range(7)]
SCHEMA_CASES = [case | {"regex": "a", "contains": [1.25, 7]} for case in CRD_CASES]
TURN = {"turn_id": "1", "query": "q", "turn_metrics": ["assert:answered"]}
CONVERSATIONS = [{"conversation_group_id": f"c{n}", "turns": [TURN]} for n in range(7)]


def load_outcome(path):
    inputs = Inputs(manifest=str(path), endpoint="http://127.0.0.1:1/v1", api="OpenAI", route="r")
    try:
        [suite] = load_suites(inputs)
    except InputError as error:
        return str(error)
    return list(suite.cases), suite.warnings, suite.compute_fingerprint()


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (CRD_CASES, None),
        (SCHEMA_CASES, None),
        (CONVERSATIONS, None),
        ({"metadata": {"description": "d"}, "conversations": CONVERSATIONS}, None),
        ([*CRD_CASES, CRD_CASES[0]], "is already the name"),
        ([*CRD_CASES, {"name": "x", "input": "q", "expectContain": []}], "unknown key"),
        ([*SCHEMA_CASES, {"name": "x", "input": "q", "regex": "("}], "row 8"),
        ([*CONVERSATIONS, CONVERSATIONS[0] | {"setup_script": "a.sh"}], "not allowed"),
        ([*CONVERSATIONS, {"conversation_group_id": "x"}], "is required"),
        ({"metadata": {"owner": 1}, "conversations": CONVERSATIONS}, "unknown key"),
    ],
)
def test_spooling_changes_no_case_or_error(tmp_path, monkeypatch, suffix, data, expected_error):
    path, text = tmp_path / f"cases{suffix}", json.dumps(data, indent=1).replace("1.25", "1.10")
    path.write_text(text if suffix == ".json" else yaml.safe_dump(json.loads(text)))
    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 3)
    expected = load_outcome(path)
    monkeypatch.setattr(manifests, "MAX_PARSED_BYTES", 0)
    assert load_outcome(path) == expected
    assert expected_error in expected if expected_error else len(expected[0]) == 7
    spooled = manifests.read_manifest(str(path)).data
    assert isinstance(spooled if type(data) is list else spooled["conversations"], SpooledList)
