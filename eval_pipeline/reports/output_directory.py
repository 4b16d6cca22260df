"""Copies of an evaluation's reports in the output directory that the user chose.

A hidden index there lists the SHA-256 of each copy. Only files that match it are replaced.
"""

import contextlib
import hashlib
import io
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, cast

import msgspec

from eval_pipeline.model import InputError, StoreError
from eval_pipeline.model.base import Location
from eval_pipeline.store import Record
from eval_pipeline.store.backends import open_object_store
from eval_pipeline.store.object_store import ObjectStore, read_json

log = logging.getLogger(__name__)

INDEX_NAME = ".eval-pipeline-reports.json"
BASELINE_DIRECTORY = ".eval-pipeline-baseline"
"""Keeps the files that a baseline needs, after `invalidate_reports` has removed them."""
_SUBDIRECTORIES_NAME = ".eval-pipeline-suites.json"
_SCORE_NAME = "score.json"
_BASELINE_NAMES = "results.parquet", _SCORE_NAME
_NAMES = "results.parquet", "results.json", "junit.xml", "report.html", "summary.md", _SCORE_NAME
_EVALUATION_ID = re.compile(rb'\{\n  "evaluation": "([^"]+)"')
_SIGNATURES = {  # of the reports that do not contain the evaluation id
    "junit.xml": b'\n<testsuite name="evalsuite" tests="',
    "results.json": b'\n    "guardrailBlocked": ',
}
_SIGNATURE_SEARCH_BYTES = 16 * 2**20
_UNFINISHED = b'{"verdict": "inconclusive", "reason": "the run did not finish", "passed": false}\n'
NOT_STARTED = b'{"verdict": "inconclusive", "reason": "the run did not start", "passed": false}\n'


def reset_output_directory(location: Location) -> str:
    """Delete an earlier run's reports, so that a killed run cannot leave a pass behind.

    Args:
        location: A directory or an S3 prefix.

    Returns:
        The absolute location.

    Raises:
        InputError: The location cannot be used, or a report would replace a user's file.
    """
    output = open_object_store(location)
    try:
        own_digests = _require_own_files(output)
        _write_copies(output, {_SCORE_NAME: io.BytesIO(_UNFINISHED)}, own_digests)
        for name in _NAMES[:-1]:
            output.delete(name)
        if output.list_names(BASELINE_DIRECTORY):
            output.delete_prefix(BASELINE_DIRECTORY)
    except StoreError as error:
        raise InputError(f"--output-dir: {error}") from None
    return output.locate("")


def reset_subdirectories(root: str, names: Sequence[str]) -> list[str]:
    """Apply `reset_output_directory` to each of `names` in `root`, or to none if one is unusable.

    The names are stored for `invalidate_reports`. Returns the absolute locations.
    """
    locations = [f"{root}/{name}" for name in names]
    try:
        for location in locations:
            _require_own_files(open_object_store(location))
        open_object_store(root).write(_SUBDIRECTORIES_NAME, msgspec.json.encode(names))
    except StoreError as error:
        raise InputError(f"--output-dir: {error}") from None
    return list(map(reset_output_directory, locations))


def invalidate_reports(location: Location) -> None:
    """Remove an earlier run's reports from `location`, because the current run could not start.

    `score.json` then says so. The directory remains usable as a baseline, and users' files are
    kept. Errors are logged, so that they do not replace the error of the run.
    """
    try:
        output = open_object_store(location)
    except InputError:  # no run can have written to this location
        return
    try:
        _invalidate_directory(output)
        for name in read_json(output, _SUBDIRECTORIES_NAME, list[str]) or ():
            _invalidate_directory(open_object_store(f"{location}/{name}"))
    except StoreError as error:
        log.warning("--output-dir may still have an earlier run's reports: %s", error)


@contextlib.contextmanager
def invalidate_reports_on_error(location: Location | None) -> Iterator[None]:
    """Call `invalidate_reports` if the block raises and `location` is set."""
    try:
        yield
    except BaseException:
        if location:
            invalidate_reports(location)
        raise


