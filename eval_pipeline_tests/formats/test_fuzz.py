"""Any file content either loads as a serializable suite or raises InputError."""

import contextlib
import copy
import datetime
import io
import json
import zipfile
from pathlib import Path

import msgspec
import pyarrow.parquet
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import InputError
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline_tests.formats.lightspeed.support import ROOT, dump_yaml
from eval_pipeline_tests.formats.table.support import write_file, write_workbook
from eval_pipeline_tests.support.suites import make_evalsuite_documents

URL = "https://agent.example.com/v1"  # never called
CASES = [
    {
        "name": "a",
        "input": "hi",
        "expectContains": ["x"],
        "expectNotContains": ["y"],
        "expectRefusal": True,
        "maxLatencyMs": 5,
        "maxCostUsd": "0.1",
    }
]
EXAMPLE = ROOT / "examples/lightspeed"
SYSTEM = yaml.safe_load((EXAMPLE / "system.yaml").read_bytes()) | {
    "agents": {"default": {"agent": ["a"], "repeat": 2}, "a": {"type": "http_api", "timeout": 9}},
    "llm_pool": {"models": {"j": {"provider": "openai", "parameters": {"temperature": 0}}}},
    "judge_panel": {"judges": ["j"], "enabled_metrics": ["nlp:bleu"]},
    "storage": [{"type": "file", "output_dir": "out"}],
    "logging": {"show_timestamps": True},
    "eval_pipeline": {"prices": {"m": {"input": 1, "output": 2}}, "max_cost": 5},
}
DATA = yaml.safe_load((EXAMPLE / "eval_data.yaml").read_bytes())
GATEWAY, FLEET, SUITE = make_evalsuite_documents(
    URL, CASES, schedule="@daily", annotations={"eval-pipeline/repeat": "2"}
)
AGENT = {"url": URL, "headers": {"A": "b"}, "body": {"q": "{{input}}"}, "reply": {"text": "a[0]"}}
PROJECT = {"suites": [{"files": ["cases.csv"], "agent": "json:dumps", "column": {"id": ""}}]}
DOCUMENTS = {
    "suite.yaml": ({"kind": "List", "items": [GATEWAY, FLEET, SUITE]}, {"files": ["suite.yaml"]}),
    "cases.json": (CASES, {"files": ["cases.json"]}),
    "tenant.json": (
        [{"conversation_group_id": "c", "turns": [{"turn_id": "t", "query": "q"}]}],
        {"files": ["tenant.json"], "system_config": "system.yaml"},
    ),
    "system.yaml": (SYSTEM, {"system_config": "system.yaml", "eval_data": "data.yaml"}),
    "data.yaml": (DATA, {"eval_data": "data.yaml"}),
    "agent.yaml": (AGENT, {"files": ["cases.csv"], "agent": "agent.yaml"}),
    "eval-pipeline.yaml": (PROJECT, {}),
}
EDGE_VALUES = [
    *(None, True, 0, -1, 1.5, 10**30, float("nan"), float("inf")),
    *("", " ", "x", "a:b", "\0", "é" * 300, "~nobody/x", "%(name)d", "${A}"),
    *([], [None], [[]], ["x"], [{}], {}, {"x": None}, {"": {}}),
]
edits = st.lists(
    st.tuples(
        st.integers(0, 10_000),
        st.binary(max_size=2) | st.sampled_from([*(bytes([b]) for b in b'",;\n[{<>&*-9'), b"e999"]),
    ),
    min_size=1,
    max_size=3,
)


def load_and_encode(**options):
    return msgspec.json.encode(load_suites(Inputs(no_agent_calls=True, **options)))


def iter_key_paths(tree, key_path=()):
    yield key_path
    if isinstance(tree, dict | list):
        for segment, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from iter_key_paths(item, (*key_path, segment))


def replace_value(tree, key_path, value):
    if not key_path:
        return value
    tree = copy.copy(tree)
    tree[key_path[0]] = replace_value(tree[key_path[0]], key_path[1:], value)
    return tree


def write_document(name, tree):
    return write_file(
        name, (json.dumps(tree) if name.endswith(".json") else dump_yaml(tree)).encode()
    )


def apply_edits(content, edits):
    for position, insert in edits:
        position %= len(content)
        content = content[:position] + insert + content[position + 1 :]
    return content


@pytest.fixture
def documents():
    write_file("cases.csv", "input,expected\na,b\n")
    for name, (tree, _) in DOCUMENTS.items():
        write_document(name, tree)


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encoding_and_line_endings_do_not_change_suite(documents, name, encoding):
    tree, options = DOCUMENTS[name]
    expected = load_and_encode(**options)
    text = json.dumps(tree, indent=1) if name.endswith(".json") else dump_yaml(tree)
    write_file(name, (text.replace("\n", "\r\n") + "  \r\n\r\n").encode(encoding))
    assert load_and_encode(**options) == expected


@pytest.mark.parametrize("name", DOCUMENTS)
@given(data=st.data())
def test_any_value_at_any_key_loads_or_raises_input_error(documents, name, data):
    tree, options = DOCUMENTS[name]
    key_path = data.draw(st.sampled_from(list(iter_key_paths(tree))))
    write_document(name, replace_value(tree, key_path, data.draw(st.sampled_from(EDGE_VALUES))))
    with contextlib.suppress(InputError):
        load_and_encode(**options)


@pytest.mark.parametrize("name", DOCUMENTS)
@given(edits=edits)
def test_mutated_document_loads_or_raises_input_error(documents, name, edits):
    tree, options = DOCUMENTS[name]
    write_file(name, apply_edits(Path(write_document(name, tree)).read_bytes(), edits))
    with contextlib.suppress(InputError):
        load_and_encode(**options)


@pytest.fixture
def tables():
    rows = [
        {"input": "a", "contains": ["x", "y"], "expected": 1.5, "conversation": "c", "turn": 1},
        {"input": "b", "contains": [], "expected": None, "conversation": "c", "turn": 2},
    ]
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet, store_schema=False)
    cells = [
        ["input", "expected"],
        ["a", 1.5],
        ["b", datetime.date(2024, 3, 1)],
        ["c", True],
        ["d"],
    ]
    return {
        "csv": b'input,forbidden,max_cost_usd,refusal\n"a, b","[""x""]",0.1,no\nc,d,,yes\n',
        "jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "parquet": parquet.getvalue(),
        "xlsx": Path(write_workbook(cells, lambda sheet: sheet.merge_cells("B4:B5"))).read_bytes(),
    }


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
@given(edits=edits)
def test_mutated_table_loads_or_raises_input_error(tables, suffix, edits):
    with contextlib.suppress(InputError):
        load_and_encode(files=[write_file(f"a.{suffix}", apply_edits(tables[suffix], edits))])


@given(edits=edits)
def test_mutated_worksheet_loads_or_raises_input_error(tables, edits):
    with (
        zipfile.ZipFile(io.BytesIO(tables["xlsx"])) as book,
        zipfile.ZipFile("a.xlsx", "w") as target,
    ):
        for part in book.namelist():
            content = book.read(part)
            target.writestr(part, apply_edits(content, edits) if "sheet1" in part else content)
    with contextlib.suppress(InputError):
        load_and_encode(files=["a.xlsx"])


def test_unmutated_fixtures_load(documents, tables):
    for _, options in DOCUMENTS.values():
        load_and_encode(**options)
    for suffix, content in tables.items():
        load_and_encode(files=[write_file(f"a.{suffix}", content)])
