"""Streamed and chunked reading gives the same suites and errors as reading a whole file."""

import contextlib
import csv
import json
import os
import resource
import stat
import tempfile
from pathlib import Path

import msgspec
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.analysis.cost_estimate import estimate_cost
from eval_pipeline.formats import chunking, input_file, json_stream, list_stream, spool
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.table.readers import text_file
from eval_pipeline.model import InputError, StoreError
from eval_pipeline.model.chunked_cases import ChunkedCases
from eval_pipeline.model.suite import compute_digest
from eval_pipeline_tests.formats.lightspeed.support import (
    dump_yaml,
    make_conversation,
    make_http_agent,
    make_turn,
)
from eval_pipeline_tests.formats.table.support import write_file


@contextlib.contextmanager
def force_streaming():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_file, "MAX_BUFFERED_FILE_BYTES", 0)
        patch.setattr(spool, "MAX_BUFFERED_BYTES", 100)
        patch.setattr(chunking, "MAX_CHUNK_TRIALS", 2)
        patch.setattr(list_stream, "MAX_BATCH_ITEMS", 2)
        patch.setattr(json_stream, "BLOCK_BYTES", 7)
        patch.setattr(text_file, "_BLOCK_BYTES", 7)
        yield


def describe_load(**options):
    """Return the error messages, or the suite and everything that is derived from its cases."""
    try:
        [suite] = load_suites(Inputs(**options))
    except InputError as error:
        return error.problems
    return {
        "suite": msgspec.json.encode(msgspec.structs.replace(suite, cases=tuple(suite.cases))),
        "fingerprint": suite.compute_fingerprint(),
        "summary": suite.summary,
        "trial_count": suite.count_trials(),
        "agents": suite.get_agents_in_use(),
        "estimate": estimate_cost(suite),
    }


def assert_same_when_streamed(**options):
    expected = describe_load(**options)
    with force_streaming():
        assert describe_load(**options) == expected
    return expected


