"""Finding an earlier revision's rows for the chunks of a suite whose cases may have changed."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import IO

import msgspec

from eval_pipeline.model import Case, Judgement, StoreError, Suite, Transcript
from eval_pipeline.store import ChunkRecord, Record


class StoredCase(msgspec.Struct, array_like=True, gc=False):
    """A case as a revision stored it, with the rows of its trials."""

    case: Case
    transcripts: list[Transcript]
    judgements: list[Judgement]


class RevisionReader:
    """Groups the rows of `revision` by the chunks of `suite`. Reads raise StoreError.

    If the two are chunked differently, one pass regroups the rows in a temporary file, which
    `exit_stack` closes. So the time stays linear even if the cases were shuffled.
    """

    def __init__(self, revision: Record, suite: Suite, exit_stack: contextlib.ExitStack) -> None:
        self.revision, self._suite, self._exit_stack = revision, suite, exit_stack

    def read_cases(self, chunk_index: int) -> dict[str, StoredCase]:
        """Return, by id, stored cases that include all of those in that chunk of the suite."""
        revision, suite = self.revision, self._suite
        if revision.suite.cases is suite.cases or revision.count_chunks() == suite.chunk_count == 1:
            return _group_by_case(revision.get_chunk(chunk_index))
        spool, extents = self._regrouped
        stored_cases = {}
        for offset, size in extents.get(chunk_index, ()):
            spool.seek(offset)
            for stored in msgspec.json.decode(spool.read(size), type=list[StoredCase]):
                stored_cases[stored.case.id] = stored
        return stored_cases

    @cached_property
    def _regrouped(self) -> tuple[IO[bytes], dict[int, list[tuple[int, int]]]]:
        """The temporary file, and the offset and size of its blocks for each chunk index."""
        extents: dict[int, list[tuple[int, int]]] = {}
        try:
            spool = self._exit_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for chunk_index, block in self._iter_blocks():
                extents.setdefault(chunk_index, []).append((spool.tell(), spool.write(block)))
            spool.flush()
        except OSError as error:
            raise StoreError(f"cannot write a temporary file: {error.strerror}") from error
        return spool, extents

    def _iter_blocks(self) -> Iterator[tuple[int, bytes]]:
        chunk_indexes = {
            case.id: index
            for index, chunk in enumerate(self._suite.iter_chunks())
            for case in chunk.cases
        }
        for chunk in self.revision.iter_chunks():
            groups: dict[int, list[StoredCase]] = {}
            for case_id, stored in _group_by_case(chunk).items():
                if stored.transcripts and case_id in chunk_indexes:
                    groups.setdefault(chunk_indexes[case_id], []).append(stored)
            yield from ((index, msgspec.json.encode(group)) for index, group in groups.items())


def _group_by_case(chunk: ChunkRecord) -> dict[str, StoredCase]:
    stored_cases = {case.id: StoredCase(case, [], []) for case in chunk.suite.cases}
    by_transcript_id = {}
    for transcript in chunk.work_log.iter_transcripts():
        if stored := stored_cases.get(transcript.trial.case):
            stored.transcripts.append(transcript)
            by_transcript_id[transcript.id] = stored
    for judgement in chunk.work_log.iter_judgements():
        if stored := by_transcript_id.get(judgement.transcript):
            stored.judgements.append(judgement)
    return stored_cases
