"""A store that format version 1 wrote. Every later release must open it, whole.

Never regenerate `data/store-v1`: it represents what users have on disk.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate, load, rescore
from eval_pipeline.model import Failure, Reply, ToolCall, Transcript, Trial
from eval_pipeline.store import Store
from eval_pipeline.store.journal import Journal
from eval_pipeline.store.object_store import LocalObjectStore
from eval_pipeline.store.score_cache import ScoreCache
from eval_pipeline_tests.support.cli import cli


@pytest.fixture
def store():
    shutil.copytree(Path(__file__).parents[1] / "data/store-v1", ".eval-pipeline")
    return Store()


def contains_all_values(decoded, stored):
    """Return whether `decoded` contains every value of the `stored` JSON."""
    if isinstance(stored, dict):
        return all(
            key in decoded and contains_all_values(decoded[key], value)
            for key, value in stored.items()
        )
    if isinstance(stored, list):
        return len(decoded) == len(stored) and all(
            map(contains_all_values, decoded, stored, strict=False)
        )
    return decoded == stored


def test_decoding_preserves_every_stored_value(store):
    for record in store.iter_records(store.list_ids()):
        directory = Path(store.files.locate(record.prefix))
        parts = {"suite.json": record.suite}
        if record.verdict:
            parts |= {"results.json": record.get_chunk(0).results, "verdict.json": record.verdict}
        pairs = [(value, (directory / name).read_bytes()) for name, value in parts.items()]
        lines = b"".join(path.read_bytes() for path in sorted((directory / "work").iterdir()))
        pairs += zip(record.get_chunk(0).work_log.journal.read(), lines.splitlines(), strict=True)
        for value, content in pairs:
            assert contains_all_values(
                msgspec.json.decode(msgspec.json.encode(value)), msgspec.json.decode(content)
            )


def test_stored_evaluations_are_listed_displayed_rescored_and_resumed(store):
    listed = [(line["verdict"], line["passed"]) for line in cli("list", "--json").lines]
    assert listed[::-1] == [
        ("failed", "9/12"),
        ("passed", "6/8"),
        ("passed", "9/12"),
        ("unfinished", None),
    ]
    first, judged, _, unfinished = store.list_ids()
    assert "returns-in-other-words" in cli("show", first).out
    assert len(load(judged).results) == 16
    assert rescore(first).score == 0.75
    entries = [
        json.loads(line)
        for segment in Path(store.files.locate("judgements/bookshop")).glob("*/*.jsonl")
        for line in segment.read_bytes().splitlines()
    ]
    with closing(ScoreCache(store.files, "bookshop", "custom:answer_correctness")) as cache:
        cache.open_stored_scores()
        values = [cache.get_score(fingerprint).value for fingerprint, _ in entries]
    assert len(values) == 16 and values == [score["value"] for _, score in entries]
    assert evaluate(resume=unfinished).results.response[0] == "Two pods: größe-1 and web-2."


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_one_store_has_both_formats(store):
    _, _, passed, unfinished = store.list_ids()
    original_files = read_files(store.files.locate(store.find(passed).prefix))
    assert cli("show", passed).code == 0 and store.files.read("format.json") == b'{"version":1}'
    revision = rescore(passed, baseline=passed)
    assert revision.passed and revision.details.baseline
    assert store.files.read("format.json") == b'{"version":2}'
    assert cli("compare", passed, revision.evaluation).code == 0
    assert evaluate(resume=unfinished).evaluation == unfinished
    formats = [
        Store().find(id).evaluation.format for id in (passed, unfinished, revision.evaluation)
    ]
    assert formats == [1, 1, 2]
    assert read_files(store.files.locate(store.find(passed).prefix)) == original_files


def test_format_1_evaluations_are_pruned(store):
    failed, *others = store.list_ids()
    prefix = store.find(failed).prefix
    assert cli("prune", "--older-than", 0, "--keep", 1, "--yes").code == 0
    assert Store().list_ids() == others and not store.files.list_names(prefix)


texts = st.text(max_size=20)
calls = st.builds(ToolCall, texts, st.dictionaries(texts, texts | st.integers(-9, 9)), texts)
replies = st.builds(
    Reply,
    texts,
    contexts=st.none() | st.tuples(texts),
    tool_calls=st.none() | st.tuples(st.tuples(calls)),
    latency=st.none() | st.floats(0, 1e6),
)
transcripts = st.builds(
    Transcript,
    texts,
    st.builds(Trial, texts, st.integers(1, 9), texts),
    st.datetimes(),
    st.lists(replies, max_size=2).map(tuple),
    st.none() | st.builds(Failure, texts, texts, st.booleans()),
)


@given(st.lists(transcripts, max_size=3))
def test_transcripts_round_trip_through_the_journal(written):
    files = LocalObjectStore(Path("store"))
    files.delete_prefix("work")
    journal = Journal(files, "work", Transcript)
    for transcript in written:
        journal.append(transcript)
    journal.flush()
    assert list(Journal(files, "work", Transcript).read()) == written
