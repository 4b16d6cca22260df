"""Reads EvalSuites from files, which may also contain other resource kinds or manifests."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from eval_pipeline.formats.documents import Document, read_document, read_documents
from eval_pipeline.formats.evalsuite.agents import build_chat_agent
from eval_pipeline.formats.evalsuite.manifests import is_large_manifest, read_manifest
from eval_pipeline.formats.evalsuite.resources import EvalSuite
from eval_pipeline.formats.evalsuite.suite import apply_judges, attach_manifest, translate_evalsuite
from eval_pipeline.formats.export_settings import read_export_settings
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.list_files import has_mapping_root, is_json_path
from eval_pipeline.formats.settings import read_settings
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion, is_list
from eval_pipeline.model import Controls, Endpoint, InputError, Json, Suite


def read_evalsuites(inputs: Inputs) -> list[Suite]:
    """Return the selected suites in `inputs.files`. Raises InputError listing every error."""
    errors = ErrorCollector()
    system, documents = None, []
    with errors:
        system = read_document(inputs.system_config) if inputs.system_config else None
    for path in _expand_paths(inputs.files):
        with errors:
            documents += [item for parsed in _read_file(path) for item in _unwrap_list(parsed)]
    errors.extend(_find_misspelled_kinds(documents))
    errors.raise_if_any()

    resources = [document for document in documents if isinstance(document.data, dict)]
    manifests = [document for document in documents if is_list(document.data)]
    sources = _select_suites([r for r in resources if r.data.get("kind") == "EvalSuite"], inputs)
    if not sources:
        return [_build_standalone_suite(manifests, system, inputs)]
    if inputs.manifest and len(sources) > 1:
        raise InputError("--manifest applies to a single suite; select one with --suite")

    locator = _ManifestLocator(manifests, inputs.manifest)
    related_documents = [
        r for r in resources if r.data.get("kind") in ("AgentFleet", "ModelGateway")
    ]
    suites: dict[tuple[str | None, str], Suite] = {}
    for source in sources:
        with errors:
            locator.source = source
            suite = translate_evalsuite(
                source, related_documents, locator.find_manifest, system, inputs
            )
            if suites.setdefault((suite.platform, suite.name), suite) is not suite:
                errors.append(
                    source.format_error(("metadata", "name"), "duplicates another suite's name")
                )
    errors.raise_if_any()
    for unused in locator.unused.values() if not inputs.suite else ():
        errors.append(f"{unused.source}: no suite names this manifest; pass it with --manifest")
    errors.raise_if_any()
    return list(suites.values())


def list_suite_names(files: Sequence[str]) -> list[str]:
    """Return the `--suite` name of each EvalSuite in `files`, whether or not it is valid."""
    items = (
        item
        for path in _expand_paths(files)
        for d in read_documents(path)
        for item in _unwrap_list(d)
    )
    suites = [
        i.data for i in items if isinstance(i.data, dict) and i.data.get("kind") == "EvalSuite"
    ]
    return list(dict.fromkeys(_get_qualified_name(suite) for suite in suites))


def _read_file(path: Path) -> list[Document]:
    """Only a YAML file can have several documents, so a JSON array is always one manifest."""
    name = str(path)
    if is_json_path(name) and is_large_manifest(name) and not has_mapping_root(name):
        return [read_manifest(name)]
    return read_documents(path)


def _get_qualified_name(resource: Json) -> str:
    metadata = resource.get("metadata")
    fields = metadata if isinstance(metadata, dict) else {}
    return "/".join(str(fields[key]) for key in ("namespace", "name") if fields.get(key))


class _ManifestLocator:
    """Locates the manifest of the suite in `source`, and tracks which manifests are unused."""

    source: Document

    def __init__(self, documents: Sequence[Document], override: str | None) -> None:
        self._documents = {Path(document.source).resolve(): document for document in documents}
        self._override = override
        self.unused = {path: d for path, d in self._documents.items() if _contains_cases(d)}

    def find_manifest(self, resource: EvalSuite) -> Document | None:
        name = resource.spec.casesFromManifest
        if self._override:
            return read_manifest(self._override)
        if not name:
            return None
        directory, platform = Path(self.source.source).parent, resource.spec.platformRef.name
        candidates = (
            directory,
            directory / "manifests",
            directory / Path(platform).name / "manifests",
        )
        local_paths = [
            (candidate / name).resolve() for candidate in candidates if (candidate / name).is_file()
        ]
        matches = local_paths[:1] or [path for path in self._documents if path.name == name]
        if len(matches) != 1:
            message = (
                f"{name} is not in {directory} or its manifests directory; pass it with --manifest"
            )
            raise InputError(self.source.format_error(("spec", "casesFromManifest"), message))
        self.unused.pop(matches[0], None)
        return self._documents.get(matches[0]) or read_manifest(os.path.relpath(matches[0]))


def _contains_cases(document: Document) -> bool:
    first = document.data[0] if document.data else None
    return isinstance(first, dict) and bool(first.keys() & {"input", "turns", "messages", "goal"})


def _expand_paths(files: Sequence[str]) -> Iterator[Path]:
    for path in dict.fromkeys(map(Path, files)):
        if path.is_dir():
            yield from sorted(p for p in path.iterdir() if p.suffix.lower() in (".yaml", ".yml"))
        else:
            yield path


def _unwrap_list(document: Document) -> list[Document]:
    """Unwrap the List that `kubectl get -o yaml` prints."""
    data = document.data
    if isinstance(data, dict) and str(data.get("kind")).endswith("List"):
        items = data.get("items")
        return (
            [document.get_subdocument("items", n) for n in range(len(items))]
            if type(items) is list
            else []
        )
    return [document]


def _find_misspelled_kinds(documents: Sequence[Document]) -> Iterator[str]:
    """Yield an error for each apparent suite with a wrong `kind`, which would otherwise not run."""
    for document in documents:
        if isinstance(data := document.data, dict) and data.get("kind") != "EvalSuite":
            spec = data.get("spec")
            has_cases = isinstance(spec, dict) and spec.keys() & {"cases", "casesFromManifest"}
            if has_cases or str(data.get("kind")).strip().lower() in ("evalsuite", "evalsuites"):
                yield document.format_error(["kind"], "must be EvalSuite")


def _select_suites(sources: list[Document], inputs: Inputs) -> list[Document]:
    if not inputs.suite:
        return sources
    names = [_get_qualified_name(source.data) for source in sources]
    named_sources = zip(sources, names, strict=True)
    selected = [
        source for source, name in named_sources if inputs.suite in (name, name.rpartition("/")[2])
    ]
    if not selected:
        hint = (
            format_suggestion(inputs.suite, names)
            or f"; the files hold {', '.join(names) or 'none'}"
        )
        raise InputError(f"--suite: no EvalSuite is named {inputs.suite!r}{hint}")
    return selected


def _build_standalone_suite(
    manifests: list[Document], system: Document | None, inputs: Inputs
) -> Suite:
    if inputs.manifest and inputs.files:
        raise InputError(
            f"{', '.join(inputs.files)}: no EvalSuite document; --manifest replaces the cases of "
            "an EvalSuite, or runs with no other file"
        )
    if inputs.manifest:
        manifests = [read_manifest(inputs.manifest)]
    if len(manifests) != 1:
        files = ", ".join(inputs.files)
        raise InputError(f"{files}: no EvalSuite document; Lightspeed data goes in --eval-data")
    manifest, settings = manifests[0], read_settings(system)
    if not (inputs.endpoint and inputs.api and inputs.route) and not inputs.no_agent_calls:
        raise InputError(
            f"{manifest.source}: a manifest alone needs --endpoint, --api and --route, or --agent; "
            "Lightspeed data goes in --eval-data"
        )
    route = inputs.route or "agent"
    endpoint = Endpoint(inputs.endpoint or "", route, settings.timeout, settings.retries)
    agent = build_chat_agent(route, inputs.api or "OpenAI", endpoint, inputs, settings, model=route)
    suite = Suite(Path(manifest.source).stem, (), (agent,), prices=settings.build_price_table())
    controls = Controls(settings.concurrency, settings.max_cost)
    suite = replace(suite, controls=controls, outputs=read_export_settings(system))
    return apply_judges(attach_manifest(suite, manifest, system, inputs), system, inputs)
