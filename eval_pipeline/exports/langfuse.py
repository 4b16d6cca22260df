"""Export each run to Langfuse as a trace, with one score per scored row.

This uses the SDK's API client. Its tracing client sends from a queue and only logs failures, so a
lost score could not be reported.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import httpx
import tenacity
from langfuse.api import LangfuseAPI, NotFoundError
from langfuse.api.core import ApiError, RequestOptions
from langfuse.api.opentelemetry import OtelResourceSpan
from langfuse.api.scores import CreateScoreBatchResults, CreateScoreRequest

from eval_pipeline.exports.backend import REQUEST_TIMEOUT_SECONDS, Backend
from eval_pipeline.exports.langfuse_dataset import (
    build_item,
    build_item_span,
    build_span,
    iter_turn_rows,
    make_turn_ids,
)
from eval_pipeline.exports.rows import Conversation, Row, Run, join_expected_responses, replace_nul
from eval_pipeline.exports.spool import SpooledRun
from eval_pipeline.model import EvalPipelineError, InputError, Json, Suite
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.model.text import truncate_text
from eval_pipeline.runtime import clock
from eval_pipeline.transport.errors import parse_retry_after
from eval_pipeline.transport.secrets import register_secret

PREVIEW_ROW_COUNT = 50
SCORE_BATCH_SIZE = 100  # the maximum page size
SPAN_BATCH_SIZE = 20
MAX_REQUEST_BYTES = 900_000  # the server's limit is 1 MB
MAX_RATE_LIMITED_ATTEMPTS = 3
MAX_RETRY_DELAY_SECONDS = 60  # Langfuse Cloud's rate limits are per minute
_METADATA_KEYS = (
    "query", "response", "conversation_group_id", "turn_id", "tool_calls", "contexts",
    "expected_response", "expected_intent", "expected_tool_calls", "expected_keywords",
)  # fmt: skip
_ENVIRONMENT_VARIABLES = {
    "host": ("LANGFUSE_BASE_URL", "LANGFUSE_HOST"),
    "public_key": ("LANGFUSE_PUBLIC_KEY",),
    "secret_key": ("LANGFUSE_SECRET_KEY",),
}
_NO_RETRIES: RequestOptions = {"max_retries": 0}  # ExportWorker retries


class LangfuseBackend(Backend):
    def __init__(self, entry: Json, suite: Suite) -> None:
        super().__init__(entry, suite)
        # There is no default host: a forgotten one would send transcripts to the public cloud.
        host, public_key, secret_key = (_get_setting(entry, key) for key in _ENVIRONMENT_VARIABLES)
        self._http = httpx.Client(timeout=REQUEST_TIMEOUT_SECONDS)
        self._api = LangfuseAPI(
            base_url=host.rstrip("/"),
            username=register_secret(public_key),
            password=register_secret(secret_key),
            headers={"x-langfuse-ingestion-version": "4"},
            httpx_client=self._http,
        )
        self._dataset_name = (entry.get("dataset_name") or "").strip()
        self._dataset_id: str | None = None
        self._sent_item_ids: set[str] = set()

    def write(self, run: Run, conversations: Sequence[Conversation]) -> None:
        if self._dataset_name:
            spans = self._iter_item_spans(run, conversations)
            for span_batch in self.iter_batches(spans, SPAN_BATCH_SIZE):
                self._send_spans(span_batch)
        scores = [
            _build_score(run, row, conversation, is_on_turn=bool(self._dataset_name))
            for conversation in conversations
            for row in conversation.rows
            if row.score is not None
        ]
        for batch in _iter_score_batches(scores):
            response = self._send_request(self._api.scores.create, request=batch)
            if isinstance(response, CreateScoreBatchResults) and response.rejected:
                causes = "; ".join(dict.fromkeys(error.message for error in response.errors))
                raise EvalPipelineError(f"it refused {response.rejected} scores: {causes}")

    def finalize_run(self, run: Run, conversations: SpooledRun, is_complete: bool) -> None:
        rows = (row for conversation in conversations for row in conversation.rows)
        name = f"lightspeed_eval__{self.format_run_name(run)}"
        preview = [
            {
                "idx": index,
                "conversation_group_id": row.conversation_group_id,
                "turn_id": row.turn_id,
                "metric": row.metric_identifier,
                "result": row.result,
                "score": row.score,
            }
            for index, row in enumerate(itertools.islice(rows, PREVIEW_ROW_COUNT))
        ]
        attributes = {
            "langfuse.observation.metadata.run_name": self.format_run_name(run),
            "langfuse.observation.metadata.result_count": str(conversations.count_rows()),
            "langfuse.observation.metadata.rows_preview": json.dumps(preview),
            "langfuse.observation.metadata.evaluation": run.evaluation,
        }
        span_id = compute_digest(run.id)[:16]
        self._send_spans([build_span(run, _make_trace_id(run), span_id, name, attributes)])
        self._delete_stale_scores(run, conversations)

    def close(self) -> None:
        self._http.close()

    def _iter_item_spans(self, run: Run, conversations: Sequence[Conversation]) -> Iterator[Json]:
        """Upsert each turn's dataset item, and yield the span that refers to it."""
        self._dataset_id = self._dataset_id or self._send_request(self._get_or_create_dataset).id
        for conversation in conversations:
            for row in iter_turn_rows(conversation):
                item = build_item(self._dataset_name, row, conversation)
                if item["id"] not in self._sent_item_ids:
                    self._send_request(self._api.dataset_items.create, **item)
                    self._sent_item_ids.add(item["id"])
                yield build_item_span(run, self.format_run_name(run), self._dataset_id, item, row)

    def _get_or_create_dataset(self, **options: Any) -> Any:
        try:
            return self._api.datasets.get(quote(self._dataset_name, safe=""), **options)
        except NotFoundError:
            return self._api.datasets.create(name=self._dataset_name, **options)

    def _send_spans(self, spans: list[Json]) -> None:
        scoped = {"scopeSpans": [{"scope": {"name": "eval-pipeline"}, "spans": spans}]}
        resource_spans = [OtelResourceSpan.model_validate(scoped)]
        self._send_request(self._api.opentelemetry.export_traces, resource_spans=resource_spans)

    def _delete_stale_scores(self, run: Run, conversations: SpooledRun) -> None:
        """Delete the scores of rows that are now unscored.

        Resuming runs an unfinished conversation again, so a row can lose its earlier score.
        """
        unscored = (
            _make_score_id(run, row)
            for report, rows in self.iter_conversations(conversations)
            for row in rows
            if report.transcript and row.score is None
        )
        for ids in self.iter_batches(unscored, SCORE_BATCH_SIZE):
            # List the existing scores first: each deletion takes one request and is asynchronous.
            page = self._send_request(
                self._api.scores.get_many, id=",".join(ids), limit=SCORE_BATCH_SIZE
            )
            for id in {score.id for score in page.data}.intersection(ids):
                self._send_request(self._api.scores.delete, score_id=id)

    def _send_request(self, send: Callable[..., Any], **body: object) -> Any:
        """Call `send`, retrying a 429 response after its Retry-After delay."""
        retrying = tenacity.Retrying(
            retry=lambda state: _get_retry_delay(state) is not None,
            wait=lambda state: _get_retry_delay(state) or 0,
            stop=tenacity.stop_after_attempt(MAX_RATE_LIMITED_ATTEMPTS),
            before_sleep=self._extend_idle_timeout,
            reraise=True,
        )
        try:
            response = retrying(send, **body, request_options=_NO_RETRIES)
        except ApiError as error:  # str(error) would start with all the response headers
            raise ConnectionError(f"HTTP {error.status_code}: {error.body}") from None
        self.last_active_at = clock.get_time()
        return response

    def _extend_idle_timeout(self, state: tenacity.RetryCallState) -> None:
        """Count a Retry-After delay as activity, so that the back end is not treated as hung."""
        self.last_active_at = clock.get_time() + state.upcoming_sleep


