"""Read an evaluation back from its report files, in a report directory or in the store."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, groupby
from typing import Any, NamedTuple, Self

import msgspec

from eval_pipeline.model import Frozen, InputError, Json, Result, StoreError, ToolCall, Trial
from eval_pipeline.model.base import Location
from eval_pipeline.model.conversation import restore_events
from eval_pipeline.model.events import Event
from eval_pipeline.model.labels import LabelSummary
from eval_pipeline.model.statistics import LAST_PASSED, Comparison
from eval_pipeline.model.verdict import CaseOutcome, Outcome
from eval_pipeline.reports.masking import MASK
from eval_pipeline.reports.output_directory import BASELINE_DIRECTORY, NOT_STARTED
from eval_pipeline.stats.comparison_side import TurnTexts
from eval_pipeline.store import Record
from eval_pipeline.store.backends import open_object_store
from eval_pipeline.store.layout import encode_path_segment
from eval_pipeline.store.object_store import ObjectStore, read_json
from eval_pipeline.store.record import load_record
from eval_pipeline.store.revisions import iter_revisions

PANEL_METADATA_KEY = b"eval_pipeline.panel"
"""The key in the metadata of `results.parquet` for the result of `summarize_panel`."""
_SCORE_FILE, _RESULTS_FILE = "score.json", "results.parquet"
_SNAPSHOT_DIRECTORY = "baseline"  # of an evaluation: the files of its baseline directory
_BATCH_ROW_COUNT = 1000
_RESULT_COLUMNS = (
    *("evaluation", "agent", "repeat", "case", "turn", "metric"),
    *("status", "score", "threshold", "case_outcome"),
)
_DEFINITION_COLUMNS = "query", "expected", "check_options", "required", "tags"
_TEXT_COLUMNS = "reason", "response", "reasoning", "tool_calls", "contexts", "state", "messages"


class _Score(Frozen, frozen=True):
    verdict: Outcome
    reason: str
    evaluation: str | None = None  # None while the run that owns the directory is unfinished
    agents: dict[str, float] = {}
    estimate: Json | None = None
    baseline: Comparison | None = None
    labels: LabelSummary | None = None


class SavedTurn(NamedTuple):
    """A query and its reply. `response` is None without a reply, `tool_calls` if not reported.

    `events` is the whole conversation including its history, or empty for one query and reply.
    """

    query: str
    response: str | None
    reasoning: str | None
    tool_calls: tuple[ToolCall, ...] | None
    contexts: tuple[str, ...] = ()
    state: Any = None
    events: tuple[Event, ...] = ()


class SavedDefinition(NamedTuple):
    """A case's definition, without what is masked. See `ComparisonSide.add_definition`."""

    texts: Sequence[TurnTexts] | None
    options: dict[tuple[str | None, str], object]
    is_required: bool
    tags: tuple[str, ...]


class SavedTrial(NamedTuple):
    """A trial's results, and by turn id each turn that has a result."""

    trial: Trial
    outcome: CaseOutcome
    results: Sequence[Result]
    turns: dict[str, SavedTurn]
    definition: SavedDefinition | None = None  # None in the reports of earlier releases


class SavedReport:
    """The report files of a finished evaluation. Construction and methods raise InputError.

    Its texts were masked for that evaluation's suite. Mask them again for another suite's report.

    Attributes:
        location: The directory or S3 prefix of the files.
        evaluation_id: The evaluation's id.
        outcome: Its verdict.
        agent_names: Its agents, in the suite's order.
        is_estimate: Whether it stopped early.
        comparison: Its comparison with its own baseline, if it had one.
        labels: The human labels that its verdict depends on, if any.
    """

    def __init__(self, files: ObjectStore, prefix: str = "") -> None:
        self._files, self._prefix = files, prefix and f"{prefix}/"
        self.location = files.locate(prefix).rstrip("/")
        try:
            score = read_json(files, self._prefix + _SCORE_FILE, _Score)
        except StoreError as error:
            raise InputError(str(error)) from None
        if score is None:
            raise InputError(
                f"{self.location} has no {_SCORE_FILE}; expected the reports of --output-dir"
            )
        if score.evaluation is None or score.reason == "interrupted":
            raise InputError(f"{self.location}: the run that wrote these reports did not finish")
        self.evaluation_id, self.outcome = score.evaluation, score.verdict
        self.comparison, self.labels = score.baseline, score.labels
        self.agent_names, self.is_estimate = list(score.agents), score.estimate is not None

    @classmethod
    def from_directory(
        cls, location: Location, suite_name: str | None = None, *, is_baseline: bool = False
    ) -> Self:
        """Open a report directory, or its subdirectory for `suite_name` if it has one.

        If `is_baseline`, a later run that could not start is ignored.
        """
        files, prefix = open_object_store(location), encode_path_segment(suite_name)
        if os.path.isfile(location):
            raise InputError(f"{location} is a file; expected the directory of --output-dir")
        try:
            has_subdirectory = suite_name and files.get_size(f"{prefix}/{_SCORE_FILE}")
            prefix = prefix if has_subdirectory else ""
            if is_baseline and files.read(posixpath.join(prefix, _SCORE_FILE)) == NOT_STARTED:
                prefix = posixpath.join(prefix, BASELINE_DIRECTORY)
        except StoreError as error:
            raise InputError(str(error)) from None
        return cls(files, prefix)

    @property
    def started_at(self) -> datetime:
        """When the evaluation's first revision started, to the second."""
        return datetime.fromisoformat(self.evaluation_id.partition("-")[0])

    def iter_trials(self, *, with_text: bool = True) -> Iterator[SavedTrial]:
        """Yield the trials by case, agent and repeat, reading one batch of rows at a time.

        Without `with_text`, reasons are empty and there are no turns.
        """
        columns = *_RESULT_COLUMNS, *_DEFINITION_COLUMNS, *(_TEXT_COLUMNS if with_text else ())
        rows = chain.from_iterable(self._iter_batches(columns))
        for trial, group in groupby(rows, lambda r: Trial(r["agent"], r["repeat"], r["case"])):
            yield _build_trial(trial, list(group))

    def read_panel(self) -> tuple[dict[str, str], str | None]:
        """Return the result of `summarize_panel`. Reports of earlier releases have no judges."""
        with self._open_results() as parquet:
            if encoded := (parquet.schema_arrow.metadata or {}).get(PANEL_METADATA_KEY):
                return msgspec.json.decode(encoded, type=tuple[dict[str, str], str | None])
        return {}, None

    def save_snapshot(self, record: Record) -> None:
        """Copy the files to `record`, as the directory may change. Raises StoreError."""
        for name in (_RESULTS_FILE, _SCORE_FILE):  # the score marks the copy as complete
            with (
                self._files.open_reader(self._prefix + name) as source,
                record.files.open_writer(f"{record.prefix}/{_SNAPSHOT_DIRECTORY}/{name}") as target,
            ):
                shutil.copyfileobj(source, target)

    def _iter_batches(self, columns: Sequence[str]) -> Iterator[list[dict[str, Any]]]:
        location = f"{self.location}/{_RESULTS_FILE}"
        with self._open_results() as parquet:
            names = parquet.schema_arrow.names
            if missing := [name for name in _RESULT_COLUMNS if name not in names]:
                raise InputError(f"{location} lacks the columns {', '.join(missing)}")
            selected = [name for name in columns if name in names]
            for batch in parquet.iter_batches(
                _BATCH_ROW_COUNT, columns=selected, use_threads=False
            ):
                rows = batch.to_pylist()
                if any(row["evaluation"] != self.evaluation_id for row in rows):
                    raise InputError(f"{location} and {_SCORE_FILE} are from different runs")
                yield rows

    @contextlib.contextmanager
    def _open_results(self) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            with self._files.open_reader(self._prefix + _RESULTS_FILE) as file:
                yield pyarrow.parquet.ParquetFile(file)
        except StoreError as error:
            raise InputError(str(error)) from None
        except (pyarrow.ArrowException, OSError, msgspec.DecodeError) as error:
            raise InputError(f"{self.location}/{_RESULTS_FILE} is damaged: {error}") from None


