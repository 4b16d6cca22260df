"""The Dagster Component that adds suites to a `dg` project."""

import functools
import os
from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import Field

from eval_pipeline.defs.files import FileDefinitionsLoader
from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.defs.spec import build_slug
from eval_pipeline.formats.project import build_project_entries


class EvalPipelineComponent(dg.Component, dg.Model, dg.Resolvable):
    """Evaluates LLM agents: assets, a job, a threshold check and a schedule for each suite.

    Relative paths start at the directory of the component's `defs.yaml`.
    """

    suites: list[str | dict[str, Any]] = Field(
        description="Paths of project files or EvalSuite files, or project file entries.",
        examples=[[{"name": "support", "files": "cases.csv", "agent": "agent.py:answer"}]],
    )
    store: str | None = Field(
        default=None, description=EvalStore.model_fields["location"].description
    )
    reports_url: str | None = Field(
        default=None, description=EvalStore.model_fields["reports_url"].description
    )

    @classmethod
    def get_spec(cls) -> dg.ComponentTypeSpec:
        return dg.ComponentTypeSpec(tags=["evaluation", "llm"])

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Build what `build_definitions` does, with the component's path in shared names.

        Raises:
            DagsterInvalidDefinitionError: `suites` is empty, or a suite is invalid under
                `dg check defs`.
        """
        if not self.suites:
            raise dg.DagsterInvalidDefinitionError("attributes.suites: is empty")
        directory = context.path if context.path.is_dir() else context.path.parent
        return FileDefinitionsLoader(
            functools.partial(build_project_entries, self.suites, directory),
            EvalStore(location=self._resolve_store(directory), reports_url=self.reports_url),
            name_suffix=_build_name_suffix(context),
        ).load_definitions()

    def _resolve_store(self, directory: Path) -> str | None:
        if not self.store or "://" in self.store:
            return self.store
        return os.path.normpath(directory / os.path.expanduser(self.store))


def _build_name_suffix(context: dg.ComponentLoadContext) -> str:
    """Identify the component by its path under `defs/` and its position in the file."""
    parts = context.path.relative_to(context.defs_module_path).parts or ("defs",)
    instance_key = context.component_path.instance_key
    return "__" + build_slug([*parts, str(instance_key)] if instance_key else parts)
