"""The S3 bucket that tenants share. The pipeline only reads manifests and only writes reports."""

import contextlib
import functools
import mimetypes
import uuid
from datetime import UTC
from typing import Self

import msgspec
from botocore.exceptions import ClientError

from eval_pipeline.cluster.target import Target
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.evalsuite.resources import EvalSuite
from eval_pipeline.formats.validation import validate
from eval_pipeline.model import Evaluation, InputError, Json, StoreError
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.store import Record
from eval_pipeline.store.s3 import S3ObjectStore

MAX_MANIFEST_BYTES = 32 * 2**20
SCORE_FILE, HTML_REPORT_FILE = "score.json", "report.html"


class ReportsBucket(S3ObjectStore):
    @classmethod
    @functools.cache
    def from_name(cls, name: str | None) -> Self:
        """Return the cached client for bucket `name`. Raise StoreError if `name` is empty."""
        if not name:
            raise StoreError("no reports bucket is configured")
        bucket = cls(f"s3://{name}")
        for operation in ("PutObject", "CreateMultipartUpload"):
            bucket._client.meta.events.register(
                f"provide-client-params.s3.{operation}", _set_content_type
            )
        return bucket

    def read_manifest(self, target: Target) -> bytes:
        """Return the manifest of `target`.

        Raises:
            InputError: It is missing, is not readable or exceeds MAX_MANIFEST_BYTES.
            StoreError: The S3 request failed.
        """
        key = _build_manifest_key(target)
        with self._translate_errors("read", key):
            try:
                response = self._client.get_object(**self._get_object_params(key))
            except ClientError as error:
                # Without s3:ListBucket, AWS returns AccessDenied for a missing key.
                if error.response["Error"].get("Code") in ("NoSuchKey", "AccessDenied"):
                    raise InputError(f"{self.locate(key)} is missing, or may not be read") from None
                raise
            # `with body` returns the raw stream, which skips checksums and raises other error
            # types.
            with contextlib.closing(response["Body"]) as body:
                if response["ContentLength"] > MAX_MANIFEST_BYTES:
                    limit = f"{MAX_MANIFEST_BYTES // 2**20} MiB"
                    raise InputError(f"{self.locate(key)}: larger than the limit of {limit}")
                return bytes(body.read())

    def fetch_manifest_etag(self, target: Target) -> str:
        """Return the manifest's ETag without downloading it, or "" if it is missing."""
        key = _build_manifest_key(target)
        with self._translate_errors("read", key):
            try:
                return str(self._client.head_object(**self._get_object_params(key))["ETag"])
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (403, 404):
                    return ""
                raise

    def upload_reports(self, record: Record, extra_fields: Json) -> str:
        """Upload the reports that do not exist yet, and return the URL of `report.html`.

        `extra_fields` is merged into `score.json`. That file is uploaded last, so a prefix that
        contains it is complete.

        Raises:
            StoreError: A report is missing from the store, or the bucket cannot be written.
        """
        evaluation = record.evaluation
        prefix = f"{evaluation.platform}/runs/{evaluation.suite}/{build_run_id(evaluation)}"
        url = self.locate(f"{prefix}/{HTML_REPORT_FILE}")
        for name in sorted({*record.reports.list_names(), HTML_REPORT_FILE} - {SCORE_FILE}):
            with record.reports.open_reader(name) as file:
                self.create_from_file(f"{prefix}/{name}", file)
        if (content := record.reports.read_file(SCORE_FILE)) is None:
            raise StoreError(f"{record.reports.locate_file(SCORE_FILE)} is missing")
        score = msgspec.json.decode(content) | extra_fields | {"reportUrl": url}
        self.create(f"{prefix}/{SCORE_FILE}", encode_pretty_json(score))
        return url


def fetch_deployed_fingerprint(target: Target, bucket: str | None) -> str:
    """Return the fingerprint of `target` and its current manifest.

    If the manifest is missing or too large, return "", which matches no verdict.
    """
    try:
        manifest = (
            ReportsBucket.from_name(bucket).read_manifest(target) if target.manifest_name else None
        )
    except InputError:
        return ""
    return target.compute_fingerprint(manifest)


def _set_content_type(params: Json, **_: object) -> None:
    """Set Content-Type. S3 infers none, so a browser would download the HTML report."""
    params["ContentType"] = mimetypes.guess_type(params["Key"])[0] or "application/octet-stream"


def _build_manifest_key(target: Target) -> str:
    spec = validate(Document(target.title, target.suite), EvalSuite).spec
    return f"{spec.platformRef.name}/manifests/{spec.casesFromManifest}"


def build_run_id(evaluation: Evaluation) -> str:
    """Return a key segment that is equal on every attempt, which makes publishing idempotent."""
    run_uuid = uuid.uuid5(uuid.NAMESPACE_URL, f"eval-pipeline:{evaluation.id}")
    return f"{evaluation.created_at.astimezone(UTC):%Y%m%dT%H%M%SZ}-{run_uuid}"
