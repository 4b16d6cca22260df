"""Validating an EvalSuite in the cluster and translating it to a runnable `Suite`."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from eval_pipeline.cluster.api import get_field, get_list_field, get_namespaced_name
from eval_pipeline.cluster.bucket import ReportsBucket
from eval_pipeline.cluster.scoring_config import join_fingerprint
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.target import Target, is_terminating
from eval_pipeline.cluster.url_allow_list import is_url_allowed
from eval_pipeline.formats.chunking import chunk_suite
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.evalsuite.manifests import parse_manifest
from eval_pipeline.formats.evalsuite.resources import EvalSuite
from eval_pipeline.formats.evalsuite.suite import translate_evalsuite
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.validation import validate
from eval_pipeline.model import InputError, Suite


class PendingError(InputError):
    """A resource that the suite depends on is missing or not ready."""


@dataclass(frozen=True)
class Candidate:
    """An endpoint to call instead of the gateway."""

    endpoint: str
    api: str | None = None


def validate_target(target: Target, operator: OperatorConfig) -> None:
    """Validate `target` without reading its manifest.

    Raises:
        PendingError: A dependency is missing or not ready.
        InputError: The suite is invalid.
    """
    _validate_dependencies(target, operator)
    _translate_target(target, operator, Document("", []) if target.manifest_name else None, None)


def resolve_suite(
    target: Target, operator: OperatorConfig, candidate: Candidate | None = None
) -> tuple[Suite, str]:
    """Return the suite to run and the fingerprint of the inputs that it was built from.

    Raises:
        PendingError: A dependency is missing or not ready.
        InputError: The suite, its manifest or `candidate` is invalid.
        StoreError: The manifest could not be downloaded.
    """
    _validate_dependencies(target, operator)
    if candidate:
        validate_candidate(candidate, target, operator)
    content = manifest = None
    if target.manifest_name:
        bucket = ReportsBucket.from_name(operator.variables.reports_bucket)
        content = bucket.read_manifest(target)
        manifest = parse_manifest(target.manifest_name, content)
    fingerprint = join_fingerprint(target.compute_fingerprint(content), operator.scoring_digest)
    return chunk_suite(_translate_target(target, operator, manifest, candidate)), fingerprint


def validate_candidate(candidate: Candidate, target: Target, operator: OperatorConfig) -> None:
    """Raise InputError unless the operator's allow list matches `candidate.endpoint`."""
    allowed = operator.variables.candidates
    if not is_url_allowed(candidate.endpoint, allowed, target.namespace, target.platform):
        allowed_text = ", ".join(allowed) or "none"
        raise InputError(
            f"the endpoint is not among the candidates that the operator allows: {allowed_text}"
        )


def iter_pending_reasons(target: Target) -> Iterator[str]:
    """Yield a message for each Platform, fleet or gateway that is missing or not ready."""
    platform = next(
        (p for p in target.platforms if get_namespaced_name(p)[0] == target.namespace), None
    )
    if platform and is_terminating(platform):
        yield f"the Platform {target.platform!r} is being deleted"
    fleet_name = get_field(target.suite, "spec", "agentFleetRef", "name")
    dependencies = ("Platform", target.platform, platform), ("AgentFleet", fleet_name, target.fleet)
    for kind, name, resource in dependencies:
        if resource is None:
            yield f"there is no {kind} {name!r} in {target.namespace}"
        elif (phase := get_field(resource, "status", "phase")) != "Ready":
            yield f"the {kind} {name!r} is {phase or 'new'}, not Ready"
    if len(target.gateways) < 2:  # translation rejects two or more
        yield from _iter_gateway_pending_reasons(target)


def _validate_dependencies(target: Target, operator: OperatorConfig) -> None:
    validate(Document(target.title, target.suite), EvalSuite)
    platform_namespaces = [get_namespaced_name(platform)[0] for platform in target.platforms]
    if target.namespace in platform_namespaces and len(platform_namespaces) > 1:
        raise InputError(
            f"another namespace also has a Platform {target.platform!r}, and the two would share "
            "their manifests and reports"
        )
    # Kubernetes does not record who created a suite, so its namespace is its only identity.
    if target.tenant_count > 1 and target.namespace not in operator.variables.shared_namespaces:
        raise InputError(
            f"namespace {target.namespace} has Platforms of {target.tenant_count} tenants "
            "(spec.tenant), so a suite there could use another tenant's Platform and manifests; "
            "give each tenant a namespace, or have the operator list this one in sharedNamespaces"
        )
    for reason in iter_pending_reasons(target):
        raise PendingError(reason)
    if not operator.variables.reports_bucket:
        raise PendingError("the operator has configured no reports bucket")


def _iter_gateway_pending_reasons(target: Target) -> Iterator[str]:
    if not target.gateways:
        yield f"no ModelGateway in {target.namespace} refers to the Platform {target.platform!r}"
    for gateway in target.gateways:
        name, generation = get_namespaced_name(gateway)[1], gateway["metadata"]["generation"]
        if not get_list_field(gateway, "status", "routes"):
            yield f"the ModelGateway {name!r} serves no route yet"
        # Until the gateway applies a change, the old model's replies would pass the new one.
        statuses = [gateway.get("status"), *get_list_field(gateway, "status", "conditions")]
        observed_generations = [
            n
            for status in statuses
            if isinstance(n := get_field(status, "observedGeneration"), int)
        ]
        if max(observed_generations, default=generation) < generation:
            yield f"the ModelGateway {name!r} has not applied its latest change yet"


def _translate_target(
    target: Target, operator: OperatorConfig, manifest: Document | None, candidate: Candidate | None
) -> Suite:
    related_documents = [
        Document(f"{resource['kind']} {get_namespaced_name(resource)[1]}", resource)
        for resource in filter(None, (target.fleet, *target.gateways))
    ]
    inputs = Inputs(endpoint=candidate.endpoint, api=candidate.api) if candidate else Inputs()
    source = Document(target.title, target.suite)
    suite = translate_evalsuite(
        source, related_documents, lambda _: manifest, operator.system, inputs
    )
    allowed, agents = operator.variables.gateways, []
    for agent in suite.agents:
        assert agent.endpoint
        if not candidate and not is_url_allowed(
            agent.endpoint.url, allowed, target.namespace, target.platform
        ):
            raise InputError(
                f"the URL of route {agent.endpoint.name!r} is not among the gateways that the "
                f"operator allows: {', '.join(allowed)}"
            )
        # API keys in this process are the operator's, so they are not sent to a tenant's URL.
        agents.append(replace(agent, endpoint=replace(agent.endpoint, credentials=())))
    return replace(suite, agents=tuple(agents))
