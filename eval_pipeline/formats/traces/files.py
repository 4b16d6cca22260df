"""Finds and opens trace files: in a directory or under an S3 prefix, gzipped or not."""

import contextlib
import functools
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from eval_pipeline.model import InputError

HEAD_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"
_OTLP_START = re.compile(
    rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"(resource_?(spans|logs|metrics)|batches)"\s*:\s*\[\s*[{\]]', re.I
)
# Includes the collector's encodings that cannot be read, so that they are errors and not skipped.
_TRACE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".gz", ".zst", ".pb", ".binpb"}


class TraceFile(NamedTuple):
    """A file or S3 object. One that is not `is_required` is read only if it starts as OTLP JSON."""

    location: str
    open_raw: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    get_modified_ns: Callable[[], int]
    is_required: bool = True

    @contextlib.contextmanager
    def open_stream(self) -> Iterator[io.BufferedReader]:
        """Open the decompressed content. Raises InputError if it cannot be read."""
        try:
            with self.open_raw() as raw:
                stream = cast(io.BufferedReader, raw)
                if stream.peek(2).startswith(_GZIP_MAGIC):
                    stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), 2**18)
                yield stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.location}: corrupt or truncated gzip data: {error}") from None
        except OSError as error:
            raise InputError(f"{self.location}: {error.strerror}") from None


def starts_as_otlp(stream: io.BufferedReader) -> bool:
    """Return whether `stream` starts with an OTLP JSON request, without consuming it."""
    return bool(_OTLP_START.match(stream.peek(HEAD_BYTES)))


def is_trace_source(location: str) -> bool:
    """Return whether `location` is an S3 URL, OTLP JSON, or a directory that may have some.

    A directory with YAML files holds EvalSuites, unless OTLP JSON is directly in it too.
    """
    if location.startswith("s3://"):
        return True
    if os.path.isdir(location):
        paths = list(Path(location).glob("*"))
        return not any(path.suffix.lower() in (".yaml", ".yml") for path in paths) or any(
            path.is_file() and _is_otlp_file(path) for path in paths
        )
    # Reading a pipe would consume it.
    return os.path.isfile(location) and _is_otlp_file(Path(location))


def iter_trace_files(location: str, modified_since: datetime | None = None) -> Iterator[TraceFile]:
    """Yield the file `location`, or the files at any depth under it that are not hidden.

    Args:
        location: A file, a directory or `s3://BUCKET/PREFIX`.
        modified_since: S3 objects that were written before this time are skipped.

    Raises:
        InputError: A directory cannot be listed, or `location` is another kind of URL.
        StoreError: The prefix cannot be listed.
    """
    if re.match("s3://[^/]", location):
        yield from _iter_s3_files(location, modified_since)
    elif "://" in location:
        raise InputError(f"{location} is not a file, a directory or s3://BUCKET/PREFIX")
    elif os.path.isdir(location):
        yield from _iter_directory_files(Path(location))
    else:
        yield _build_local_file(Path(location))


def _is_otlp_file(path: Path) -> bool:
    with contextlib.suppress(InputError), _build_local_file(path).open_stream() as stream:
        return starts_as_otlp(stream)
    return False


def _build_local_file(path: Path, is_required: bool = True) -> TraceFile:
    return TraceFile(
        str(path), lambda: path.open("rb", 2**18), lambda: path.stat().st_mtime_ns, is_required
    )


def _iter_directory_files(root: Path) -> Iterator[TraceFile]:
    def raise_listing_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}")

    for directory, subdirectories, names in root.walk(
        on_error=raise_listing_error, follow_symlinks=True
    ):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            yield _build_local_file(directory / name, _has_trace_suffix(name))


def _iter_s3_files(url: str, modified_since: datetime | None) -> Iterator[TraceFile]:
    from eval_pipeline.store.s3 import S3ObjectStore

    bucket, _, path = url.removeprefix("s3://").partition("/")
    objects, directory = S3ObjectStore(f"s3://{bucket}"), path and path.rstrip("/") + "/"
    for key, modified_at in objects.iter_objects(path):
        # The prefix `traces` must not select `traces-staging/`.
        if key.endswith("/") or not (key == path or key.startswith(directory)):
            continue
        is_hidden = key != path and "/." in "/" + key.removeprefix(directory)
        if not is_hidden and (modified_since is None or modified_at >= modified_since):
            open_raw = functools.partial(objects.open_reader, key)
            get_modified_ns = functools.partial(int, modified_at.timestamp() * 1e9)
            is_required = key == path or _has_trace_suffix(key)
            yield TraceFile(objects.locate(key), open_raw, get_modified_ns, is_required)


def _has_trace_suffix(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _TRACE_SUFFIXES