def load_baseline_report(record: Record) -> SavedReport | None:
    """Return the report of the baseline of `record`, whether that is a directory or an evaluation.

    Returns:
        None if `record` has no baseline, or the baseline has been deleted.

    Raises:
        InputError: The baseline's report files are missing or damaged.
        StoreError: The store cannot be read.
    """
    suite = record.suite
    if suite.baseline_directory:
        for revision in iter_revisions(record):
            prefix = f"{revision.prefix}/{_SNAPSHOT_DIRECTORY}"
            if record.files.get_size(f"{prefix}/{_SCORE_FILE}"):
                report = SavedReport(record.files, prefix)
                return report if report.evaluation_id == suite.baseline else None
        return None
    if not suite.baseline or suite.baseline == LAST_PASSED:
        return None
    baseline = load_record(record.files, suite.baseline)
    return SavedReport(record.files, f"{baseline.prefix}/reports") if baseline else None


def _build_trial(trial: Trial, rows: Sequence[dict[str, Any]]) -> SavedTrial:
    outcome = rows[0]["case_outcome"]
    # Only an unusable reply fails a trial that has no FAIL.
    is_unusable = outcome == "failed" and all(row["status"] != "FAIL" for row in rows)
    results = [
        Result(
            trial,
            row["turn"],
            row["metric"],
            row["status"],
            row.get("reason", ""),
            row["score"],
            row["threshold"],
            unusable_reply=is_unusable and row["status"] == "ERROR",
        )
        for row in rows
    ]
    turn_rows = {
        row["turn"]: row for row in rows if "response" in row and row.get("query") is not None
    }
    turns = {id: _build_turn(row) for id, row in turn_rows.items()}
    definition = _build_definition(rows) if "check_options" in rows[0] else None
    return SavedTrial(trial, outcome, results, turns, definition)


def _build_definition(rows: Sequence[dict[str, Any]]) -> SavedDefinition:
    texts = {r["turn"]: (r["query"], r["expected"] or ()) for r in rows if r["query"] is not None}
    is_masked = any(MASK in text for query, rest in texts.values() for text in (query, *rest))
    options = {
        (row["turn"], row["metric"]): msgspec.json.decode(encoded)
        for row in rows
        if MASK not in (encoded := row["check_options"] or "{}")
    }
    tags = tuple(rows[0].get("tags") or ())
    comparable_texts = None if is_masked else [*texts.values()]
    return SavedDefinition(comparable_texts, options, rows[0]["required"], tags)


def _build_turn(row: dict[str, Any]) -> SavedTurn:
    encoded = row.get("tool_calls")  # earlier releases did not write this column
    calls = msgspec.json.decode(encoded, type=tuple[ToolCall, ...]) if encoded else None
    return SavedTurn(
        row["query"],
        row["response"],
        row.get("reasoning"),
        calls,
        tuple(row.get("contexts") or ()),
        msgspec.json.decode(row.get("state") or "null"),
        _decode_events(row.get("messages") or "[]"),
    )


def _decode_events(encoded: str) -> tuple[Event, ...]:
    try:
        return tuple(restore_events(msgspec.json.decode(encoded, type=list[Json])))
    except (LookupError, TypeError, msgspec.DecodeError) as error:
        raise InputError(f"the column messages of {_RESULTS_FILE} is damaged: {error!r}") from None
