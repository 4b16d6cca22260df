"""Lightspeed's results table in SQLite, PostgreSQL or MySQL."""

import json
import os
import ssl
from collections.abc import Sequence
from datetime import UTC
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import mysql

from eval_pipeline.exports.backend import REQUEST_TIMEOUT_SECONDS, Backend
from eval_pipeline.exports.rows import Conversation, Row, Run, encode_json_cell, replace_nul
from eval_pipeline.model import InputError, Json, Suite
from eval_pipeline.model.suite import compute_digest

MYSQL_CA_VARIABLE = "EVAL_PIPELINE_MYSQL_CA"
_VARCHAR_LENGTHS = {
    "conversation_group_id": 255,
    "turn_id": 100,
    "metric_identifier": 255,
    "result": 20,
}
_FLOAT_COLUMNS = (
    "score", "threshold", "execution_time", "evaluation_latency", "time_to_first_token",
    "streaming_duration", "agent_latency", "tokens_per_second",
)  # fmt: skip
_MYSQL_TEXT_BYTES = {mysql.TINYTEXT: 2**8 - 1, mysql.TEXT: 2**16 - 1, mysql.MEDIUMTEXT: 2**24 - 1}
_DRIVERS = {"postgres": "postgresql+psycopg2", "mysql": "mysql+pymysql"}
_CONNECT_OPTIONS: dict[str, Json] = {
    "sqlite": {"timeout": REQUEST_TIMEOUT_SECONDS},
    "postgres": {"connect_timeout": REQUEST_TIMEOUT_SECONDS, "client_encoding": "utf8"},
    "mysql": dict.fromkeys(
        ("connect_timeout", "read_timeout", "write_timeout"), REQUEST_TIMEOUT_SECONDS
    ),
}


class SqlBackend(Backend):
    def __init__(self, entry: Json, suite: Suite) -> None:
        super().__init__(entry, suite)
        self._file = os.path.expanduser(entry["database"]) if entry["type"] == "sqlite" else None
        if self._file:
            url = sql.URL.create("sqlite", database=self._file)
        else:
            parts = (entry[key] for key in ("user", "password", "host", "port", "database"))
            url = sql.URL.create(_DRIVERS[entry["type"]], *parts)
        options = _CONNECT_OPTIONS[entry["type"]]
        if entry["type"] == "mysql" and (ca_file := os.environ.get(MYSQL_CA_VARIABLE)):
            options = options | {"ssl": ssl.create_default_context(cafile=ca_file)}
        self._engine = sql.create_engine(
            url, connect_args=options, pool_pre_ping=True, hide_parameters=True
        )
        self._results, self._runs = _define_tables(entry["table_name"])
        # Byte limits of the existing table's narrow text columns.
        self._byte_limits: dict[str, int] | None = None
        self._has_runs_table = False

    def inspect_columns(self) -> dict[str, Any]:
        """Return the results table's column types by name, or {} if the table does not exist.

        Raises:
            InputError: The table lacks a required column.
        """
        if self._file and not os.path.exists(self._file):
            return {}
        inspector, table = sql.inspect(self._engine), self._results
        if not inspector.has_table(table.name):
            return {}
        column_types = {c["name"].lower(): c["type"] for c in inspector.get_columns(table.name)}
        if missing := [column.name for column in table.columns if column.name not in column_types]:
            hint = "add them, or choose another table_name"
            raise InputError(f"the table lacks the columns {', '.join(missing)}; {hint}")
        return column_types

    def write(self, run: Run, conversations: Sequence[Conversation]) -> None:
        if self._byte_limits is None:
            self._byte_limits = self._prepare_tables()
        table, run_id, rows = self._results, run.id, []
        for report, conversation_rows in conversations:
            # Use the trial's start time, so that a later export does not shift dashboard data.
            started_at = max(
                run.began_at, report.transcript.started_at if report.transcript else run.began_at
            )
            run_columns = {
                "run_id": run_id,
                "timestamp": started_at.astimezone(UTC).replace(tzinfo=None),
            }
            rows += [
                _to_column_values(row, self._byte_limits) | run_columns for row in conversation_rows
            ]
        cases = {row["conversation_group_id"] for row in rows}
        existing_rows = sql.select(table.c.id, table.c.conversation_group_id).where(
            table.c.run_id == run_id, table.c.conversation_group_id.in_(cases)
        )
        with self._engine.begin() as connection:
            # Compare ids again in Python, because MySQL compares them case-insensitively.
            if ids := [
                {"old": id} for id, case in connection.execute(existing_rows) if case in cases
            ]:
                connection.execute(table.delete().where(table.c.id == sql.bindparam("old")), ids)
            connection.execute(table.insert(), rows)
            if self._has_runs_table:
                self._insert_run(connection, run)

    def close(self) -> None:
        self._engine.dispose()

    def _prepare_tables(self) -> dict[str, int]:
        """Create the tables if the results table is missing. Return the byte limits by column."""
        if not (column_types := self.inspect_columns()):
            if self._file:
                os.makedirs(os.path.dirname(self._file) or ".", exist_ok=True)
            self._results.metadata.create_all(self._engine)
        # If the results table already existed, we may lack permission to create the runs table.
        self._has_runs_table = sql.inspect(self._engine).has_table(self._runs.name)
        is_mysql = self.entry["type"] == "mysql"
        limits = {
            name: _MYSQL_TEXT_BYTES.get(type(column_type))
            for name, column_type in column_types.items()
        }
        return {name: limit for name, limit in limits.items() if limit and is_mysql}

    def _insert_run(self, connection: sql.Connection, run: Run) -> None:
        runs, suite = self._runs, self.suite
        if not connection.scalar(sql.select(runs.c.run_id).where(runs.c.run_id == run.id)):
            values = run.id, run.evaluation, suite.platform, suite.name, run.agent, run.repeat
            connection.execute(runs.insert().values(values))


