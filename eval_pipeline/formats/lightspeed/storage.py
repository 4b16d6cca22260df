"""Reads the `storage` section, which lists the export backends."""

import os
import re
from typing import Annotated, Literal, get_args

from pydantic import Field

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.fields import Section, conceal_settings
from eval_pipeline.formats.validation import (
    ErrorCollector,
    LenientModel,
    NonEmptyString,
    Url,
    validate,
)
from eval_pipeline.model import InputError, Json

Column = Literal[
    "conversation_group_id", "tag", "turn_id", "metric_identifier", "metric_metadata", "result",
    "score", "threshold", "reason", "query", "response", "execution_time", "evaluation_latency",
    "api_input_tokens", "api_output_tokens", "judge_llm_input_tokens", "judge_llm_output_tokens",
    "embedding_tokens", "judge_scores", "time_to_first_token", "streaming_duration",
    "agent_latency", "tokens_per_second", "tool_calls", "contexts", "expected_response",
    "expected_intent", "expected_keywords", "expected_tool_calls",
]  # fmt: skip
_DEFAULT_PORTS = {"postgres": 5432, "mysql": 3306}
FILE_STORE_ERROR = (
    "MLflow's file store cannot hold these metrics; "
    "set tracking_uri to a server's URL, or to a database such as sqlite:///mlflow.db"
)


class FileBackend(Section):
    type: Literal["file"] = "file"
    output_dir: NonEmptyString = "./eval_output"
    base_filename: NonEmptyString = "evaluation"
    enabled_outputs: list[Literal["csv", "json", "txt"]] = ["csv", "json", "txt"]
    csv_columns: list[Column] = list(get_args(Column))
    summary_config_sections: list[NonEmptyString] = ["llm", "embedding", "api"]


class _DatabaseTable(Section):
    database: NonEmptyString
    table_name: NonEmptyString = "evaluation_results"


class Sqlite(_DatabaseTable):
    type: Literal["sqlite"]


class DatabaseServer(_DatabaseTable):
    type: Literal["postgres", "mysql"]
    host: NonEmptyString
    user: NonEmptyString
    password: NonEmptyString
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None


class Langfuse(Section):
    type: Literal["langfuse"]
    host: Url | None = None
    public_key: str | None = None
    secret_key: str | None = None
    dataset_name: str | None = None


class Mlflow(Section):
    type: Literal["mlflow"]
    tracking_uri: str | None = None
    experiment_name: NonEmptyString = "lightspeed_evaluation"


Backend = FileBackend | Sqlite | DatabaseServer | Langfuse | Mlflow
_BACKENDS: dict[str, type[Backend]] = {
    "file": FileBackend,
    "sqlite": Sqlite,
    "postgres": DatabaseServer,
    "mysql": DatabaseServer,
    "langfuse": Langfuse,
    "mlflow": Mlflow,
}


class _BackendType(LenientModel):
    type: Literal["file", "sqlite", "postgres", "mysql", "langfuse", "mlflow"]


def read_storage(system: Document) -> list[Json]:
    """Return the entries with defaults applied and secrets concealed. At least one is `file`.

    Raises:
        InputError: An entry is invalid.
    """
    errors, entries = ErrorCollector(), []
    if system.data.get("storage") is not None:
        section = system.get_subdocument("storage")
        for index in range(len(validate(section, list[object]))):
            with errors:
                entry = section.get_subdocument(index)
                entries.append(_read_entry(entry, _BACKENDS[validate(entry, _BackendType).type]))
    elif system.data.get("output") is not None:
        entries.append(_read_entry(system.get_subdocument("output"), FileBackend))
    errors.raise_if_any()
    if not any(entry["type"] == "file" for entry in entries):
        entries.append(FileBackend().model_dump() | {"implied": True})
    return entries


def _read_entry(document: Document, backend: type[Backend]) -> Json:
    entry = validate(document, backend).model_dump()
    if entry["type"] in _DEFAULT_PORTS:
        entry["port"] = entry["port"] or _DEFAULT_PORTS[entry["type"]]
    if entry["type"] == "mlflow":
        uri = entry["tracking_uri"] or os.environ.get("MLFLOW_TRACKING_URI")
        if uri and is_file_store(uri):
            raise InputError(document.format_error(["tracking_uri"], FILE_STORE_ERROR))
    return dict(conceal_settings(entry, document, ()))


def is_file_store(uri: str) -> bool:
    """Return whether MLflow treats `uri` as a directory, where metric names become paths."""
    return not re.match(r"(?!file:)[\w+.-]+://|arn:|databricks(-uc)?$", uri, re.IGNORECASE)