def write_table(suffix, rows):
    name = f"cases.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name, row_group_size=3)
    elif suffix == "jsonl":
        write_file(name, "\n".join(map(json.dumps, rows)).encode())
    else:
        with open(name, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if suffix == "tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return name


TABLE_ROWS = st.fixed_dictionaries(
    {
        "input": st.sampled_from(["q", 'é, "b"\n😀', "say secret"]),
        "conversation": st.sampled_from(["", "", "a", "b"]),
        "expected": st.sampled_from(["", "x"]),
        "not_contains": st.sampled_from(["", "secret"]),
        "response": st.sampled_from(["", "x"]),
    }
)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(rows=st.lists(TABLE_ROWS, min_size=1, max_size=9), repeat=st.sampled_from([None, 2]))
def test_streamed_table_equals_buffered_table(suffix, rows, repeat):
    assert_same_when_streamed(files=[write_table(suffix, rows)], repeat=repeat)


def test_distant_rows_form_one_conversation():
    rows = [
        f"q{n},x,x,{'c' if n in (0, 50, 99) else ''},{100 - n if n in (0, 50, 99) else ''}"
        for n in range(100)
    ]
    write_file("a.csv", "\n".join(["input,expected,response,conversation,turn", *rows]))
    with force_streaming():
        [suite] = load_suites(Inputs(files=["a.csv"]))
    assert isinstance(suite.cases, ChunkedCases) and suite.chunk_count == 49
    assert [turn.query for turn in suite.cases[0].turns] == ["q99", "q50", "q0"]
    assert (len(suite.cases), suite.cases[-1].id) == (98, "q98")


def test_fingerprint_of_stored_chunks_equals_digest_of_whole_suite():
    write_table("csv", [{"input": f"q{n}", "expected": "x", "response": "x"} for n in range(5)])
    with force_streaming():
        [suite] = load_suites(Inputs(files=["cases.csv"]))
    cases = ChunkedCases(suite.chunk_summaries, suite.cases.read_chunk)
    expected = compute_digest([tuple(cases), suite.agents, suite.panel, suite.threshold, 1, {}])
    assert msgspec.structs.replace(suite, cases=cases).compute_fingerprint() == expected


SYSTEM = {"agents": {"default": {"agent": "a"}, "a": make_http_agent(), "b": make_http_agent()}}
SHARED_METRICS = ["custom:keywords_eval"]
CONVERSATIONS = [
    make_conversation("c0", make_turn(turn_metrics=SHARED_METRICS, query="é😀")),
    make_conversation("c1", skip=True),
    make_conversation("c2", agent=["b"], agent_config={"timeout": 9}),
    make_conversation("c3", make_turn(turn_metrics=[])),
    make_conversation("c4", make_turn(turn_metrics=SHARED_METRICS), tag="x"),
]
INVALID_CONVERSATIONS = {
    "none": make_conversation("c5"),
    "unknown key": make_conversation("c5", make_turn(qeury="x")),
    "duplicate id": make_conversation("c0"),
    "missing field": make_conversation(
        "c5", make_turn(expected_keywords=None, turn_metrics=SHARED_METRICS)
    ),
    "unknown agent": make_conversation("c5", agent=["z"]),
    "agent setting": make_conversation("c5", agent_config={"timeout": "soon"}),
}


def dump_dataset(suffix, data):
    return json.dumps(data, indent=1, ensure_ascii=False) if suffix == "json" else dump_yaml(data)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
@pytest.mark.parametrize("metadata", [None, {"description": "d"}, {"descriptoin": "d"}])
@pytest.mark.parametrize("fault", INVALID_CONVERSATIONS)
def test_streamed_dataset_equals_buffered_dataset(suffix, metadata, fault):
    data = [*CONVERSATIONS, INVALID_CONVERSATIONS[fault], *(make_conversation(id) for id in "xyz")]
    text = dump_dataset(suffix, {"conversations": data, "metadata": metadata} if metadata else data)
    result = assert_same_when_streamed(
        eval_data=write_file(f"data.{suffix}", text.encode()),
        system_config=write_file("system.yaml", dump_yaml(SYSTEM)),
    )
    assert suffix == "json" or "*id001" in text
    assert isinstance(result, dict) == (fault == "none" and "descriptoin" not in text)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    has_metadata=st.booleans(),
    offset=st.integers(0, 3000),
    deleted_length=st.sampled_from([0, 1, 9, 3000]),
    inserted=st.sampled_from([*(bytes([c]) for c in b'[]{},:"\n\t*1'), b"", b"\n---\n"]),
)
def test_corrupt_dataset_has_same_errors_when_streamed(
    suffix, has_metadata, offset, deleted_length, inserted
):
    data = {"metadata": {}, "conversations": CONVERSATIONS} if has_metadata else CONVERSATIONS
    content = dump_dataset(suffix, data).replace("é😀", "e").encode()
    offset %= len(content)
    content = content[:offset] + inserted + content[offset + deleted_length :]
    assert_same_when_streamed(eval_data=write_file(f"data.{suffix}", content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"input,expected\nq,a\nq,\xe9\n"),
        ("a.jsonl", b'{"input": "q"}\n\n{"input": "\xe9"}'),
        ("a.json", b'[{},\n{},\n"\xe9"]'),
        ("a.yaml", b"- {}\n- {}\n- \xe9 x\n"),
    ],
)
def test_invalid_utf8_is_located(name, content):
    write_file(name, content)
    options = {"files": [name]} if name in ("a.csv", "a.jsonl") else {"eval_data": name}
    [message] = assert_same_when_streamed(**options)
    assert message.startswith(f"{name}:3: ") and "UTF-8" in message


def test_file_modified_between_passes_is_rejected():
    with force_streaming():
        file = text_file.TextFile(write_file("a.csv", "input\nq\n"))
    write_file("a.csv", "input\nq\nr\n")
    with pytest.raises(InputError, match="changed while it was being read"), file.open_text():
        pass


def test_spool_file_is_private_and_unlinked(monkeypatch):
    Path("spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("spool"))
    blocks = spool.Spool()
    blocks.append_block(bytes(spool.MAX_BUFFERED_BYTES + 1))
    status = os.fstat(blocks._file.fileno())
    assert (stat.S_IMODE(status.st_mode), status.st_nlink, os.listdir("spool")) == (0o600, 0, [])


def test_spool_write_failure_names_the_directory():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (spool.MAX_BUFFERED_BYTES, limits[1]))
    try:
        with pytest.raises(StoreError, match=r"temporary file in /.*free disk space"):
            spool.Spool().append_block(bytes(spool.MAX_BUFFERED_BYTES + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
