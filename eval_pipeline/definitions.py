"""The Dagster code location, and the API for adding suites to another code location."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg

from eval_pipeline.defs.component import EvalPipelineComponent
from eval_pipeline.defs.demo import load_demo_entries
from eval_pipeline.defs.downstream import require_passed, when_passed
from eval_pipeline.defs.executors import has_sharded_job, shard_aware_executor
from eval_pipeline.defs.files import FileDefinitionsLoader
from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.formats.project import (
    CLUSTER_VARIABLE,
    build_project_entries,
    find_project,
    read_project,
)
from eval_pipeline.model.base import Location

__all__ = [
    "EvalPipelineComponent",
    "EvalStore",
    "build_definitions",
    "defs",
    "require_passed",
    "when_passed",
]


def build_definitions(
    *suites: Location | Mapping[str, Any], store: EvalStore | None = None
) -> dg.Definitions:
    """Build the assets, jobs, schedules and sensor of the suites, for use in a code location.

    Call it once for each code location. A suite that cannot be loaded raises no error: it is listed
    in the asset `suites_not_loaded`, whose job a sensor launches and which always fails.

    Args:
        *suites: Paths of project files or EvalSuite files, or project file entries as mappings.
            Relative paths start at the working directory.
        store: Where evaluations are stored. Default: `EvalStore()`.

    Returns:
        Definitions to pass to `dagster.Definitions.merge`.

    Raises:
        DagsterInvalidDefinitionError: A suite is invalid, under `dagster definitions validate`.
    """
    entries = functools.partial(build_project_entries, suites, Path.cwd())
    return FileDefinitionsLoader(entries, store or EvalStore()).load_definitions()


@dg.definitions
def defs() -> dg.Definitions:
    """Load the cluster's suites, else those in `eval-pipeline.yaml`, else the demo's.

    Raises:
        DagsterInvalidDefinitionError: The project has no valid suite.
    """
    if os.environ.get(CLUSTER_VARIABLE):
        from eval_pipeline.defs.cluster import build_cluster_definitions

        suites = build_cluster_definitions()
    else:
        project = find_project()
        entries = functools.partial(read_project, project) if project else load_demo_entries
        suites = FileDefinitionsLoader(
            entries, EvalStore(), has_stable_urls=bool(project), requires_suite=True
        ).load_definitions()
    # With one process for each step, imports would take longer than a small evaluation.
    executor = shard_aware_executor if has_sharded_job(suites) else dg.in_process_executor
    return dg.Definitions.merge(suites, dg.Definitions(executor=executor))
