"""Creating and finding evaluations."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Literal

import msgspec

from eval_pipeline.model import (
    Evaluation,
    InputError,
    Judgement,
    StoreError,
    Suite,
    Transcript,
    Verdict,
)
from eval_pipeline.model.base import Location
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.store.backends import open_object_store
from eval_pipeline.store.chunk_record import ChunkRecord
from eval_pipeline.store.journal import MAX_PARALLEL_REQUESTS
from eval_pipeline.store.layout import (
    FORMAT_VERSION,
    encode_path_segment,
    get_header_key,
    get_suite_prefix,
)
from eval_pipeline.store.object_store import LocalObjectStore, read_json
from eval_pipeline.store.record import Record, load_record
from eval_pipeline.store.suite_files import encode_settings, write_cases

DEFAULT_STORE = ".eval-pipeline"
LAST = "last"
MAX_READ_AHEAD = 64


class _Format(msgspec.Struct):
    version: int


def format_id_prefix(at: datetime) -> str:
    """Return the id prefix for the UTC time `at`. Ids of earlier evaluations sort before it."""
    return f"{at:%Y%m%dT%H%M%SZ}-{at.microsecond // 1000:03}"


def is_abbreviation(part: str, id: str) -> bool:
    """Return whether `part` is a non-empty prefix or suffix of `id`."""
    return bool(part) and (id.startswith(part) or id.endswith(part))


class Store:
    """The evaluations at `location`, which defaults to $EVAL_PIPELINE_STORE, then DEFAULT_STORE.

    Construction and every method raise StoreError if the store is unavailable or damaged.
    """

    def __init__(self, location: Location | None = None) -> None:
        self.files = open_object_store(
            location or os.environ.get("EVAL_PIPELINE_STORE") or DEFAULT_STORE
        )
        self.location = self.files.locate("").rstrip("/")
        self._format = read_json(self.files, "format.json", _Format)
        if self._format and self._format.version > FORMAT_VERSION:
            raise StoreError(
                f"{self.location} has format version {self._format.version}, and this release "
                f"reads up to {FORMAT_VERSION}; upgrade eval-pipeline"
            )

    def create(self, suite: Suite, origin: str, labels: dict[str, str] | None = None) -> Record:
        """Store `suite` as a new evaluation, without validating it."""
        self._initialize_store()
        now = datetime.now(UTC)
        id = format_id_prefix(now) + secrets.token_hex(3)
        evaluation = Evaluation(
            id,
            suite.name,
            now,
            suite.compute_fingerprint(),
            origin,
            suite.platform,
            labels=labels or {},
            format=FORMAT_VERSION,
        )
        record = Record(self.files, evaluation)
        self.files.write(f"{record.prefix}/suite.json", encode_settings(suite))
        return self._publish_record(record, suite)

    def create_revision(
        self,
        parent: Record,
        suite: Suite,
        get_rows: Callable[[ChunkRecord], Iterable[Transcript | Judgement]],
        purpose: Literal["resume", "rescore"],
        origin: str,
        labels: dict[str, str] | None = None,
    ) -> Record:
        """Create the next revision of `parent`. `get_rows` supplies each chunk's initial rows."""
        self._initialize_store()
        base_id, suite_json = get_original_id(parent.id), encode_settings(suite)
        prefix, revision_number = (
            get_suite_prefix(parent.evaluation.platform, parent.evaluation.suite),
            2,
        )
        while not self.files.create(
            f"{prefix}/{base_id}-r{revision_number:03}/suite.json", suite_json
        ):
            revision_number += 1
        evaluation = msgspec.structs.replace(
            parent.evaluation,
            id=f"{base_id}-r{revision_number:03}",
            created_at=datetime.now(UTC),
            # A resume's stored cases can be in sampling order, which its files are not.
            fingerprint=(
                parent.evaluation.fingerprint
                if purpose == "resume"
                else suite.compute_fingerprint()
            ),
            origin=origin,
            purpose=purpose,
            revises=parent.id,
            labels=labels or {},
            format=FORMAT_VERSION,
        )
        record = Record(self.files, evaluation)
        record.suite = suite
        for chunk in record.iter_chunks():
            for row in get_rows(chunk):
                chunk.work_log.add_row(row)
            chunk.work_log.journal.flush()
        return self._publish_record(record, suite)

    def list_ids(self) -> list[str]:
        """Return the id of every evaluation, oldest first."""
        names = self.files.list_names("evaluations")
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def list_suite_ids(self, platform: str | None, suite: str) -> list[str]:
        return self.files.list_names(get_suite_prefix(platform, suite))

    def list_ids_by_suite_name(self, suite: str) -> list[str]:
        """Return the evaluation ids of every suite with this name, on any Platform."""
        prefixes = (
            f"suites/{name}/{encode_path_segment(suite)}"
            for name in self.files.list_names("suites")
        )
        return sorted(id for prefix in prefixes for id in self.files.list_names(prefix))

    def get(self, id: str) -> Record | None:
        """Return the evaluation with exactly this id, or None."""
        return load_record(self.files, id)

    def find(self, id: str) -> Record:
        """Return the evaluation for an id, a unique prefix or suffix of one, or `last`.

        Raises InputError unless exactly one evaluation matches.
        """
        if id != LAST and (record := self.get(id)):
            return record
        ids = self.list_ids()
        matches = (
            ids[-1:] if id == LAST else [full_id for full_id in ids if is_abbreviation(id, full_id)]
        )
        if len(matches) == 1 and (record := self.get(matches[0])):
            return record
        if matches:
            raise InputError(f"{id!r} matches {len(matches)} evaluations, such as {matches[-1]}")
        raise InputError(
            f"no evaluation {id!r} in {self.location}; `eval-pipeline list` shows them"
        )

    def iter_history(self, platform: str | None, suite: str) -> Iterator[Record]:
        """Yield a suite's evaluations, newest first."""
        return self.iter_records(self.list_suite_ids(platform, suite)[::-1])

    def iter_passed_records(
        self, platform: str | None, suite: str, before: str | None
    ) -> Iterator[Record]:
        """Yield a suite's passed evaluations, newest first, with ids less than `before` if set."""
        prefix = get_suite_prefix(platform, suite)

        def get_id_if_passed(id: str) -> str | None:
            verdict = read_json(self.files, f"{prefix}/{id}/verdict.json", Verdict)
            return id if verdict and verdict.outcome == "passed" else None

        ids = [id for id in self.list_suite_ids(platform, suite) if not before or id < before]
        return filter(None, map(self.get, _read_ahead(get_id_if_passed, ids[::-1])))

    def iter_records(self, ids: Sequence[str]) -> Iterator[Record]:
        """Yield the evaluations with these `ids`, reading headers and verdicts in parallel."""

        def load_with_verdict(id: str) -> Record | None:
            record = self.get(id)
            if record:
                _ = record.verdict  # cached while on this reader thread
            return record

        return _read_ahead(load_with_verdict, ids)

    def _initialize_store(self) -> None:
        if self._format and self._format.version == FORMAT_VERSION:
            return
        # Transcripts are stored unmasked, so a newly created store is excluded from git.
        if isinstance(self.files, LocalObjectStore) and not self.files.list_names("."):
            self.files.create(".gitignore", b"*\n")
        self.files.write("format.json", msgspec.json.encode(_Format(FORMAT_VERSION)))
        self._format = _Format(FORMAT_VERSION)

    def _publish_record(self, record: Record, suite: Suite) -> Record:
        """Write the header last, so that readers never find a partly created evaluation."""
        write_cases(self.files, record.prefix, suite)
        self.files.write(get_header_key(record.id), msgspec.json.encode(record.evaluation))
        record.suite, record.verdict = suite, None
        return record


def _read_ahead[T](read: Callable[[str], T | None], ids: Sequence[str]) -> Iterator[T]:
    """Yield non-None `read(id)` values in order. Batches start small, as callers often stop."""
    start, batch_size = 0, 1
    while start < len(ids):
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            batch = list(executor.map(read, ids[start : start + batch_size]))
        yield from filter(None, batch)
        start, batch_size = start + batch_size, min(4 * batch_size, MAX_READ_AHEAD)
