"""Write Lightspeed's output files, with its file names and directory layout.

Files are written to a staging directory in one pass over the trials, and then published.
"""

import itertools
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from eval_pipeline.exports.detailed_csv import encode_csv_header, iter_csv_lines
from eval_pipeline.exports.rows import Conversation, RowBuilder, flatten_rows, iter_run_batches
from eval_pipeline.exports.summary import Summary
from eval_pipeline.exports.summary_text import iter_text_lines
from eval_pipeline.exports.worker import describe_export_error
from eval_pipeline.model import Case, Json, StoreError, Suite
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.report import TrialReport
from eval_pipeline.store.backends import open_object_store
from eval_pipeline.store.layout import encode_path_segment
from eval_pipeline.store.object_store import LocalObjectStore, ObjectStore

if TYPE_CHECKING:
    from eval_pipeline.exports.amended import DatasetSerializer

log = logging.getLogger(__name__)

BUFFER_BYTES = 2**20
_TIMESTAMP_PLACEHOLDER = "\0"  # replaced in file names by the first unused timestamp


def write_files(
    entry: Json, suite: Suite, trials: Iterable[TrialReport], created_at: datetime, *, amend: bool
) -> None:
    """Write the files of `trials`, which are in case order, to the `output_dir` of `entry`.

    Existing files are never overwritten: if a name exists with different content, the timestamp in
    the names advances by one second. `amend` adds the amended dataset of a live evaluation.

    Raises:
        StoreError, OSError: A file cannot be written, or `trials` cannot be read.
    """
    created_at, is_live = created_at.astimezone(), suite.outputs.get("live")
    files, mask = open_object_store(entry["output_dir"]), Mask(suite)
    serializer = None
    if is_live and amend and suite.outputs.get("data_file"):
        from eval_pipeline.exports import amended  # slow to import, through pydantic

        serializer = amended.DatasetSerializer(suite.outputs, mask)
    with _create_staging_directory(files) as staging_directory:
        runs = itertools.product([a.name for a in suite.agents], range(1, suite.repeats + 1))
        writers = {
            run: _RunWriter(
                entry, suite, Summary(suite, entry, created_at, mask), serializer,
                Path(staging_directory, str(index)),
            )
            for index, run in enumerate(runs)
        }  # fmt: skip
        has_unplanned = serializer and suite.summary.unplanned_ids
        for item in _split_at_unplanned(trials, suite.cases) if has_unplanned else [trials]:
            if isinstance(item, Case):
                masked_case = mask.narrow_to_case(item).value(item)
                for writer in writers.values():
                    writer.add_unplanned_case(masked_case)
            else:
                for run, conversations in iter_run_batches(RowBuilder(), item):
                    writers[run].add_conversations(conversations)
        writers = {run: writer for run, writer in writers.items() if writer.summary.row_count}
        names_by_path: dict[Path, list[str]] = {}
        for (agent, repeat), writer in writers.items():
            directory = f"eval_{_TIMESTAMP_PLACEHOLDER}/{encode_path_segment(agent)}/run_{repeat}/"
            prefixes = [directory] if is_live or len(writers) > 1 else []
            prefixes += [""] if len(writers) == 1 else []
            for name, path in writer.finish_files().items():
                names_by_path[path] = [prefix + name for prefix in prefixes]
        for offset_seconds in itertools.count():
            timestamp = f"{created_at + timedelta(seconds=offset_seconds):%Y%m%d_%H%M%S}"
            if _try_publish_files(files, names_by_path, timestamp):
                return


def _create_staging_directory(files: ObjectStore) -> tempfile.TemporaryDirectory[str]:
    """For a local store, use its root, because a hard link cannot cross file systems."""
    if not isinstance(files, LocalObjectStore):
        return tempfile.TemporaryDirectory()
    try:
        os.makedirs(files.locate(""), exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".eval-pipeline-", dir=files.locate(""))
    except OSError as error:
        raise StoreError(f"cannot write {files.locate('')}: {error.strerror}") from error


def _split_at_unplanned(
    trials: Iterable[TrialReport], cases: Iterable[Case]
) -> Iterator[Case | Iterable[TrialReport]]:
    """Yield the unplanned `cases` and the groups of `trials` between them, in case order."""
    remaining_cases, unplanned_cases = iter(cases), list[Case]()
    current_id, group_index = None, 0

    def get_group_index(report: TrialReport) -> int:
        nonlocal current_id, group_index
        while current_id != report.trial.case:
            case = next(remaining_cases)
            current_id = case.id
            if not case.is_planned:
                unplanned_cases.append(case)
                group_index += 1
        return group_index

    for _, group in itertools.groupby(trials, get_group_index):
        yield from unplanned_cases
        unplanned_cases.clear()
        yield group
    yield from (case for case in remaining_cases if not case.is_planned)


