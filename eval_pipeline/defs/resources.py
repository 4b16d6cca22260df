"""The store, as a Dagster resource."""

import os
from dataclasses import dataclass, field

import dagster as dg
from pydantic import Field, PrivateAttr

from eval_pipeline.defs.source import LoadedSuite
from eval_pipeline.store import Record, Store

STORE_KEY = "eval_store"
REPORTS_VARIABLE = "EVAL_PIPELINE_REPORTS_URL"


@dataclass
class RunState:
    """One suite's state in a run: its evaluation, the loaded suite and the scored metrics."""

    record: Record
    current: LoadedSuite
    scored: set[str] = field(default_factory=set)


class EvalStore(dg.ConfigurableResource):  # type: ignore[type-arg]
    """The store of evaluations, as a Dagster resource. A run's steps share its cached reads.

    Args:
        location: A directory or an `s3://` prefix. Default: `$EVAL_PIPELINE_STORE`, else
            `.eval-pipeline`.
        reports_url: A base URL that serves `ID/report.html`, for links in the UI. Default:
            `$EVAL_PIPELINE_REPORTS_URL`.
    """

    location: str | None = Field(
        default=None,
        description="A directory or s3:// URL. Default: $EVAL_PIPELINE_STORE or .eval-pipeline.",
    )
    reports_url: str | None = Field(
        default=None,
        description=f"Serves ID/report.html, for the UI to link to. Default: ${REPORTS_VARIABLE}.",
    )
    _run_states: dict[tuple[str, str], RunState] = PrivateAttr(default_factory=dict)

    def open_store(self) -> Store:
        return Store(self.location)

    def get_report_url(self, record: Record) -> str | None:
        base = self.reports_url or os.environ.get(REPORTS_VARIABLE)
        return f"{base.rstrip('/')}/{record.id}/report.html" if base else None

    @property
    def run_states(self) -> dict[tuple[str, str], RunState]:
        """Keyed by run id and suite slug."""
        return self._run_states

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self._run_states.clear()
