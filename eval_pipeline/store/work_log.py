"""The transcripts and judgements of one evaluation."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from eval_pipeline.model import Frozen, Judgement, Score, Transcript, Trial
from eval_pipeline.store.events import StoredTranscript, convert_from_events, convert_to_events
from eval_pipeline.store.journal import Journal
from eval_pipeline.store.layout import FORMAT_VERSION
from eval_pipeline.store.object_store import ObjectStore
from eval_pipeline.store.outdated_judgements import invalidate_outdated

JudgementKey = tuple[str, str | None, str, int, str | None]
"""Transcript id, turn id, metric id, reference index and judge id."""


def get_judgement_key(judgement: Judgement) -> JudgementKey:
    """Return the key under which `WorkLog.get_judgement` finds `judgement`."""
    return (
        judgement.transcript,
        judgement.turn,
        judgement.metric,
        judgement.reference,
        judgement.judge,
    )


class _SkippedJudgement(Frozen, frozen=True, tag="Judgement"):
    """Decodes none of a judgement's fields."""


@dataclass
class _Index:
    transcripts: dict[Trial, Transcript] = field(default_factory=dict)
    judgements: dict[JudgementKey, Judgement] = field(default_factory=dict)

    def add_row(self, row: Transcript | Judgement) -> None:
        """Only an unknown outcome is replaced, so a retry cannot overturn a failed case."""
        if isinstance(row, Transcript):
            if row.trial not in self.transcripts or not self.transcripts[row.trial].complete:
                self.transcripts[row.trial] = row
        else:
            key = get_judgement_key(row)
            if key not in self.judgements or not isinstance(self.judgements[key].outcome, Score):
                self.judgements[key] = row


class WorkLog:
    """An indexed journal of transcripts and judgements, read from the store on first use.

    That first use raises StoreError if the journal is unreadable or damaged.
    """

    def __init__(
        self, files: ObjectStore, prefix: str, format_version: int = FORMAT_VERSION
    ) -> None:
        self._has_events = format_version > 1
        row_type = (StoredTranscript if self._has_events else Transcript) | Judgement
        self.journal = Journal(files, prefix, row_type, compress=self._has_events)

    def get_transcript(self, trial: Trial) -> Transcript | None:
        return self._index.transcripts.get(trial)

    def has_transcript(self, trial: Trial) -> bool:
        return trial in self._index.transcripts

    def count_transcripts(self) -> int:
        return len(self._index.transcripts)

    def iter_transcripts(self) -> Iterator[Transcript]:
        return iter(self._index.transcripts.values())

    def read_transcripts(self) -> Mapping[Trial, Transcript]:
        """Return the transcripts. If the journal is unread, its judgements are skipped."""
        if "_index" in self.__dict__ or not self._has_events:
            return self._index.transcripts
        index = _Index()
        for row in self.journal.read(row_type=StoredTranscript | _SkippedJudgement):
            if isinstance(row, StoredTranscript):
                index.add_row(convert_from_events(row))
        return index.transcripts

    def get_judgement(self, key: JudgementKey) -> Judgement | None:
        return self._index.judgements.get(key)

    def iter_judgements(self) -> Iterator[Judgement]:
        return iter(self._index.judgements.values())

    def iter_rows(self) -> Iterator[Transcript | Judgement]:
        """Yield every transcript, then every judgement."""
        return itertools.chain(self.iter_transcripts(), self.iter_judgements())

    def add_row(self, row: Transcript | Judgement) -> None:
        """Append `row`. It is persisted when `journal` is next flushed."""
        self.journal.append(
            convert_to_events(row) if self._has_events and isinstance(row, Transcript) else row
        )
        self._index.add_row(row)

    def load_rows(self) -> None:
        """Read the journal now, if it is unread. Call this before sharing the log with a thread."""
        _ = self._index

    def invalidate_cache(self) -> None:
        """Flush pending rows and drop the index, so that other processes' rows become visible."""
        self.journal.flush()
        self.__dict__.pop("_index", None)

    @cached_property
    def _index(self) -> _Index:
        index = _Index()
        rows = (
            convert_from_events(row) if isinstance(row, StoredTranscript) else row
            for row in self.journal.read()
        )
        for row in invalidate_outdated(rows):
            index.add_row(row)
        return index
