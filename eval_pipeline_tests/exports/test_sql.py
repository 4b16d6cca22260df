import json
import logging
import select
import signal
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sql
import trustme

from eval_pipeline.defs.local import run_suite_jobs
from eval_pipeline.engine import export_validation, exporting
from eval_pipeline.exports.rows import Row
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.store import Store
from eval_pipeline_tests.exports.helpers import (
    SQLITE,
    STORED_TEXTS_WITHOUT_NUL,
    BlockingHandler,
    find_files_containing,
    find_single_file,
    handle_agent_request,
    make_conversations,
    make_hostile_data,
    make_live_config,
    query_sqlite,
    run_lightspeed,
)
from eval_pipeline_tests.formats.lightspeed.support import (
    build_lightspeed_flags,
    make_conversation,
    make_turn,
    write_lightspeed_files,
)
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.mysql import Mysql
from eval_pipeline_tests.support.postgres import Postgres

PASSWORD = "p@ss/w0rd:of#the-database"


class Table:
    def __init__(self, url, **entry):
        self.name = f"results {uuid.uuid4().hex[:8]}"
        self.entry = entry | {"table_name": self.name}
        self._engine = sql.create_engine(url, poolclass=sql.NullPool)

    def execute_sql(self, statement):
        quoted = self._engine.dialect.identifier_preparer.quote(self.name)
        with self._engine.begin() as connection:
            result = connection.execute(sql.text(statement.format(quoted)))
            return result.mappings().all() if result.returns_rows else None

    def read_rows(self):
        exists = sql.inspect(self._engine).has_table(self.name)
        return self.execute_sql("select * from {}") if exists else []

    def read_results(self):
        return sorted(
            (record["conversation_group_id"], record["result"]) for record in self.read_rows()
        )


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def mysql():
    with Mysql() as server:
        root = Table(server.url)
        root.execute_sql("create database results character set latin1")
        root.execute_sql(f"create user evals identified by '{PASSWORD}'".replace(":", "\\:"))
        root.execute_sql("grant all on results.* to evals")
        yield server


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def table(request, tmp_path):
    kind = request.param
    if kind == "sqlite":
        return Table(f"sqlite:///{tmp_path}/results.db", **SQLITE)
    server = request.getfixturevalue(kind)
    entry = {"type": kind, "host": "127.0.0.1", "port": server.port, "password": PASSWORD}
    if kind == "mysql":
        return Table(f"{server.url}/results", **entry, user="evals", database="results")
    return Table(server.url, **entry, user="postgres", database="postgres")


def use_database(kind):
    return pytest.mark.parametrize("table", [kind], indirect=True)


def test_rows_have_lightspeed_columns_and_preserve_text(table, agent):
    long_text = "hello " + "é" * 70_000
    data = [
        *make_hostile_data(),
        make_conversation("long", make_turn(query=long_text), tag=["b", "a"]),
    ]
    assert run_lightspeed(make_live_config(agent, table.entry), data).code == 0
    rows = sorted(table.read_rows(), key=lambda row: row["conversation_group_id"])
    assert set(rows[0]) == {"id", "run_id", "timestamp", *Row._fields}
    assert [row["response"] for row in rows] == [*STORED_TEXTS_WITHOUT_NUL, long_text]
    assert (rows[4]["tag"], rows[4]["score"], rows[4]["api_input_tokens"]) == ('["a", "b"]', 1, 100)
    assert [uuid.UUID(id).version for id in {row["run_id"] for row in rows}] == [4]
    assert not find_files_containing(PASSWORD)


def test_rows_are_written_incrementally_without_duplicates_after_resume(table, server, gate):
    arguments = build_lightspeed_flags(
        make_live_config(server, table.entry), make_conversations("hello", "bye", "hello later")
    )
    with start_cli("run", *arguments) as process:
        try:
            wait_until(lambda: len(table.read_rows()) == 2)
        finally:
            process.send_signal(signal.SIGKILL)
            process.communicate()  # returns once the supervised child, which has the lock, exits
    gate.release_event.set()
    assert cli("run", *arguments, "--resume").code == 1
    assert table.read_results() == [("c0", "PASS"), ("c1", "FAIL"), ("c2", "PASS")]


