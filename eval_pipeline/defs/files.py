"""Loading suites from the files that a project names."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import dagster as dg
import msgspec

# Private, although Dagster's integrations use it. The public StateBackedComponent cannot be
# loaded outside a code server.
from dagster._core.definitions.definitions_load_context import StateBackedDefinitionsLoader

from eval_pipeline.agents.loading import check_function_exists
from eval_pipeline.defs.factory import build_suite_definitions
from eval_pipeline.defs.load_errors import format_load_errors
from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.defs.source import LoadedSuite, SuiteSource
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.defs.trace_source import TraceSource, TraceSpec
from eval_pipeline.formats.documents import read_bytes, read_document, retain_yaml_cache
from eval_pipeline.formats.evalsuite.files import list_suite_names
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_plugins, load_suites
from eval_pipeline.formats.project import ProjectEntry
from eval_pipeline.formats.project_errors import format_entry_error, locate_entry_errors
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import Frozen, InputError, Json, Suite
from eval_pipeline.runtime.interpreter import relax_gc
from eval_pipeline.transport.secrets import scrub_secrets

EntryReader = Callable[[], Sequence[ProjectEntry]]
"""Reads the project's entries from disk. Raises InputError."""


class ProjectScan(Frozen, frozen=True):
    """The suites and load errors that the files contained when the definitions were loaded."""

    suites: list[tuple[SuiteSpec, int]]  # each with the index of its project entry
    problems: list[str]
    traces: list[TraceSpec] = []

    @classmethod
    def from_state(cls, state: str) -> Self:
        return msgspec.json.decode(state, type=cls)


class _ScannedSuite(NamedTuple):
    spec: SuiteSpec
    functions: list[tuple[str, Json]]  # the entry's key and the settings of each Python function

    @classmethod
    def from_suite(cls, suite: Suite) -> Self:
        agents = suite.get_agents_in_use()
        functions = [("agent", agent.settings) for agent in agents if agent.driver == "function"]
        functions += [("state", agent.state_function) for agent in agents if agent.state_function]
        return cls(SuiteSpec.from_suite(suite), functions)


def scan_project(entries: EntryReader) -> ProjectScan:
    """Load every entry, and return the valid suites with the errors of the others."""
    suites: list[tuple[SuiteSpec, int]] = []
    traces: list[TraceSpec] = []
    errors = ErrorCollector()
    # Under `dagster job execute` and the like, a run in this process reads the files next.
    with relax_gc(), retain_yaml_cache(seconds=15), errors:
        for index, entry in enumerate(entries()):
            with errors, locate_entry_errors(entry.document):
                if (inputs := entry.build_inputs()).traces:
                    traces.append(TraceSpec.from_inputs(inputs))
                    continue
                for scanned in _scan_suites(entry, inputs, errors):
                    with errors:
                        _check_functions(entry, scanned)
                        suites.append((scanned.spec, index))
    messages = [scrub_secrets(message) for message in dict.fromkeys(errors)]
    return ProjectScan(suites, messages, traces)


@dataclasses.dataclass(frozen=True)
class _CacheKey:
    """Makes `Inputs` hashable, and changes when the content of one of its files does."""

    inputs: Inputs = dataclasses.field(compare=False)
    inputs_repr: str
    file_hashes: tuple[int, ...]


@functools.cache
def _scan_cached(key: _CacheKey) -> list[_ScannedSuite]:
    """Dagster's commands load the definitions three times. An InputError is not cached."""
    return _scan_inputs(key.inputs)


def _build_cache_key(inputs: Inputs) -> _CacheKey | None:
    """Return None if one of the files in `inputs` cannot be read."""
    paths = filter(None, (*inputs.files, inputs.system_config, inputs.eval_data, inputs.manifest))
    with ErrorCollector():
        return _CacheKey(inputs, repr(inputs), tuple(hash(read_bytes(path)) for path in paths))
    return None


def _scan_suites(
    entry: ProjectEntry, inputs: Inputs, errors: ErrorCollector
) -> list[_ScannedSuite]:
    """Load all suites at once. If that fails, load them one by one and skip the invalid ones."""
    key = _build_cache_key(inputs)
    with errors, locate_entry_errors(entry.document):
        return _scan_cached(key) if key else _scan_inputs(inputs)
    suites: list[_ScannedSuite] = []
    if not (inputs.suite or inputs.name or inputs.manifest or inputs.agent):
        for name in list_suite_names(inputs.files):
            with errors, locate_entry_errors(entry.document):
                suites += _scan_inputs(dataclasses.replace(inputs, suite=name))
    return suites


