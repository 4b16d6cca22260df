"""An EvalSuite with the resources that it references, and the fingerprint of that deployment."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from eval_pipeline.cluster.api import (
    FLEETS,
    GATEWAYS,
    PLATFORMS,
    SUITES,
    KubernetesApi,
    get_field,
    get_list_field,
    get_namespaced_name,
)
from eval_pipeline.formats.evalsuite.annotations import PREFIX
from eval_pipeline.model import Json
from eval_pipeline.model.suite import compute_digest

SHADOW_ANNOTATION = PREFIX + "shadow"


@dataclass(frozen=True)
class Target:
    suite: Json
    platforms: Sequence[Json]  # with the referenced name, in any namespace
    fleet: Json | None
    gateways: Sequence[Json]  # in the suite's namespace, and referencing its Platform
    namespace_platforms: Sequence[Json] = ()  # of any name, in the suite's namespace

    @classmethod
    def from_resources(
        cls,
        suite: Json,
        platforms: Sequence[Json],
        fleets: Sequence[Json],
        gateways: Sequence[Json],
        namespace_platforms: Sequence[Json],
    ) -> Self:
        """Select the resources that `suite` references.

        `fleets`, `gateways` and `namespace_platforms` must come from the suite's namespace.
        """
        platform, fleet = (
            get_platform_name(suite),
            get_field(suite, "spec", "agentFleetRef", "name"),
        )
        return cls(
            suite,
            [resource for resource in platforms if resource["metadata"]["name"] == platform],
            next((resource for resource in fleets if resource["metadata"]["name"] == fleet), None),
            [resource for resource in gateways if get_platform_name(resource) == platform],
            namespace_platforms,
        )

    @classmethod
    def read(
        cls, api: KubernetesApi, namespace: str, name: str, *, all_namespaces: bool = True
    ) -> Self | None:
        """Fetch a suite and its resources. Return None if it is deleted or terminating.

        `all_namespaces` lists Platforms cluster-wide, which requires a ClusterRoleBinding.
        """
        suite = api.get(SUITES, namespace, name)
        if suite is None or is_terminating(suite):
            return None
        platforms = api.list(PLATFORMS, None if all_namespaces else namespace)
        return cls.from_resources(
            suite,
            platforms,
            api.list(FLEETS, namespace),
            api.list(GATEWAYS, namespace),
            [resource for resource in platforms if get_namespaced_name(resource)[0] == namespace],
        )

    @property
    def namespace(self) -> str:
        return get_namespaced_name(self.suite)[0]

    @property
    def name(self) -> str:
        return get_namespaced_name(self.suite)[1]

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def version(self) -> str:
        """Changes when the suite's spec is edited, and when it is recreated."""
        return _get_version(self.suite)

    @property
    def resource_versions(self) -> list[str]:
        """Changes on any write to the suite or its resources."""
        resources = (
            self.suite,
            self.fleet,
            *self.platforms,
            *self.gateways,
            *self.namespace_platforms,
        )
        return [resource["metadata"]["resourceVersion"] for resource in resources if resource]

    @property
    def gateway_version(self) -> str:
        return _get_version(self.gateways[0]) if self.gateways else "/0"

    def has_possible_rollback(self, gateway_version: str) -> bool:
        """Return whether the gateway may have been changed and reverted since `gateway_version`.

        A fingerprint cannot detect that.
        """
        (old_uid, old_generation), (new_uid, new_generation) = (
            gateway_version.split("/"),
            self.gateway_version.split("/"),
        )
        return old_uid != new_uid or int(new_generation) - int(old_generation) > 1

    @property
    def platform(self) -> str:
        return get_platform_name(self.suite)

    @property
    def tenant_count(self) -> int:
        """Tenants with a Platform in this namespace. A Platform without `spec.tenant` is one."""
        return len(
            {
                str(get_field(p, "spec", "tenant") or get_namespaced_name(p))
                for p in self.namespace_platforms
            }
        )

    @property
    def manifest_name(self) -> str:
        return str(get_field(self.suite, "spec", "casesFromManifest") or "")

    @cached_property
    def resources_digest(self) -> str:
        """A digest of everything that a result depends on, except the manifest."""
        annotations = get_field(self.suite, "metadata", "annotations") or {}
        pipeline_annotations = {
            k: v for k, v in annotations.items() if k.startswith(PREFIX) and k != SHADOW_ANNOTATION
        }
        fleet = [get_platform_name(self.fleet), get_list_field(self.fleet, "spec", "agents")]
        routes = get_route_names(self.fleet)
        gateways = [_select_serving_config(gateway, routes) for gateway in self.gateways]
        return compute_digest(
            [self.version, self.suite.get("spec"), pipeline_annotations, fleet, gateways]
        )

    def compute_fingerprint(self, manifest: bytes | None) -> str:
        """Hash the resources and `manifest`. Anyone with read access to them can recompute it."""
        manifest_digest = (
            "inline" if manifest is None else hashlib.sha256(manifest).hexdigest()[:32]
        )
        return f"{self.resources_digest}.{manifest_digest}"

    def matches_resources(self, fingerprint: str) -> bool:
        """Return whether `fingerprint` was computed from the current resources."""
        return fingerprint.startswith(f"{self.resources_digest}.")


def get_platform_name(resource: Json | None) -> str:
    return str(get_field(resource, "spec", "platformRef", "name") or "")


def get_route_names(fleet: Json | None) -> set[str]:
    return {
        str(get_field(agent, "modelRoute")) for agent in get_list_field(fleet, "spec", "agents")
    }


def is_terminating(resource: Json) -> bool:
    return bool(resource["metadata"].get("deletionTimestamp"))


def _get_version(resource: Json) -> str:
    return "{uid}/{generation}".format_map(resource["metadata"])


def _select_serving_config(gateway: Json, routes: set[str]) -> list[Any]:
    """Return the gateway settings that affect replies on `routes`, which excludes rate limits."""
    shared_settings = {key: value for key, value in gateway["spec"].items() if key != "routes"}
    route_settings = [
        {key: value for key, value in route.items() if key != "rateLimit"}
        for part in ("spec", "status")
        for route in get_list_field(gateway, part, "routes")
        if isinstance(route, dict) and str(route.get("name")) in routes
    ]
    return [shared_settings, route_settings]
