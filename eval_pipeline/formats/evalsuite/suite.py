"""Translates an EvalSuite resource, from a file or from the cluster, into a Suite."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from eval_pipeline.formats.case_lists import CRD_CASE_KEYS, is_lightspeed_data
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.evalsuite.agents import FleetResolver, get_nested_value
from eval_pipeline.formats.evalsuite.annotations import read_annotations
from eval_pipeline.formats.evalsuite.cases import list_case_warnings, read_cases
from eval_pipeline.formats.evalsuite.requirements import apply_requirements
from eval_pipeline.formats.evalsuite.resources import EvalSuite
from eval_pipeline.formats.export_settings import read_export_settings
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.refusal_judges import assign_refusal_judges
from eval_pipeline.formats.settings import read_settings
from eval_pipeline.formats.validation import ErrorCollector, is_list, validate
from eval_pipeline.metrics import find_metric
from eval_pipeline.model import Controls, InputError, Suite

ManifestFinder = Callable[[EvalSuite], Document | None]
"""Returns a suite's manifest, or None if its cases are inline. Raises InputError."""


def translate_evalsuite(
    source: Document,
    related_documents: Sequence[Document],
    find_manifest: ManifestFinder,
    system: Document | None,
    inputs: Inputs,
) -> Suite:
    """Return the Suite that the EvalSuite resource `source` defines.

    `related_documents` contain its AgentFleet and ModelGateway. `system` is the operator's config.

    Raises:
        InputError: A resource or the manifest is invalid. It lists every error found.
    """
    errors, settings = ErrorCollector(), read_settings(system)
    with errors:
        resource = validate(source, EvalSuite)
    if errors:
        with errors:
            if isinstance(spec := source.data.get("spec"), dict) and spec.get("cases"):
                read_cases(source.get_subdocument("spec", "cases"))
        with errors:
            if isinstance(
                raw_annotations := get_nested_value(source, "metadata", "annotations"), dict
            ):
                read_annotations(source, raw_annotations, settings)
        name = get_nested_value(source, "metadata", "name")
        schedule_location = source.format_error(["spec", "schedule"], "")
        raise InputError(
            f"{error} (suite {name})" if name and error.startswith(schedule_location) else error
            for error in errors
        )

    spec, metadata = resource.spec, resource.metadata
    suite = Suite(
        metadata.name,
        cases=(),
        agents=(),
        platform=spec.platformRef.name,
        namespace=metadata.namespace,
        threshold=spec.passThreshold,
        schedule=spec.schedule or None,
        prices=settings.build_price_table(),
        controls=Controls(settings.concurrency),
        outputs=read_export_settings(system),
    )
    with errors:
        if manifest := find_manifest(resource):
            suite = attach_manifest(suite, manifest, system, inputs)
        elif spec.cases:
            suite = _attach_cases(suite, source.get_subdocument("spec", "cases"))
        else:
            raise InputError(
                source.format_error(["spec"], "has neither cases nor casesFromManifest")
            )
        suite = apply_judges(suite, system, inputs)
    resolver = FleetResolver(source, resource, related_documents, inputs)
    with errors:
        annotations = read_annotations(source, metadata.annotations, settings)
        agents = resolver.resolve_agents(annotations.agent_names, settings)
    errors.raise_if_any()
    suite = apply_requirements(suite, source, annotations)
    max_cost = settings.max_cost if annotations.max_cost is None else annotations.max_cost
    return replace(
        suite,
        agents=agents,
        repeats=annotations.repeat,
        baseline=annotations.baseline,
        margin=annotations.margin,
        max_regressions=annotations.max_regressions,
        tag_thresholds=annotations.tag_threshold,
        controls=replace(suite.controls, max_cost=max_cost, shards=annotations.shards),
        warnings=(*suite.warnings, *resolver.warnings),
    )


def attach_manifest(
    suite: Suite, manifest: Document, system: Document | None, inputs: Inputs
) -> Suite:
    """Return `suite` with the cases of `manifest`: an array of cases or a Lightspeed dataset.

    The judges in `system` score a Lightspeed dataset. Raises InputError if `manifest` is invalid.
    """
    data = manifest.data
    first_item = data[0] if is_list(data) and data else data
    if is_lightspeed_data(first_item):
        from eval_pipeline.formats.lightspeed import attach_tenant_dataset

        return attach_tenant_dataset(suite, manifest, system)
    if not is_list(data):
        raise InputError(
            manifest.format_error((), "a manifest is an array of cases, with no wrapper")
        )
    if any(isinstance(item, dict) and not item.keys() <= CRD_CASE_KEYS for item in data):
        from eval_pipeline.formats.evalsuite import manifest_cases

        if manifest_cases.has_schema_fields(manifest):
            return manifest_cases.attach_schema_cases(suite, manifest, system, inputs)
    return _attach_cases(suite, manifest)


def apply_judges(suite: Suite, system: Document | None, inputs: Inputs) -> Suite:
    """Return `suite` with its judged checks assigned to `--judge`, or else to `system`'s judges.

    Raises:
        InputError: the judges are misconfigured, or `--judge` has no check to decide.
    """
    metrics = map(find_metric, suite.get_metric_ids())
    needs_simulator = suite.summary.has_simulations and not inputs.simulator
    if not (
        inputs.rubric or needs_simulator or any(m and (m.judged or m.variant) for m in metrics)
    ):
        if inputs.judge:
            raise InputError(
                f"--judge has nothing to judge: no case of {suite.name} sets expectRefusal "
                "or rubric"
            )
        return suite
    if not (system or inputs.judge):
        return suite
    from eval_pipeline.formats.lightspeed.environment import export_environment
    from eval_pipeline.formats.lightspeed.panel import apply_core_settings
    from eval_pipeline.formats.lightspeed.system import read_system
    from eval_pipeline.formats.table.system import read_judges

    panel = read_judges(inputs.judge, system)
    if not panel.judges:
        return suite
    if system:
        config = read_system(system)
        controls = apply_core_settings(suite.controls, config)
        suite = replace(suite, controls=controls, environment=export_environment(system, config))
    return assign_refusal_judges(suite.replace_settings(panel=panel), panel)


def _attach_cases(suite: Suite, document: Document) -> Suite:
    cases = read_cases(document)
    return replace(suite, cases=cases, warnings=tuple(list_case_warnings(cases)))
