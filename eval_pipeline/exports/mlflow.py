"""Export each run as an MLflow run when the evaluation ends.

MLflow metrics are append-only, so a run whose rows have changed is deleted and created again.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from eval_pipeline.exports import mlflow_shapes
from eval_pipeline.exports.backend import REQUEST_TIMEOUT_SECONDS, Backend
from eval_pipeline.exports.rows import Run, replace_nul
from eval_pipeline.exports.spool import SpooledRun
from eval_pipeline.formats.lightspeed.storage import FILE_STORE_ERROR, is_file_store
from eval_pipeline.model import InputError, Json, Suite
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.model.text import truncate_text
from eval_pipeline.transport.secrets import register_secret

# Set before importing mlflow, which reads MLFLOW_DISABLE_TELEMETRY at import time.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # ExportWorker also retries
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(REQUEST_TIMEOUT_SECONDS))

from mlflow import MlflowClient, get_tracking_uri
from mlflow.entities import Metric, Param, Span
from mlflow.store.tracking.rest_store import RestStore
from mlflow.tracing.client import TracingClient
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

log = logging.getLogger(__name__)

METRIC_BATCH_SIZE = 1000
TRACE_BATCH_SIZE = 50
TABLE_NAME = "evaluation_results.json"


class MlflowBackend(Backend):
    def __init__(self, entry: Json, suite: Suite) -> None:
        super().__init__(entry, suite)
        uri = entry["tracking_uri"] or os.environ.get("MLFLOW_TRACKING_URI") or get_tracking_uri()
        password = urlsplit(uri).password or ""
        credentials = map(os.environ.get, ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"))
        for secret in filter(None, (password, unquote(password), *credentials)):
            register_secret(secret)
        if is_file_store(uri):  # MLflow's default is a file store if ./mlruns contains runs
            raise InputError(FILE_STORE_ERROR)
        self._client = MlflowClient(uri)
        self._tracing = TracingClient(self._client.tracking_uri)

    def finalize_run(self, run: Run, conversations: SpooledRun, is_complete: bool) -> None:
        client, experiment = self._client, self._ensure_experiment()
        content_digest, is_exported = self._compute_digest(conversations, is_complete), False
        for existing_run in client.search_runs([experiment], f"tags.eval_run_id = '{run.id}'"):
            if existing_run.data.tags.get("eval_content") == content_digest:
                is_exported = True
                continue
            id, count = existing_run.info.run_id, int(existing_run.data.tags["eval_rows"])
            for ids in self.iter_batches(_iter_trace_ids(id, count), TRACE_BATCH_SIZE):
                client.delete_traces(experiment, trace_ids=ids)
            client.delete_run(id)
        if is_exported:
            return

        start_milliseconds, name = (
            int(run.began_at.timestamp() * 1000),
            truncate_text(self.format_run_name(run), 250),
        )
        row_count = str(conversations.count_rows())
        tags = {"eval_status": "running", "eval_run_id": run.id, "eval_rows": row_count}
        id = client.create_run(experiment, start_milliseconds, tags, name).info.run_id
        params = mlflow_shapes.build_params(self.suite) | {
            "run_name": name,
            "eval_run_id": run.id,
            "evaluation": run.evaluation,
            "agent": run.agent,
            "repeat": run.repeat,
        }
        client.log_batch(id, params=[Param(k, str(v)) for k, v in params.items()], synchronous=True)
        metrics = (
            Metric(k, value, start_milliseconds, step)
            for k, value, step in mlflow_shapes.iter_metrics(conversations)
        )
        for batch in self.iter_batches(metrics, METRIC_BATCH_SIZE):
            client.log_batch(id, batch, synchronous=True)
        self._log_table(id, conversations)
        try:
            self._log_traces(experiment, id, conversations, start_milliseconds)
        except NotImplementedError as error:
            if "less than 3.4" not in str(error):
                RestStore._get_server_version.cache_clear()  # it also caches failed lookups
                raise ConnectionError("no traces were sent: GET /version failed") from error
            log.warning("MLflow gets no traces: they need version 3.4 or later")
        client.set_tag(id, "eval_status", "complete" if is_complete else "failed", synchronous=True)
        client.set_terminated(id, "FINISHED" if is_complete else "FAILED")
        # Written last, because it marks the export as complete.
        client.set_tag(id, "eval_content", content_digest, synchronous=True)

    def _compute_digest(self, conversations: SpooledRun, is_complete: bool) -> str:
        """Return `compute_digest([rows, is_complete])` without holding all rows."""
        digest, separator = hashlib.sha256(b"[["), b""
        for _, rows in self.iter_conversations(conversations):
            digest.update(separator + msgspec.json.encode(rows)[1:-1])
            separator = b","
        digest.update(b"]," + msgspec.json.encode(is_complete) + b"]")
        return digest.hexdigest()[:32]

    def _log_table(self, run_id: str, conversations: SpooledRun) -> None:
        """Log the artifact and tag of `MlflowClient.log_table`, which needs all rows in memory."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, TABLE_NAME)
            with path.open("wb") as file:
                parts = mlflow_shapes.iter_table_parts(self.iter_conversations(conversations))
                file.writelines(parts)
            self._client.log_artifact(run_id, str(path))
        tag = json.dumps([{"path": TABLE_NAME, "type": "table"}])
        self._client.set_tag(run_id, MLFLOW_LOGGED_ARTIFACTS, tag, synchronous=True)

    def _ensure_experiment(self) -> str:
        name = self.entry["experiment_name"]
        if experiment := self._client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        return str(self._client.create_experiment(name))

    def _log_traces(
        self,
        experiment: str,
        run_id: str,
        conversations: SpooledRun,
        start_milliseconds: int,
    ) -> None:
        """Log one trace per row.

        `start_trace` is avoided: it sends to the process-wide tracking server and hides failures.
        """
        rows = ((row, conversation) for conversation in conversations for row in conversation.rows)
        traces = zip(_iter_trace_ids(run_id, conversations.count_rows()), rows, strict=True)
        for batch in self.iter_batches(traces, TRACE_BATCH_SIZE):
            spans = [
                self._build_span(
                    id,
                    *mlflow_shapes.build_span_fields(row, conversation),
                    start_milliseconds,
                    row.execution_time,
                )
                for id, (row, conversation) in batch
            ]
            self._tracing.log_spans(experiment, spans)
            self._client.link_traces_to_run([id for id, _ in batch], run_id)

    def _build_span(
        self, id: str, name: str, attributes: Json, start_milliseconds: int, seconds: float
    ) -> Span:
        # A tracking server derives this attribute itself, and version 3.10 corrupts it if it is
        # sent.
        if not self._client.tracking_uri.startswith("http"):
            attributes = attributes | {"mlflow.traceRequestId": id}
        span = ReadableSpan(
            replace_nul(truncate_text(name, 250)),
            SpanContext(int(id[3:], 16), int(id[-16:], 16), is_remote=False),
            resource=Resource.get_empty(),
            attributes={key: json.dumps(value) for key, value in attributes.items()},
            status=Status(StatusCode.OK),
            start_time=start_milliseconds * 10**6,
            end_time=start_milliseconds * 10**6 + int(seconds * 1e9),
        )
        return Span(span)


def _iter_trace_ids(run_id: str, count: int) -> Iterator[str]:
    return (f"tr-{compute_digest([run_id, index])}" for index in range(count))


BACKEND = MlflowBackend