def _get_retry_delay(state: tenacity.RetryCallState) -> float | None:
    """Return the seconds to wait if the attempt got a 429 with Retry-After, else None."""
    error = state.outcome.exception() if state.outcome else None
    if not isinstance(error, ApiError) or error.status_code != 429:
        return None
    delay = parse_retry_after("", error.headers or {})
    return None if delay is None else min(delay, MAX_RETRY_DELAY_SECONDS)


def _get_setting(entry: Json, key: str) -> str:
    for value in (entry[key], *map(os.environ.get, _ENVIRONMENT_VARIABLES[key])):
        if value and value.strip():
            return str(value).strip()
    raise InputError(
        f"it has no {key}; write one in its entry, or set {_ENVIRONMENT_VARIABLES[key][-1]}"
    )


def _iter_score_batches(scores: Iterable[Json]) -> Iterator[list[CreateScoreRequest]]:
    """Group `scores` into as few requests as possible, because Langfuse Cloud limits their rate."""
    batch: list[CreateScoreRequest] = []
    remaining_bytes = MAX_REQUEST_BYTES
    for score in scores:
        size = len(json.dumps(score, default=str))
        if batch and (size > remaining_bytes or len(batch) == SCORE_BATCH_SIZE):
            yield batch
            batch, remaining_bytes = [], MAX_REQUEST_BYTES
        batch.append(CreateScoreRequest(**score))
        remaining_bytes -= size
    if batch:
        yield batch


def _make_trace_id(run: Run) -> str:
    return run.id.replace("-", "")


def _make_score_id(run: Run, row: Row) -> str:
    return compute_digest([run.id, row.conversation_group_id, row.turn_id, row.metric_identifier])


def _build_score(run: Run, row: Row, conversation: Conversation, *, is_on_turn: bool) -> Json:
    """Build a score request. Langfuse replaces an earlier score with the same id and timestamp."""
    fields = row._asdict() | {"expected_response": join_expected_responses(row, conversation)}
    comment = (
        f"result={row.result} | conversation_group_id={row.conversation_group_id} | "
        f"turn_id={row.turn_id or ''} | reason={truncate_text(row.reason, 1200)}"
    )
    target = {"traceId": _make_trace_id(run)}
    if is_on_turn:
        target["traceId"], target["observationId"] = make_turn_ids(run, row)
    return {
        "id": _make_score_id(run, row),
        **target,
        "timestamp": run.began_at,
        "name": truncate_text(row.metric_identifier, 200),
        "value": row.score,
        "dataType": "NUMERIC",
        "comment": replace_nul(comment),
        "metadata": {
            key: replace_nul(truncate_text(fields[key] or "", 8000)) for key in _METADATA_KEYS
        },
    }


BACKEND = LangfuseBackend
