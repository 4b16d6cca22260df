"""Lists of cases: JSON arrays, YAML lists and Python dictionaries."""

import json

import pytest
import yaml

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.model import InputError

CASES = [
    {"id": "007", "input": "no", "response": "1.10", "expected": ["1.10", "yes"], "tag": ["a"]},
    {"input": "Say é", "response": "é", "contains": ["é"], "refusal": False, "max_latency_ms": 5},
]


def load_file(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text)
    [suite] = load_suites(Inputs(files=[str(tmp_path / name)], **options))
    return suite


def test_every_container_gives_the_cases_of_jsonl(tmp_path):
    expected = load_file(tmp_path, "a.jsonl", "\n".join(map(json.dumps, CASES))).cases
    assert len(expected) == 2
    assert load_file(tmp_path, "a.json", json.dumps(CASES, indent=2)).cases == expected
    assert load_file(tmp_path, "a.yml", "# cases\n---\n" + yaml.safe_dump(CASES)).cases == expected
    assert load_suites(Inputs(frame=CASES))[0].cases == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"input": "no", "response": "x", "expected": 1.10, "contains": [1.50]}]'),
        ("a.yaml", "- {input: no, response: x, expected: 1.10, contains: [1.50]}"),
    ],
)
def test_scalars_keep_their_source_text(tmp_path, name, text):
    [turn] = load_file(tmp_path, name, text).cases[0].turns
    assert (turn.query, turn.expected.responses) == ("no", ("1.10",))
    assert turn.checks[0].options == {"values": ["1.50"]}


def test_manifest_is_a_table_only_with_an_agent(tmp_path):
    text = '[{"name": "greeting", "input": "Hi", "expectContains": ["Hello"]}]'
    manifest = load_file(tmp_path, "a.json", text, no_agent_calls=True)
    table = load_file(tmp_path, "a.json", text, agent="http://127.0.0.1:1/v1")
    assert manifest.cases == table.cases
    assert (manifest.notes, table.notes[0].endswith("as a JSON array: 1 row")) == ((), True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '[{"input": "q"}, 7]', "a.json: row 2: must be a mapping"),
        ("a.json", '[{"input": "q"},\n]', "a.json:1: not valid JSON: Illegal trailing comma"),
        ("a.json", "[]", "a.json: the table is empty"),
        ("a.yaml", "- input: q\n  input: r", "a.yaml:2: "),
        ("a.yaml", "- input: q\n- {input: r, refusal: 2}", "row 2, column 'refusal': must be yes"),
        ("a.yaml", "cases: []", "--agent takes a table"),
        ("a.yaml", "- {conversation_group_id: a, turns: []}", "goes in --eval-data"),
    ],
)
def test_invalid_list_is_located(tmp_path, name, text, message):
    with pytest.raises(InputError) as raised:
        load_file(tmp_path, name, text, agent="http://127.0.0.1:1/v1")
    assert message in str(raised.value)


def test_python_values_that_are_not_json_are_rejected():
    cyclic = {"input": "q"}
    cyclic["contains"] = [cyclic]
    with pytest.raises(InputError, match="the list: row 1: nested more than"):
        load_suites(Inputs(frame=[cyclic]))
    with pytest.raises(InputError, match="row 1, column 'expected': must be a JSON value"):
        load_suites(Inputs(frame=[{"input": "q", "response": "r", "expected": len}]))