def test_resume_replaces_error_rows_and_rescore_creates_new_run(table, server):
    server.handler = lambda request: (
        503 if "later" in request.body["query"] else handle_agent_request(request)
    )
    long_text = "x" * 300
    ids = ["a", "A", f"{long_text}1", f"{long_text}2"]
    data = [
        make_conversation(id, make_turn(query="hello later" if id == "A" else "hello"))
        for id in ids
    ]
    system = make_live_config(server, table.entry)
    first = run_lightspeed(system, data, "--json").json["evaluation"]
    assert table.read_results()[:2] == [("A", "ERROR"), ("a", "PASS")]

    server.handler = handle_agent_request
    assert run_lightspeed(system, data, "--resume", "--json").json["evaluation"] != first
    for _ in range(2):
        assert [result for _, result in table.read_results()] == ["PASS"] * 4
        assert cli("export", first, "--system-config", "system.yaml").code == 0
    assert cli("rescore", "last").code == 0
    assert (len(table.read_rows()), len({row["run_id"] for row in table.read_rows()})) == (8, 2)


def test_missing_column_fails_before_any_agent_call(table, agent):
    table.execute_sql("create table {} (id integer, score float)")
    cli_result = run_lightspeed(make_live_config(agent, table.entry), None)
    assert cli_result.code == 2 and "lacks the columns run_id, timestamp" in cli_result.err
    assert not agent.requests and not Store().list_ids()


@use_database("mysql")
def test_text_is_truncated_to_existing_mysql_column(table):
    run_lightspeed({"storage": [table.entry]}, None)
    table.execute_sql("alter table {} modify response text")
    long_text = [make_conversation("long", make_turn(response="hello" + "😀" * 20_000))]
    assert run_lightspeed({"storage": [table.entry]}, long_text).code == 0
    assert table.read_rows()[1]["response"].endswith("😀...")


@use_database("mysql")
def test_wrong_password_is_reported_and_redacted(table, caplog):
    caplog.set_level(logging.DEBUG)
    wrong_password = "not-the-passw0rd"
    cli_result = run_lightspeed({"storage": [table.entry | {"password": wrong_password}]}, None)
    assert cli_result.code == 3 and "Access denied" in caplog.text
    assert (
        wrong_password not in cli_result.out + cli_result.err + caplog.text
        and not find_files_containing(wrong_password)
    )


