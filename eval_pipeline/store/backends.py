"""Selection of the object store implementation for a location."""

import os
import re
from pathlib import Path

from eval_pipeline.model import InputError
from eval_pipeline.model.base import Location
from eval_pipeline.store.object_store import LocalObjectStore, ObjectStore


def is_directory_reference(reference: str, base_directory: Location = ".") -> bool:
    """Return whether `reference` names a directory or an S3 prefix, and not an evaluation.

    It does if it contains a slash, or is a directory in `base_directory` and not an alias.
    """
    if reference in ("last", "last-passed"):
        return False
    return "/" in reference or os.path.isdir(Path(base_directory, reference))


def open_object_store(location: Location) -> ObjectStore:
    """Open a local directory or `s3://BUCKET/PREFIX`. Raises InputError for any other URL."""
    path_or_url = os.fspath(location)
    if re.match("s3://[^/]", path_or_url):
        from eval_pipeline.store.s3 import S3ObjectStore

        return S3ObjectStore(path_or_url)
    # Another scheme, such as gs://, would silently become a local directory name.
    if re.match(r"[A-Za-z][\w+]+:/", path_or_url):
        raise InputError(f"{path_or_url} is neither a directory nor s3://BUCKET/PREFIX")
    return LocalObjectStore(Path(path_or_url))
