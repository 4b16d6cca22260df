"""Showing the errors of suites that did not load as a failed asset, job and run."""

import logging
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime

import dagster as dg

from eval_pipeline.defs.runs import MAX_RETRIES_TAG
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.reports.markdown import escape_markdown

LOAD_ERRORS_KEY = dg.AssetKey("suites_not_loaded")
MAX_DISPLAYED_ERRORS = 50

logger = logging.getLogger(__name__)
_PROCESS_ID = uuid.uuid4().hex  # a reload starts a new process


def format_load_errors(errors: Sequence[str]) -> str:
    """Return the first MAX_DISPLAYED_ERRORS of `errors`, one on each line."""
    return "\n".join(map(sanitize_line, errors[:MAX_DISPLAYED_ERRORS]))


def build_error_definitions(errors: Sequence[str], name_suffix: str) -> dg.Definitions:
    """Build an asset that fails with `errors`, and a sensor that runs it after a load and daily.

    Dagster has no status for a partly loaded code location. A failed run appears on its overview,
    job and run pages, and triggers the operator's run failure sensors.
    """
    name, displayed_errors = LOAD_ERRORS_KEY.path[0] + name_suffix, errors[:MAX_DISPLAYED_ERRORS]
    for message in displayed_errors:
        logger.warning(sanitize_line(message))
    bullet_list = "\n".join(f"- {escape_markdown(message)}" for message in displayed_errors)
    spec = dg.AssetSpec(
        name,
        group_name="problems",
        description=f"Fix these and reload the definitions.\n\n{bullet_list}",
        metadata={"problems": len(errors)},
    )

    @dg.multi_asset(name=f"raise_load_errors{name_suffix}", specs=[spec])
    def raise_load_errors() -> None:
        message = f"Fix these and reload the definitions:\n{format_load_errors(errors)}"
        raise dg.Failure(message, allow_retries=False)

    job = dg.define_asset_job(
        name,
        selection=[spec.key],
        description=f"Some suites did not load. {escape_markdown(errors[0])}",
        run_tags={MAX_RETRIES_TAG: "0"},
        executor_def=dg.in_process_executor,
    )

    @dg.sensor(
        name=f"report_load_errors{name_suffix}",
        job=job,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def report_load_errors() -> dg.RunRequest:
        """Launches a run that fails with the errors of the suites that did not load."""
        return dg.RunRequest(run_key=f"{datetime.now(UTC):%F}/{_PROCESS_ID}")

    return dg.Definitions(assets=[raise_load_errors], sensors=[report_load_errors])