@use_database("mysql")
def test_mysql_certificate_is_verified_against_configured_ca(table, monkeypatch, caplog, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    monkeypatch.setenv("EVAL_PIPELINE_MYSQL_CA", "ca.pem")
    assert run_lightspeed({"storage": [table.entry]}, None).code == 3
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text and not table.read_rows()

    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("server.pem")
    files = {"ssl_ca": "ca.pem", "ssl_cert": "server.pem", "ssl_key": "server.pem"}
    for name, file in files.items():
        table.execute_sql(f"set global {name} = '{tmp_path / file}'")
    table.execute_sql("alter instance reload tls")
    assert run_lightspeed({"storage": [table.entry]}, None).code == 0 and table.read_rows()


@use_database("postgres")
def test_export_recovers_from_outage_during_run(table, postgres, server, gate, caplog):
    data, last_gate = (
        make_conversations("hello", "hello later", "hello last"),
        BlockingHandler("hello last"),
    )
    with last_gate.run_blocked(
        make_live_config(server, table.entry), data, "--concurrency", 1
    ) as future:
        try:
            wait_until(lambda: table.read_rows() and len(server.requests) == 2)
            postgres.stop()
            server.handler = last_gate
        finally:
            gate.release_event.set()
        wait_until(lambda: "cannot export to postgres" in caplog.text)
        postgres.start()
    assert future.result().code == 0
    assert table.read_results() == [("c0", "PASS"), ("c1", "PASS"), ("c2", "PASS")]


@use_database("postgres")
def test_failed_export_does_not_affect_others_and_can_be_repeated(
    table, postgres, server, gate, caplog
):
    system = make_live_config(server, table.entry, SQLITE)
    with gate.run_blocked(system, make_conversations("hello", "hello later"), "--json") as future:
        wait_until(table.read_rows)
        postgres.stop()
    postgres.start()
    cli_result = future.result()
    assert (cli_result.code, cli_result.json["verdict"]) == (3, "passed")
    assert f"eval-pipeline export {cli_result.json['evaluation']} --store" in caplog.text
    assert (len(table.read_rows()), len(query_sqlite())) == (1, 2) and find_single_file("*.csv")

    with start_cli("export", "last") as process:  # a new process lacks the password
        assert "pass the system config again" in process.communicate()[1]
    assert process.returncode == 3
    assert cli("export", "last", "--system-config", "system.yaml").code == 0
    assert table.read_results() == [("c0", "PASS"), ("c1", "PASS")] and len(query_sqlite()) == 2
    assert Store().find("last").verdict.outcome == "passed"
    assert PASSWORD not in caplog.text and not find_files_containing(PASSWORD)


def test_unresponsive_database_does_not_block_other_exports(clock, caplog):
    def is_done_after_flush_timeout():
        clock.advance_time(exporting.FLUSH_TIMEOUT_SECONDS)
        return future.done()

    with ThreadPoolExecutor(1) as executor, socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = {"host": "127.0.0.1", "port": listener.getsockname()[1]}
        entry = {"type": "postgres", **endpoint, "user": "u", "password": PASSWORD, "database": "d"}
        future = executor.submit(run_lightspeed, {"storage": [entry, SQLITE]}, None, "--json")
        wait_until(lambda: select.select([listener], [], [], 0)[0], "the check's connection")
        clock.advance_time(export_validation.CHECK_TIMEOUT_SECONDS)
        wait_until(lambda: query_sqlite("select * from sqlite_master") and query_sqlite())
        wait_until(is_done_after_flush_timeout)
    assert (future.result().code, future.result().json["verdict"]) == (3, "passed")
    assert "postgres 127.0.0.1 d evaluation_results failed: it did not answer" in caplog.text
    assert find_single_file("*.csv")


@use_database("sqlite")
def test_case_is_not_written_before_judge_responds(table, server):
    server.handler = gate = BlockingHandler("slowly", make_judge_handler(1.0))
    environment = {"OPENAI_API_KEY": "key", "OPENAI_BASE_URL": f"{server.url}/v1"}
    judged = {"turn_metrics": ["custom:answer_correctness"], "expected_response": "hello"}
    data = [
        make_conversation(text, make_turn(response=text, **judged))
        for text in ("slowly", "at once")
    ]
    with gate.run_blocked({"storage": [table.entry], "environment": environment}, data):
        assert wait_until(table.read_results) == [("at once", "PASS")]
    assert table.read_results() == [("at once", "PASS"), ("slowly", "PASS")]
    assert list(json.loads(table.read_rows()[0]["judge_scores"])[0]) == [
        "judge_id",
        "score",
        "reason",
    ]


def test_dagster_run_succeeds_when_one_export_fails(agent):
    Path("taken").touch()
    system = make_live_config(
        agent, SQLITE, {"type": "file"}, {"type": "file", "output_dir": "taken"}
    )
    inputs = Inputs(**write_lightspeed_files(system, make_conversations("hello", "bye")))
    [record] = run_suite_jobs([inputs], Store(), None, None)
    assert record.verdict.outcome == "failed" and find_single_file("*.csv")
    assert sorted(row["result"] for row in query_sqlite()) == ["FAIL", "PASS"]
