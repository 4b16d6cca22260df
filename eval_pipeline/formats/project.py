"""Reads `eval-pipeline.yaml`, which lists a project's suites using the flags of `run` as keys."""

import dataclasses
import functools
import os
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pydantic

from eval_pipeline.formats.agent_specs import map_agent_targets
from eval_pipeline.formats.documents import Document, read_document
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.requirements import format_tag_thresholds
from eval_pipeline.formats.validation import NonEmptyString, StrictModel, validate
from eval_pipeline.model import InputError
from eval_pipeline.model.base import Location
from eval_pipeline.store.backends import is_directory_reference

PROJECT_FILE = "eval-pipeline.yaml"
PROJECT_VARIABLE = "EVAL_PIPELINE_PROJECT"
CLUSTER_VARIABLE = "EVAL_PIPELINE_CLUSTER"

_EXCLUDED_FIELDS = "frame", "no_agent_calls", "has_agent_replies", "added_metrics", "only_failed"
_AGENT_FILE = re.compile(r"(?!\w+://).*\.(py(:[\w.]+)?|ya?ml|json)", re.IGNORECASE)
_StringList = Annotated[
    list[NonEmptyString],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


def _validate_agent(value: Any) -> Any:
    specs = list(value.values()) if isinstance(value, dict) else value
    specs = specs if isinstance(specs, list) else [specs]
    if not (specs and all(isinstance(spec, str) and spec for spec in specs)):
        raise ValueError("must be an agent, a list of NAME=SPEC, or a mapping from NAME to SPEC")
    return value


_AgentValue = Annotated[Any, pydantic.AfterValidator(_validate_agent)]
_TagThresholds = Annotated[
    _StringList,
    pydantic.BeforeValidator(
        lambda value: format_tag_thresholds(value) if isinstance(value, dict) else value
    ),
]


class _Project(StrictModel):
    suites: list[Any]


@dataclasses.dataclass(frozen=True)
class ProjectEntry:
    """One item of `suites`. Each is validated separately, so an error affects only that entry."""

    document: Document
    base_directory: Path  # the base of its relative paths

    def build_inputs(self) -> Inputs:
        """Return the entry as Inputs with absolute paths. Raises InputError if it is invalid."""
        options = validate(self.document, _build_entry_model()).model_dump(exclude_none=True)
        inputs = _resolve_paths(Inputs(**options), self.base_directory)
        if not inputs.has_source:
            raise InputError(
                self.document.format_error((), "needs files, eval_data, manifest or traces")
            )
        return inputs


def find_project() -> Path | None:
    """Return the file that PROJECT_VARIABLE names, or else PROJECT_FILE if it exists."""
    if configured_path := os.environ.get(PROJECT_VARIABLE):
        return Path(configured_path).absolute()
    return Path(PROJECT_FILE).absolute() if Path(PROJECT_FILE).exists() else None


def read_project(path: Path) -> list[ProjectEntry]:
    """Return the file's entries, unvalidated. Raises InputError if its top level is invalid."""
    document = read_document(path)
    count = len(validate(document, _Project).suites)
    if not count:
        raise InputError(document.format_error(["suites"], "is empty"))
    return [
        ProjectEntry(document.get_subdocument("suites", n), path.absolute().parent)
        for n in range(count)
    ]


def is_project(path: Location) -> bool:
    return Path(path).name == PROJECT_FILE


def build_project_entries(
    suites: Sequence[Location | Mapping[str, Any]], directory: Path
) -> list[ProjectEntry]:
    """Build entries from project files, suite files and mappings, relative to `directory`."""
    entries = []
    for number, suite in enumerate(suites, 1):
        if not isinstance(suite, Mapping) and is_project(suite):
            entries += read_project(directory / suite)
        else:
            keys = suite if isinstance(suite, Mapping) else {"files": suite}
            data = msgspec.to_builtins(dict(keys), enc_hook=os.fspath)
            entries.append(ProjectEntry(Document(f"suite {number}", data), directory))
    return entries


def build_project_entry(inputs: Inputs) -> ProjectEntry:
    """Return an entry that reproduces `inputs` from any working directory."""
    values, defaults = vars(_resolve_paths(inputs, Path.cwd())), vars(Inputs())
    keys = {key: value for key, value in values.items() if value != defaults[key]}
    return ProjectEntry(Document("the flags", keys), Path.cwd())


def _resolve_paths(inputs: Inputs, directory: Path) -> Inputs:
    """Return `inputs` with absolute paths. Agent URLs and module names are unchanged."""

    def resolve_path(text: str | None) -> Any:
        return text and str(directory / os.path.expanduser(text))

    def resolve_locations(locations: Sequence[str]) -> tuple[str, ...]:
        return tuple(text if "://" in text else resolve_path(text) for text in locations)

    python, state = inputs.agent_python, inputs.state
    is_python_path = python and (os.sep in python or (directory / python).is_dir())
    baseline = inputs.baseline
    is_baseline_path = (
        baseline and "://" not in baseline and is_directory_reference(baseline, directory)
    )
    return dataclasses.replace(
        inputs,
        files=resolve_locations(inputs.files),
        traces=resolve_locations(inputs.traces),
        system_config=resolve_path(inputs.system_config),
        eval_data=resolve_path(inputs.eval_data),
        agent_python=resolve_path(python) if is_python_path else python,
        manifest=resolve_path(inputs.manifest),
        baseline=resolve_path(baseline) if is_baseline_path else baseline,
        plugin=tuple(
            resolve_path(name) if name.endswith(".py") else name for name in inputs.plugin
        ),
        state=resolve_path(state) if isinstance(state, str) and ".py:" in state else state,
        agent=map_agent_targets(
            inputs.agent, lambda spec: resolve_path(spec) if _AGENT_FILE.fullmatch(spec) else spec
        ),
    )


@functools.cache
def _build_entry_model() -> type[pydantic.BaseModel]:
    """Derive the entry model from Inputs, so that every flag is also a key."""

    def get_field_type(hint: Any) -> Any:
        if hint == Sequence[str]:
            return _StringList
        if typing.get_origin(hint) is not None and str in typing.get_args(hint):
            return NonEmptyString if type(None) in typing.get_args(hint) else hint
        return hint

    hints = typing.get_type_hints(Inputs)
    fields: dict[str, Any] = {
        key: (get_field_type(hint) | None, None)
        for key, hint in hints.items()
        if key not in _EXCLUDED_FIELDS
    }
    fields["agent"] = (_AgentValue | None, None)
    fields["tag_threshold"] = _TagThresholds | None, None
    config = StrictModel.model_config | {"coerce_numbers_to_str": True}
    return pydantic.create_model("Entry", __config__=typing.cast(Any, config), **fields)
