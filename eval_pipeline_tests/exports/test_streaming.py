"""Exports of evaluations that have several chunks and batches."""

import json
import threading
from pathlib import Path

import pytest
import yaml

from eval_pipeline.engine.exporting import stream_exports
from eval_pipeline.exports import rows, spool, sql
from eval_pipeline.formats import chunking
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.runtime import worker
from eval_pipeline.store import Store
from eval_pipeline.store.backends import open_object_store
from eval_pipeline_tests.exports.helpers import (
    SQLITE,
    find_single_file,
    make_conversations,
    make_live_config,
    query_sqlite,
    read_csv,
    run_lightspeed,
)
from eval_pipeline_tests.formats.lightspeed.support import make_conversation, make_turn
from eval_pipeline_tests.support.cli import cli, wait_until


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 2)
    monkeypatch.setattr(rows, "ROW_BATCH_SIZE", 1)


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_case_ids():
    try:
        return sorted(row["conversation_group_id"] for row in query_sqlite())
    except Exception:  # the table does not exist yet
        return []


def test_files_do_not_depend_on_batches_and_keep_unplanned_cases(agent, monkeypatch):
    ids, unplanned_ids = list("gfedcba"), "gdca"
    data = [
        make_conversation(id, make_turn(turn_metrics=[]) if id in unplanned_ids else make_turn())
        for id in ids
    ]
    system = make_live_config(agent)
    system["agents"]["default"] = {"agent": "main", "repeat": 2}
    assert run_lightspeed(system, data).code == 0
    assert Store().find("last").count_chunks() > 1
    monkeypatch.setattr(rows, "ROW_BATCH_SIZE", 500)
    assert cli("export", "last", "--output-dir", "again").code == 0
    assert read_files("again") == read_files("eval_output")

    amended = yaml.safe_load(find_single_file("*/main/run_2/*.yaml").read_bytes())
    assert [conversation["conversation_group_id"] for conversation in amended] == ids
    csv_rows = read_csv(find_single_file("*/main/run_2/*.csv"))
    assert [row["conversation_group_id"] for row in csv_rows] == list("feb")
    content = find_single_file("*/main/run_2/*summary.json").read_bytes()
    assert encode_pretty_json(summary := json.loads(content)) == content
    assert list(summary["summary_stats"]["by_conversation"]) == list("bef")


def test_second_location_is_a_hard_link(agent):
    run_lightspeed(make_live_config(agent), make_conversations("hello"))
    assert find_single_file("*.csv").samefile(find_single_file("*/main/run_1/*.csv"))
    assert not list(Path("eval_output").glob(".*"))


def test_s3_export_equals_local_export_and_overwrites_nothing(agent, bucket):
    run_lightspeed(make_live_config(agent), make_conversations("hello", "bye", "hello"))
    expected, files = read_files("eval_output"), open_object_store(f"{bucket}/out")
    assert cli("export", "last", "--output-dir", f"{bucket}/out").code == 0
    assert {name: files.read(name) for name in expected} == expected

    name = find_single_file("*.csv").name
    files.write(name, edited := expected[name].replace(b"PASS", b"EDIT"))
    assert cli("export", "last", "--output-dir", f"{bucket}/out").code == 0
    assert files.read(name) == edited
    assert sum(n.endswith(".csv") for n in open_object_store(bucket).list_names("out")) == 2


def test_rows_of_every_chunk_arrive_while_a_case_is_running(server, gate):
    data = make_conversations("hello", "bye", "hello", "hello later")
    with gate.run_blocked(make_live_config(server, SQLITE), data) as run:
        wait_until(lambda: read_case_ids() == ["c0", "c1", "c2"])
    assert run.result().code == 1
    assert read_case_ids() == ["c0", "c1", "c2", "c3"]


def test_shard_sends_only_its_chunks(agent):
    run_lightspeed(make_live_config(agent, SQLITE), make_conversations(*["hello"] * 5))
    Path("results.db").unlink()
    record = Store().find("last")
    record.verdict = None
    with pytest.raises(KeyboardInterrupt), stream_exports(record, chunk_indexes=[1]):
        wait_until(lambda: len(read_case_ids()) == 2)
        raise KeyboardInterrupt
    assert read_case_ids() == ["c2", "c3"]


def test_stalled_database_blocks_no_file_and_loses_no_row(server, gate, monkeypatch):
    release_event, write = threading.Event(), sql.SqlBackend.write

    def write_after_release(*arguments):
        release_event.wait()
        write(*arguments)

    monkeypatch.setattr(sql.SqlBackend, "write", write_after_release)
    system = make_live_config(server, SQLITE, {"type": "file"})
    with gate.run_blocked(system, make_conversations(*["hello"] * 7)) as run:
        try:
            wait_until(lambda: list(Path("eval_output").glob("*.csv")))
        finally:
            release_event.set()
    assert run.result().code == 0
    assert read_case_ids() == [f"c{n}" for n in range(7)]


def test_full_spool_fails_only_the_database_export(agent, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(spool.ConversationSpool, "append_batch", raise_disk_full)
    system = make_live_config(agent, SQLITE, {"type": "file"})
    assert run_lightspeed(system, make_conversations("hello")).code == 3
    assert "No space left on device" in caplog.text
    assert len(read_csv(find_single_file("*.csv"))) == 1


def test_worker_process_writes_same_files(agent, monkeypatch):
    def fail_in_this_process(*_):
        raise AssertionError

    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 100)
    monkeypatch.setattr(worker, "is_enabled", True)
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    data = make_conversations("hello", "bye", "hello")
    data.insert(1, make_conversation("unplanned", make_turn(turn_metrics=[])))
    with monkeypatch.context() as patch:
        patch.setattr("eval_pipeline.exports.files.write_files", fail_in_this_process)
        worker.start_worker()
        Path("later").mkdir()
        monkeypatch.chdir("later")  # the worker stays in the earlier directory
        try:
            assert run_lightspeed(make_live_config(agent), data, "--exit-zero").code == 0
        finally:
            worker.stop_worker()
    assert cli("export", "last", "--output-dir", "again").code == 0
    assert read_files("again") == read_files("eval_output")