def _define_tables(name: str) -> tuple[sql.Table, sql.Table]:
    metadata = sql.MetaData()
    results = sql.Table(
        name,
        metadata,
        sql.Column("id", sql.Integer, primary_key=True, autoincrement=True),
        sql.Column("run_id", sql.String(36), nullable=False, index=True),
        sql.Column("timestamp", sql.DateTime, nullable=False, index=True),
        *map(_define_column, Row._fields),
        sql.Index(f"ix_{compute_digest(name)}", "run_id", "conversation_group_id"),
        mysql_charset="utf8mb4",
    )
    runs = sql.Table(
        f"{name}_runs",
        metadata,
        sql.Column("run_id", sql.String(36), primary_key=True),
        *(sql.Column(key, sql.Text) for key in ("evaluation", "platform", "suite", "agent")),
        sql.Column("repeat_number", sql.Integer),
        mysql_charset="utf8mb4",
    )
    return results, runs


def _define_column(name: str) -> sql.Column[Any]:
    if name in _VARCHAR_LENGTHS:
        required = name != "turn_id"
        return sql.Column(
            name, sql.String(_VARCHAR_LENGTHS[name]), nullable=not required, index=required
        )
    if name in _FLOAT_COLUMNS:
        return sql.Column(name, sql.Float().with_variant(sql.Double(), "mysql"))
    if name.endswith("_tokens"):
        return sql.Column(name, sql.BigInteger)
    return sql.Column(name, sql.Text().with_variant(mysql.LONGTEXT(), "mysql"))


def _to_column_values(row: Row, byte_limits: dict[str, int]) -> Json:
    values = row._asdict()
    if row.judge_scores:
        keys = "judge_id", "score", "reason"
        votes = [{key: vote[key] for key in keys} for vote in json.loads(row.judge_scores)]
        values["judge_scores"] = encode_json_cell(votes)
    for name, value in values.items():
        if not isinstance(value, str):
            continue
        text = replace_nul(value)
        if (
            name in _VARCHAR_LENGTHS and len(text) > _VARCHAR_LENGTHS[name]
        ):  # the digest keeps truncated ids distinct
            text = f"{text[: _VARCHAR_LENGTHS[name] - 15]}...{compute_digest(value)[:12]}"
        elif name in byte_limits and len(encoded := text.encode()) > byte_limits[name]:
            text = encoded[: byte_limits[name] - 3].decode(errors="ignore") + "..."
        values[name] = text
    return values


BACKEND = SqlBackend
