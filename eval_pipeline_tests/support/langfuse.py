"""A `StubServer` handler that simulates Langfuse's public API.

It follows the API definition that the SDK is generated from, and implements the
endpoints that the export uses.
"""

import base64
import re
from datetime import datetime
from urllib.parse import unquote

from aiohttp import web

PUBLIC_KEY, SECRET_KEY = "pk-lf-stub-server", "sk-lf-5ecret-0f-the-stub-server"
SCORE_KEYS = {
    "id", "traceId", "sessionId", "observationId", "datasetRunId", "name", "value", "comment",
    "metadata", "environment", "queueId", "dataType", "configId", "source", "timestamp",
}  # fmt: skip


class LangfuseStub:
    def __init__(self):
        self._scores, self._spans = {}, {}
        self.datasets, self.dataset_items = {}, {}
        self.rejected_score_name = None
        self.throttled_request_count = 0  # number of further requests that get a 429

    @property
    def scores(self):
        return list(self._scores.values())

    @property
    def spans(self):
        return list(self._spans.values())

    def __call__(self, request):
        credentials = base64.b64decode(
            request.headers["authorization"].removeprefix("Basic ")
        ).decode()
        if credentials != f"{PUBLIC_KEY}:{SECRET_KEY}":
            return web.json_response({"message": f"Invalid credentials {credentials}"}, status=401)
        if self.throttled_request_count:
            self.throttled_request_count -= 1
            return web.Response(
                text="rate limit exceeded", status=429, headers={"Retry-After": "0"}
            )
        if request.path == "/api/public/scores":
            return 413 if request.raw.content_length > 2**20 else self._accept_scores(request.body)
        if request.path == "/api/public/v3/scores":
            return self._find_scores(
                request.raw.query["id"].split(","), int(request.raw.query["limit"])
            )
        if request.raw.method == "DELETE":
            id = request.path.removeprefix("/api/public/scores/")
            self._scores = {key: score for key, score in self._scores.items() if key[0] != id}
            return web.Response(status=202)
        if "/dataset" in request.path:
            return self._handle_dataset_request(request)
        if request.path != "/api/public/otel/v1/traces":
            return 404
        assert request.headers["x-langfuse-ingestion-version"] == "4"
        for resource in request.body["resourceSpans"]:
            for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
                assert re.fullmatch(
                    "[0-9a-f]{32} [0-9a-f]{16}", "{traceId} {spanId}".format(**span)
                )
                values = {a["key"]: a["value"]["stringValue"] for a in span["attributes"]}
                self._spans[span["spanId"], span["startTimeUnixNano"]] = span | values
        return {}

    def _handle_dataset_request(self, request):
        body = request.body
        common = dict.fromkeys(("createdAt", "updatedAt"), "2026-01-01T00:00:00Z")
        if request.path == "/api/public/dataset-items":
            self.dataset_items[body["id"]] = body
            dataset_id = self.datasets[body["datasetName"]]["id"]
            fields = {"datasetId": dataset_id, "status": "ACTIVE", "mediaReferences": []}
            return body | common | fields
        if request.raw.method == "POST":
            assert body["name"] not in self.datasets
            fields = {"id": f"dataset-{len(self.datasets)}", "projectId": "p", "metadata": None}
            return self.datasets.setdefault(body["name"], body | common | fields)
        return self.datasets.get(unquote(request.raw.rel_url.raw_path.rpartition("/")[2]), 404)

    def _find_scores(self, ids, limit):
        matches = [
            {key: score[key] for key in ("id", "name", "value", "dataType", "timestamp")}
            | dict.fromkeys(("createdAt", "updatedAt"), score["timestamp"])
            | {"projectId": "project", "source": "API", "environment": "default"}
            for score in self.scores
            if score["id"] in ids
        ]
        return 400 if limit > 100 else {"data": matches[:limit], "meta": {"limit": limit}}

    def _accept_scores(self, scores):
        accepted = [score for score in scores if score["name"] != self.rejected_score_name]
        for score in accepted:
            assert score.keys() <= SCORE_KEYS and isinstance(score["value"], int | float)
            assert datetime.fromisoformat(score["timestamp"]).tzinfo
            # Langfuse replaces a score only if both the id and the timestamp match.
            self._scores[score["id"], score["timestamp"]] = score
        if rejected := len(scores) - len(accepted):
            errors = [{"message": "not in the score config"}] * rejected
            body = {"accepted": len(accepted), "rejected": rejected, "errors": errors}
            return web.json_response(body, status=207)
        return web.json_response({"message": "Accepted"}, status=202)
