"""Turning loaded suites into the validated suites that evaluations store."""

from collections.abc import Sequence

from eval_pipeline.analysis.baseline import resolve_baseline
from eval_pipeline.engine.chunk_layout import arrange_chunks
from eval_pipeline.engine.preflight import validate_suite
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import Agent, Case, Suite, Trial
from eval_pipeline.store import Store

Labels = dict[str, str] | None

PlannedTrial = tuple[Trial, Agent, Case]
"""An element of `Suite.trials()`."""


def prepare_suites(
    store: Store, suites: Sequence[Suite], origin: str, *, planning: bool = False
) -> list[Suite]:
    """Validate `suites`, and return them with each baseline resolved to an evaluation id.

    `planning` skips the checks that only a real run needs. Raises InputError with the validation
    errors of all suites.
    """
    errors, prepared = ErrorCollector(), []
    for suite in suites:
        with errors:
            validate_suite(suite, planning=planning)
        with errors:
            prepared.append(resolve_baseline(store, suite, origin))
    errors.raise_if_any()
    return prepared if planning else [arrange_chunks(suite, collect=True) for suite in prepared]