def _invalidate_directory(output: ObjectStore) -> None:
    own_digests, foreign_names = _inspect_files(output)
    if not own_digests:
        return
    deleted_names = {name for name in _NAMES[:-1] if output.get_size(name)} - set(foreign_names)
    if _SCORE_NAME in foreign_names:
        deleted_names -= set(_BASELINE_NAMES)
    elif output.read(_SCORE_NAME) not in (None, b"", _UNFINISHED, NOT_STARTED):
        for name in filter(output.get_size, _BASELINE_NAMES):
            with (
                output.open_reader(name) as source,
                output.open_writer(f"{BASELINE_DIRECTORY}/{name}") as target,
            ):
                shutil.copyfileobj(source, target)
        _write_copies(output, {_SCORE_NAME: io.BytesIO(NOT_STARTED)}, own_digests)
    for name in deleted_names:
        output.delete(name)


def _require_own_files(output: ObjectStore) -> list[str]:
    """Return the digests of the copies in `output`. Raises InputError if it has a user's file."""
    own_digests, foreign_names = _inspect_files(output)
    if foreign_names:
        raise InputError(
            f"--output-dir: a report would replace {output.locate(name)}, which eval-pipeline "
            "did not write or which was edited; move it, or choose another directory"
            for name in foreign_names
        )
    return own_digests


def copy_reports(record: Record, location: Location) -> ObjectStore:
    """Copy the stored reports to `location`, which `reset_output_directory` has prepared.

    A file that another program has written there in the meantime is kept.
    """
    output = open_object_store(location)
    own_digests, foreign_names = _inspect_files(output)
    for name in foreign_names:
        log.warning(
            "%s was written by another program and is kept; the report is at %s",
            output.locate(name),
            record.reports.locate_file(name),
        )
    names = [name for name in record.reports.list_names() if name not in foreign_names]
    with contextlib.ExitStack() as stack:
        sources = {name: stack.enter_context(record.reports.open_reader(name)) for name in names}
        _write_copies(output, sources, own_digests)
    return output


def _inspect_files(output: ObjectStore) -> tuple[list[str], list[str]]:
    """Return the digests of the copies in `output`, and the names of other programs' files."""
    digests = {}
    for name in _NAMES:
        if output.get_size(name):
            with output.open_reader(name) as file:
                digests[name] = _hash_file(file)
    index = _read_index(output)
    if index is None and _SCORE_NAME in digests:
        # A copy of a report directory without its hidden files, such as a CI artifact.
        score = _read_ends(output, _SCORE_NAME)
        index = [
            digest
            for name, digest in digests.items()
            if _is_report(name, _read_ends(output, name), score)
        ]
    foreign_names = [name for name, digest in digests.items() if digest not in (index or ())]
    return [digest for name, digest in digests.items() if name not in foreign_names], foreign_names


def _write_copies(
    output: ObjectStore, sources: Mapping[str, IO[bytes]], old_digests: Iterable[str]
) -> None:
    """The index first lists old and new copies, so that a kill cannot make either look foreign."""
    digests = [*old_digests, *map(_hash_file, sources.values())]
    output.write(INDEX_NAME, msgspec.json.encode(digests))
    for name, source in sources.items():
        source.seek(0)
        with output.open_writer(name) as target:
            shutil.copyfileobj(source, target)


def _read_ends(output: ObjectStore, name: str) -> bytes:
    """Return the start and the end of a file, which is where a report's signature is."""
    with output.open_reader(name) as file:
        start = file.read(_SIGNATURE_SEARCH_BYTES)
        file.seek(max(len(start), file.seek(0, io.SEEK_END) - _SIGNATURE_SEARCH_BYTES))
        return start + file.read()


def _read_index(output: ObjectStore) -> list[str] | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(output.read(INDEX_NAME) or b"", type=list[str])
    return None


def _is_report(name: str, content: bytes, score: bytes) -> bool:
    """Return whether `content` is recognizable as a report that accompanies the `score` file."""
    if name == _SCORE_NAME and content in (_UNFINISHED, NOT_STARTED):
        return True
    if not (match := _EVALUATION_ID.match(score)) or b'\n  "meanScore": ' not in score:
        return False
    return _SIGNATURES.get(name, match[1]) in content


def _hash_file(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()
