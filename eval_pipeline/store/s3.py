"""Objects under an S3 prefix. Credentials, region and endpoint come from boto3's defaults."""

import base64
import contextlib
import functools
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import boto3
import botocore.session
import tenacity
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader
from urllib3.exceptions import HTTPError

from eval_pipeline.model import StoreError
from eval_pipeline.store.lease_lock import LeaseLock
from eval_pipeline.store.locks import Lock

MAX_ATTEMPTS = 3
RETRY_DELAY_SECONDS = 0.2  # seconds before the first retry in `_call_with_retries`
_CONFIG = Config(
    connect_timeout=5,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
    max_pool_connections=32,
)
# A multipart upload holds about 8 MB in memory for each thread.
_TRANSFER_CONFIG = TransferConfig(max_concurrency=4)
# The loader is shared because parsing the service model dominates client creation. Clients are
# not shared, so that each resolves the current credentials.
_LOADER = create_loader()


class S3ObjectStore:
    """An `ObjectStore` at `s3://BUCKET/PREFIX`."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        with self._translate_errors("open", ""):
            try:
                self._client = _create_client()
            except ValueError as error:  # an endpoint that is not a URL
                raise StoreError(f"cannot open {self.locate('')}: {error}") from None
        # Managed transfers accept no IfNoneMatch argument, so an event handler adds it.
        self._create_only_keys: list[str] = []
        for operation in ("PutObject", "CopyObject", "CompleteMultipartUpload"):
            self._client.meta.events.register(
                f"provide-client-params.s3.{operation}",
                functools.partial(_add_precondition, self._create_only_keys),
            )

    def locate(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}"

    def read(self, key: str) -> bytes | None:
        with self._translate_errors("read", key, ignored_code="NoSuchKey"):
            return _call_with_retries(
                lambda: _read_body(self._client.get_object(**self._get_object_params(key)))
            )
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._translate_errors("write", key):
            self._client.put_object(**self._get_object_params(key), Body=content)

    @contextlib.contextmanager
    def open_reader(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            with self._translate_errors("read", key):
                _call_with_retries(
                    lambda: _copy_body(
                        self._client.get_object(**self._get_object_params(key)), file
                    )
                )
            yield file

    @contextlib.contextmanager
    def open_writer(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as spool:
            with open(spool.fileno(), "wb", closefd=False) as file:  # the block may close it
                yield file
            spool.seek(0)
            with self._translate_errors("write", key):
                self._client.upload_fileobj(
                    spool, **self._get_object_params(key), Config=_TRANSFER_CONFIG
                )

    def create(self, key: str, content: bytes) -> bool:
        with self._translate_errors("write", key, ignored_code="PreconditionFailed"):
            request = self._get_object_params(key) | {"Body": content, "IfNoneMatch": "*"}
            _call_with_retries(lambda: self._client.put_object(**request))
            return True
        return False

    def create_from_path(self, key: str, path: Path) -> bool:
        with path.open("rb") as file:
            return self.create_from_file(key, file)

    def create_from_file(self, key: str, file: IO[bytes]) -> bool:
        """Like `create`, with the whole content of `file`, which must have a file descriptor."""

        def upload_file() -> None:
            with open(file.fileno(), "rb", closefd=False) as body:  # the upload closes it
                body.seek(0)
                self._client.upload_fileobj(
                    body, **self._get_object_params(key), Config=_TRANSFER_CONFIG
                )

        return self._transfer_if_missing(key, upload_file)

    def create_copy(self, key: str, source_key: str) -> bool:
        source, target = self._get_object_params(source_key), self._get_object_params(key)
        return self._transfer_if_missing(
            key, lambda: self._client.copy(source, **target, Config=_TRANSFER_CONFIG)
        )

    def get_size(self, key: str) -> int | None:
        with self._translate_errors("read", key, ignored_code="404"):
            return int(self._client.head_object(**self._get_object_params(key))["ContentLength"])
        return None

    def list_names(self, prefix: str) -> list[str]:
        full_prefix, keys = f"{self._prefix}{prefix}/", []
        with self._translate_errors("list", prefix):
            for page in self._iter_pages(Prefix=full_prefix, Delimiter="/"):
                keys += [item["Key"] for item in page.get("Contents", ())]
                keys += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return sorted({key.removeprefix(full_prefix).rstrip("/") for key in keys} - {""})

    def iter_objects(self, key_prefix: str) -> Iterator[tuple[str, datetime]]:
        """Yield the key and modification time of each object whose key starts with `key_prefix`."""
        with self._translate_errors("list", key_prefix):
            for page in self._iter_pages(Prefix=self._prefix + key_prefix):
                for item in page.get("Contents", ()):
                    modified_at = datetime.fromisoformat(item["LastModified"])
                    yield item["Key"].removeprefix(self._prefix), modified_at

    def delete(self, key: str) -> None:
        with self._translate_errors("delete", key):
            self._client.delete_object(**self._get_object_params(key))

    def delete_prefix(self, prefix: str) -> None:
        with self._translate_errors("delete", prefix):
            # A page has at most 1,000 keys, which is as many as one request may delete.
            for page in self._iter_pages(Prefix=f"{self._prefix}{prefix}/"):
                if keys := [{"Key": item["Key"]} for item in page.get("Contents", ())]:
                    batch = {"Objects": keys, "Quiet": True}
                    response = self._client.delete_objects(Bucket=self._bucket, Delete=batch)
                    if errors := response.get("Errors"):  # S3 reports these with status 200
                        raise ClientError({"Error": errors[0]}, "DeleteObjects")

    def open_lock(self, key: str) -> Lock:
        return LeaseLock(self, key)

    def _transfer_if_missing(self, key: str, transfer: Callable[[], None]) -> bool:
        self._create_only_keys.append(self._prefix + key)
        try:
            with self._translate_errors("write", key, ignored_code="PreconditionFailed"):
                _call_with_retries(transfer)
                return True
            return False
        finally:
            self._create_only_keys.remove(self._prefix + key)

    def _iter_pages(self, **query: str) -> Iterator[Any]:
        paginator = self._client.get_paginator("list_objects_v2")
        yield from paginator.paginate(Bucket=self._bucket, **query)

    def _get_object_params(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextlib.contextmanager
    def _translate_errors(
        self, operation: str, key: str, ignored_code: str | None = None
    ) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, _IncompleteReadError) as error:
            if not ignored_code or _get_error_code(error) != ignored_code:
                raise StoreError(f"cannot {operation} {self.locate(key)}: {error}") from error


def _create_client() -> Any:
    session = botocore.session.get_session()
    session.register_component("data_loader", _LOADER)
    # Timestamps are unused, and parsing them dominates the CPU time of a listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    session.register("before-sign.s3.DeleteObjects", _add_md5)
    return boto3.Session(botocore_session=session).client("s3", config=_CONFIG)


def _add_precondition(create_only_keys: list[str], params: dict[str, Any], **_: object) -> None:
    if params["Key"] in create_only_keys:
        params["IfNoneMatch"] = "*"


def _add_md5(request: Any, **_: object) -> None:
    """boto3 now sends only a CRC32, and older S3 servers refuse a batch without an MD5."""
    md5 = hashlib.md5(request.body, usedforsecurity=False)
    request.headers["Content-MD5"] = base64.b64encode(md5.digest()).decode()


class _IncompleteReadError(Exception):
    """An object's body was truncated or failed its checksum."""


def _read_body(response: Any) -> bytes:
    try:
        return bytes(response["Body"].read())
    except (BotoCoreError, HTTPError) as error:
        raise _IncompleteReadError(error) from error


def _copy_body(response: Any, file: IO[bytes]) -> None:
    """Replace the content of `file` with the body of `response`, and rewind it."""
    file.seek(0)
    file.truncate()
    try:
        shutil.copyfileobj(response["Body"], file)
    except (BotoCoreError, HTTPError) as error:
        raise _IncompleteReadError(error) from error
    file.seek(0)


def _call_with_retries[T](send: Callable[[], T]) -> T:
    """Call `send`, retrying the two transient errors that boto3 does not retry."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=tenacity.wait_incrementing(RETRY_DELAY_SECONDS, RETRY_DELAY_SECONDS),
        reraise=True,
    )(send)


def _is_transient(error: BaseException) -> bool:
    """S3 returns ConditionalRequestConflict (409) for overlapping conditional writes to a key."""
    return (
        isinstance(error, _IncompleteReadError)
        or _get_error_code(error) == "ConditionalRequestConflict"
    )


def _get_error_code(error: BaseException) -> str | None:
    return error.response["Error"].get("Code", "") if isinstance(error, ClientError) else None
