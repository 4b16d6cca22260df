"""The CPU-bound jobs that the worker process can run: rule scoring and export files."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime

from eval_pipeline.engine.metric_executor import execute_rule
from eval_pipeline.engine.reducer import is_scorable
from eval_pipeline.formats.chunking import MAX_CHUNK_BYTES
from eval_pipeline.metrics import Metric, Sample, find_metric
from eval_pipeline.model import Case, Json, Judgement, Panel, Score, Suite, Transcript
from eval_pipeline.reports.report import TrialReport
from eval_pipeline.runtime.worker import start_worker

MIN_CHECK_COUNT = 5000  # a smaller suite finishes before the worker's 0.6 s of imports
MIN_DATA_BYTES = 2_000_000

Batch = list[tuple[Case, Transcript]]


def prestart_worker(suites: Iterable[Suite]) -> None:
    """Start the worker for a large suite, so that its imports overlap with planning.

    A suite with a latency check gets none, since the imports would compete with timed calls.
    A suite of several chunks gets none, since a second copy of a chunk would double its memory.
    """
    for suite in suites:
        check_count = sum(suite.summary.check_counts.values())
        has_files = any(entry["type"] == "file" for entry in suite.outputs.get("storage", ()))
        is_large = check_count * suite.repeats >= MIN_CHECK_COUNT
        if has_files and is_large and suite.chunk_count == 1 and not suite.is_timed:
            start_worker(__name__, "eval_pipeline.exports.files")


def prestart_worker_for_file(eval_data_path: str | None) -> None:
    """Start the worker for a large Lightspeed data file, so that its imports overlap parsing."""
    with contextlib.suppress(OSError):  # the loader reports an unreadable file
        if eval_data_path and MIN_DATA_BYTES <= os.path.getsize(eval_data_path) <= MAX_CHUNK_BYTES:
            start_worker(
                __name__, "eval_pipeline.metrics.nlp", "sacrebleu", "eval_pipeline.exports.files"
            )


def is_built_in(metric: Metric) -> bool:
    """Return whether the worker, which loads no plugin file, has the same `metric`."""
    module_name = getattr(metric.batch or metric.function, "__module__", None) or ""
    return module_name.startswith("eval_pipeline.metrics.")


def group_samples(metrics: Mapping[str, Metric], batch: Batch) -> dict[str, list[Sample]]:
    """Return the scorable samples of `metrics` by metric id, each with its first reference."""
    samples: dict[str, list[Sample]] = defaultdict(list)
    for case, transcript in batch:
        for index, check in case.iter_checks():
            if check.metric in metrics and not check.problem and is_scorable(transcript, index):
                reference = metrics[check.metric].get_references(check, case.get_turn(index))[0]
                samples[check.metric].append(Sample(case, transcript, index, check, reference))
    return samples


def score_batch(metric_ids: list[str], batch: Batch) -> list[Judgement] | None:
    """Score `batch` with built-in rules.

    Returns None on any failure, because only the main process can scrub secrets from its message.
    """
    metrics = {id: metric for id in metric_ids if (metric := find_metric(id, Panel()))}
    if len(metrics) < len(metric_ids):
        return None
    judgements = [
        judgement
        for id, samples in group_samples(metrics, batch).items()
        for judgement in execute_rule(metrics[id], samples, 0)
    ]
    return judgements if all(isinstance(j.outcome, Score) for j in judgements) else None


def write_export_files(
    entries: list[Json], suite: Suite, trials: list[TrialReport], finished_at: datetime
) -> bool:
    """Write the files of the `storage` `entries`, and return True. Raises on any failure."""
    from eval_pipeline.exports.files import write_files

    for entry in entries:
        write_files(entry, suite, trials, finished_at, amend=entry is entries[0])
    return True
