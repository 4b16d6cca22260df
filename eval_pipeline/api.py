"""The Python API for running and loading evaluations."""

from __future__ import annotations  # else `inspect.signature` fails on TYPE_CHECKING imports

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from eval_pipeline.agents.in_process import use_running_loop
from eval_pipeline.engine.evaluated import Evaluated
from eval_pipeline.engine.exporting import stream_exports, stream_exports_async
from eval_pipeline.engine.locking import release_locks_on_exit
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.selection import (
    open_label_revision,
    open_records,
    open_rescore,
    select_suites,
)
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.requirements import format_tag_thresholds
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion
from eval_pipeline.metrics.callables import create_binders, use_binders
from eval_pipeline.model import InputError, Suite
from eval_pipeline.model.base import Location
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.reports.output_directory import (
    invalidate_reports_on_error,
    reset_output_directory,
)
from eval_pipeline.runtime.event_loop import run_coroutine
from eval_pipeline.store import Store

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)

_OPTION_TYPES = {
    f.name: f.type
    for f in dataclasses.fields(Inputs)
    if f.name not in ("files", "frame", "added_metrics")
}
_SCALAR_TYPES = str, bool, str | None, int | None, float | None


async def aevaluate(
    *sources: Location | Sequence[Mapping[str, Any]] | pandas.DataFrame,
    store: Location | None = None,
    output_dir: Location | None = None,
    resume: str | bool = False,
    **options: Any,
) -> Evaluated:
    """Evaluate one suite on the running event loop.

    The arguments, result and errors are those of `evaluate`. Cancellation keeps the finished
    transcripts and judgements for a resume.
    """
    store, options = _resolve_results(store, options)
    with (
        invalidate_reports_on_error(output_dir),
        use_running_loop(),
        _open_inputs(sources, options) as inputs,
    ):
        return await _evaluate_inputs(inputs, store, output_dir, resume)


def evaluate(
    *sources: Location | Sequence[Mapping[str, Any]] | pandas.DataFrame,
    store: Location | None = None,
    output_dir: Location | None = None,
    resume: str | bool = False,
    **options: Any,
) -> Evaluated:
    """Evaluate one suite and wait for its verdict. Also works in a notebook.

    Args:
        *sources: The files that define the suite, or one list of dictionaries or DataFrame.
        store: The store's directory or `s3://BUCKET/PREFIX`. Defaults to $EVAL_PIPELINE_STORE,
            then `.eval-pipeline`.
        output_dir: A directory that receives a copy of the reports.
        resume: The id of an evaluation to continue, or True for the suite's latest.
        **options: The flags of `eval-pipeline run`, with `_` for `-`. `metrics` may also have
            callables, or map names to them; each is added to every turn's own checks. `baseline`
            and `only_failed` may be earlier results; that of `only_failed` implies its store.

    Returns:
        The finished evaluation. A failed or inconclusive verdict raises no exception.

    Raises:
        InputError: The input is invalid. No agent or judge has been called.
        StoreError: The store cannot be read or written.
    """
    store, options = _resolve_results(store, options)
    with invalidate_reports_on_error(output_dir), _open_inputs(sources, options) as inputs:
        return run_coroutine(_evaluate_inputs(inputs, store, output_dir, resume))


async def _evaluate_inputs(
    inputs: Inputs, store: Location | None, output_dir: Location | None, resume: str | bool
) -> Evaluated:
    if not isinstance(resume, str | bool | None):
        raise InputError(f"resume: expected an evaluation's id or True, not {resume!r}")
    evaluation_store = Store(store)
    suites = select_suites(inputs, evaluation_store, resume)
    if len(suites) > 1:
        names = ", ".join(suite.name for suite in suites)
        raise InputError(f"the files contain several suites ({names}); choose one with suite=")
    _log_warnings(suites[0])
    [record] = open_records(evaluation_store, suites, "api", resume)
    with release_locks_on_exit([record]):
        output_dir = output_dir and reset_output_directory(output_dir)
        async with stream_exports_async(record, output_dir) as exported:
            await run_evaluation(record, on_results=exported.on_results)
    return Evaluated(record, output_dir, exported.failures)


def rescore(
    evaluation: str | Evaluated,
    *sources: Location | Sequence[Mapping[str, Any]] | pandas.DataFrame,
    store: Location | None = None,
    output_dir: Location | None = None,
    labels: Location | Sequence[Mapping[str, Any]] | pandas.DataFrame | None = None,
    **options: Any,
) -> Evaluated:
    """Score an evaluation's stored transcripts again, as a new revision, with no agent call.

    Args:
        evaluation: A result, which implies its store, or an evaluation's id, a unique prefix or
            suffix of one, or `last`.
        *sources: The new checks, in any form that `evaluate` takes. Defaults to the stored suite.
        store: The store's directory or `s3://BUCKET/PREFIX`. Defaults to $EVAL_PIPELINE_STORE,
            then `.eval-pipeline`.
        output_dir: A directory that receives a copy of the reports.
        labels: A table of human labels that override the judges. No judge is then called, and
            `sources` and `options` must be empty.
        **options: The flags of `eval-pipeline rescore`, in the form that `evaluate` takes.

    Returns:
        The new revision. The original evaluation is unchanged.

    Raises:
        InputError: The input is invalid, or `evaluation` does not match exactly one evaluation.
        StoreError: The store cannot be read or written.
    """
    if isinstance(evaluation, Evaluated):
        store = store or evaluation.record.store_location
        evaluation = evaluation.evaluation
    store, options = _resolve_results(store, options)
    with (
        invalidate_reports_on_error(output_dir),
        _open_inputs(sources, options | {"no_agent_calls": True}) as inputs,
    ):
        evaluation_store = Store(store)
        earlier = evaluation_store.find(evaluation)
        if labels is None:
            record = open_rescore(evaluation_store, earlier, inputs, "api")
        else:
            record = open_label_revision(evaluation_store, earlier, inputs, labels, "api")
        output_dir = output_dir and reset_output_directory(output_dir)
        with stream_exports(record, output_dir) as exported:
            run_coroutine(run_evaluation(record, on_results=exported.on_results))
    return Evaluated(record, output_dir, exported.failures)