def _scan_inputs(inputs: Inputs) -> list[_ScannedSuite]:
    return list(map(_ScannedSuite.from_suite, load_suites(inputs)))


def _check_functions(entry: ProjectEntry, suite: _ScannedSuite) -> None:
    """Raise InputError if one does not exist. Not cached, as `_CacheKey` omits Python files."""
    for key, settings in suite.functions:
        try:
            check_function_exists(settings)
        except InputError as error:
            raise InputError(format_entry_error(entry.document, key, str(error))) from None


class FileSource(SuiteSource):
    def __init__(
        self,
        entries: EntryReader,
        entry_indices: dict[SuiteSpec, int],
        has_stable_urls: bool = True,
    ) -> None:
        self._entries, self._entry_indices = entries, entry_indices
        self._has_stable_urls = has_stable_urls

    def load_suite(
        self, spec: SuiteSpec, context: dg.AssetExecutionContext, *, calls_agents: bool
    ) -> LoadedSuite:
        # The suite's entry is read first. The others matter only if the list has been edited.
        entries = sorted(
            enumerate(self._entries()), key=lambda e: e[0] != self._entry_indices[spec]
        )
        errors = ErrorCollector()
        for index, entry in entries:
            with errors if index == self._entry_indices[spec] else ErrorCollector():
                inputs = dataclasses.replace(entry.build_inputs(), no_agent_calls=not calls_agents)
                for suite in [] if inputs.traces else load_suites(_limit_inputs(inputs, spec)):
                    if spec.matches_suite(suite):
                        return LoadedSuite(suite, has_stable_urls=self._has_stable_urls)
        raise InputError(errors or f"the files no longer contain {spec.title}; reload definitions")

    def prepare_shard(self, spec: SuiteSpec) -> bool:
        entries, index = self._entries(), self._entry_indices[spec]
        if index >= len(entries):  # the project file was edited
            return False
        load_plugins(inputs := entries[index].build_inputs())
        if inputs.system_config:  # a table's stored suite lacks its `environment` section
            from eval_pipeline.formats.lightspeed.environment import export_environment
            from eval_pipeline.formats.lightspeed.system import read_system

            document = read_document(inputs.system_config)
            export_environment(document, read_system(document))
        return True


def _limit_inputs(inputs: Inputs, spec: SuiteSpec) -> Inputs:
    """Restrict `inputs` to the EvalSuite `spec`, so that other suites' errors do not affect it."""
    if not spec.platform or inputs.suite or inputs.name:
        return inputs
    return dataclasses.replace(inputs, suite="/".join(filter(None, (spec.namespace, spec.name))))


@dataclasses.dataclass
class FileDefinitionsLoader(StateBackedDefinitionsLoader[str]):
    """Stores the scan in the run's state, so a run gets the asset graph that was launched.

    The run's process then reads only its own suite.
    """

    entries: EntryReader
    store: EvalStore
    has_stable_urls: bool = True
    name_suffix: str = ""  # must differ among the loaders of one code location
    requires_suite: bool = False  # whether loading fails if no suite is valid

    @property
    def defs_key(self) -> str:
        return f"eval-pipeline/files{self.name_suffix}"

    def fetch_state(self) -> str:
        return msgspec.json.encode(scan_project(self.entries)).decode()

    def load_definitions(self) -> dg.Definitions:
        return self.defs_from_state(self.get_or_fetch_state())

    def defs_from_state(self, state: str) -> dg.Definitions:
        scan = ProjectScan.from_state(state)
        if self.requires_suite and not (scan.suites or scan.traces):
            raise dg.DagsterInvalidDefinitionError(
                f"No suite loaded. Fix these and reload:\n{format_load_errors(scan.problems)}"
            )
        source = FileSource(self.entries, dict(reversed(scan.suites)), self.has_stable_urls)
        specs = [spec for spec, _ in scan.suites]
        traces = [(spec, TraceSource(self.entries)) for spec in scan.traces]
        return build_suite_definitions(
            specs, source, self.store, scan.problems, self.name_suffix, traces
        )