class _RunWriter:
    """Stages the files of one run. It keeps none open, because a suite can have many runs."""

    def __init__(
        self,
        entry: Json,
        suite: Suite,
        summary: Summary,
        serializer: DatasetSerializer | None,
        path_prefix: Path,
    ) -> None:
        self.summary = summary
        self._entry, self._suite, self._path_prefix = entry, suite, path_prefix
        self._base_name = f"{entry['base_filename']}_{_TIMESTAMP_PLACEHOLDER}"
        self._paths: dict[str, Path] = {}
        self._results_path = path_prefix.with_suffix(".results")
        self._dataset = None
        if serializer:
            from eval_pipeline.exports.amended import AmendedDataset

            stem, suffix = os.path.splitext(os.path.basename(suite.outputs["data_file"]))
            self._dataset_name = f"{stem}_amended_{_TIMESTAMP_PLACEHOLDER}{suffix}"
            self._dataset = AmendedDataset(serializer, suffix)

    def add_conversations(self, conversations: Sequence[Conversation]) -> None:
        rows, enabled = flatten_rows(conversations), self._entry["enabled_outputs"]
        if "csv" in enabled:
            columns = self._entry["csv_columns"]
            header = [] if self.summary.row_count else [encode_csv_header(columns)]
            lines = itertools.chain(header, iter_csv_lines(rows, columns))
            self._append_parts(f"{self._base_name}_detailed.csv", lines)
        if "json" in enabled:
            with self._results_path.open("ab") as file:
                file.write(self.summary.encode_results(rows))
        self.summary.add_conversations(conversations)
        if self._dataset:
            cases = [(report.case, report.replies) for report, _ in conversations]
            self._append_parts(self._dataset_name, [self._dataset.encode_cases(cases)])

    def add_unplanned_case(self, case: Case) -> None:
        if self._dataset:
            self._append_parts(self._dataset_name, [self._dataset.encode_cases([(case, ())])])

    def finish_files(self) -> dict[str, Path]:
        """Complete the files, and return their staged paths by name."""
        base, summary, enabled = self._base_name, self.summary, self._entry["enabled_outputs"]
        if "json" in enabled:
            with self._results_path.open("rb") as file:
                results = iter(lambda: file.read(BUFFER_BYTES), b"")
                self._append_parts(f"{base}_summary.json", summary.iter_document_parts(results))
            self._results_path.unlink()
            if quality := summary.build_quality_report():
                self._append_parts(f"{base}_quality_report.json", [encode_pretty_json(quality)])
        if "txt" in enabled:
            self._append_parts(f"{base}_summary.txt", iter_text_lines(summary))
        settings = self._suite.outputs.get("visualization") or {}
        for graph in dict.fromkeys(settings.get("enabled_graphs", ())):
            if image := _try_render_graph(graph, summary, settings):
                self._append_parts(f"graphs/{base}_{graph}.png", [image])
        if self._dataset:
            self._append_parts(self._dataset_name, [self._dataset.encode_end()])
        return self._paths

    def _append_parts(self, name: str, parts: Iterable[bytes]) -> None:
        path = self._paths.setdefault(name, self._path_prefix.with_suffix(f".{len(self._paths)}"))
        with path.open("ab") as file:
            file.writelines(parts)


def _try_render_graph(name: str, summary: Summary, settings: Json) -> bytes | None:
    try:
        from eval_pipeline.exports.graphs import render_graph

        return render_graph(name, summary, settings)
    except Exception as error:  # a failed graph must not block the data files
        log.warning("the %s graph could not be drawn: %s", name, describe_export_error(error))
        return None


def _try_publish_files(
    files: ObjectStore, names_by_path: Mapping[Path, Sequence[str]], timestamp: str
) -> bool:
    """Create the missing files. Return False if any name exists with different content."""
    missing_files = []
    for path, names in names_by_path.items():
        keys = [name.replace(_TIMESTAMP_PLACEHOLDER, timestamp) for name in names]
        for key in keys:
            if files.get_size(key) is None:
                missing_files.append((key, path, keys[0]))
            elif not _has_equal_content(files, key, path):
                return False
    return all(
        (files.create_from_path(key, path) if key == source else files.create_copy(key, source))
        or _has_equal_content(files, key, path)
        for key, path, source in missing_files
    )


def _has_equal_content(files: ObjectStore, key: str, path: Path) -> bool:
    if files.get_size(key) != path.stat().st_size:
        return False
    with files.open_reader(key) as existing, path.open("rb") as staged:
        blocks = iter(lambda: staged.read(BUFFER_BYTES), b"")
        return all(block == existing.read(len(block)) for block in blocks)