def load(evaluation: str, *, store: Location | None = None) -> Evaluated:
    """Load a finished evaluation from the store.

    Args:
        evaluation: An evaluation's id, a unique prefix or suffix of one, or `last`.
        store: The store's directory or `s3://BUCKET/PREFIX`. Defaults to $EVAL_PIPELINE_STORE,
            then `.eval-pipeline`.

    Returns:
        The evaluation, as `evaluate` returned it.

    Raises:
        InputError: `evaluation` does not match exactly one evaluation, or that one is unfinished.
        StoreError: The store cannot be read.
    """
    return Evaluated(Store(store).find(evaluation))


def _resolve_results(
    store: Location | None, options: dict[str, Any]
) -> tuple[Location | None, dict[str, Any]]:
    """Return the store, and `options` in which a baseline from another store is a directory.

    A result in `only_failed` implies its store.
    """
    if isinstance(earlier := options.get("only_failed"), Evaluated):
        store = store or earlier.record.store_location
    if isinstance(baseline := options.get("baseline"), Evaluated):
        if baseline.record.store_location != Store(store).location:
            options = options | {"baseline": os.path.dirname(baseline.results_path)}
    return store, options


def _log_warnings(suite: Suite) -> None:
    """Log what the CLI prints before a run, such as the columns that no check reads."""
    for warning in suite.warnings:
        log.warning("%s: %s", suite.name, sanitize_line(warning))


@contextlib.contextmanager
def _open_inputs(sources: tuple[Any, ...], options: dict[str, Any]) -> Iterator[Inputs]:
    """Yield the arguments as Inputs, whose callable metrics are bound during the block."""
    metric_ids, callables = _split_metrics(options.get("metrics"))
    inputs = _build_inputs(sources, options | {"metrics": metric_ids})
    binders = create_binders(callables)
    with use_binders(binders):
        yield dataclasses.replace(inputs, added_metrics=tuple(binders))


def _split_metrics(metrics: Any) -> tuple[list[Any], list[tuple[str | None, Callable[..., Any]]]]:
    """Return the ids in `metrics`, and its callables with their names."""
    is_list = isinstance(metrics, Iterable) and not isinstance(metrics, str | Mapping)
    ids: list[Any] = []
    callables: list[tuple[str | None, Callable[..., Any]]] = []
    for item in metrics if is_list else [] if metrics is None else [metrics]:
        if isinstance(item, Mapping):
            if names := [name for name, value in item.items() if not callable(value)]:
                raise InputError(
                    f"metrics: the value of {name!r} is not callable" for name in names
                )
            callables += item.items()
        elif callable(item):
            callables.append((None, item))
        else:
            ids.append(item)
    return ids, callables


def _build_inputs(sources: tuple[Any, ...], options: dict[str, Any]) -> Inputs:
    files = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
    frames = [source for source in sources if not isinstance(source, str | os.PathLike)]
    if len(frames) > 1 or (frames and files):
        raise InputError(
            "sources: expected either file paths or one DataFrame or list of dictionaries"
        )
    errors, converted_options = ErrorCollector(), {}
    for name, value in options.items():
        with errors:
            if name not in _OPTION_TYPES:
                raise InputError(f"unknown option {name}{format_suggestion(name, _OPTION_TYPES)}")
            if value is not None:
                converted_options[name] = _convert_option(name, value, _OPTION_TYPES[name])
    errors.raise_if_any()
    return Inputs(files=files, frame=frames[0] if frames else None, **converted_options)


def _convert_option(name: str, value: Any, option_type: Any) -> Any:
    """Convert `value` as argparse would. A stored value of another type could not be decoded."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Evaluated) and name in ("baseline", "only_failed"):
        return value.evaluation
    if name == "tag_threshold" and isinstance(value, Mapping):
        return format_tag_thresholds(value)
    if option_type == Sequence[str]:
        items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
        return [_convert_option(name, item, str) for item in items if item != ""]
    if option_type not in _SCALAR_TYPES:
        return value
    try:
        scalar = value.item() if hasattr(value, "item") else value  # of a numpy scalar
        return msgspec.convert(scalar, option_type, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{name}: {error}") from None
