"""Listing the EvalSuites that one code location serves."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from eval_pipeline.cluster.api import (
    FLEETS,
    GATEWAYS,
    PLATFORMS,
    SUITES,
    KubernetesApi,
    get_field,
    get_namespaced_name,
)
from eval_pipeline.cluster.settings import OperatorVariables
from eval_pipeline.cluster.target import (
    SHADOW_ANNOTATION,
    Target,
    get_platform_name,
    get_route_names,
    is_terminating,
)
from eval_pipeline.model import Json
from eval_pipeline.model.suite import compute_digest


class ClusterSnapshot:
    """A snapshot of the cluster. Raises ClusterError instead of returning a partial list."""

    def __init__(self, api: KubernetesApi, variables: OperatorVariables) -> None:
        suites = api.list(SUITES, label_selector=variables.selector)
        all_platforms = api.list(PLATFORMS)
        platforms = _group_by_metadata(all_platforms, "name")
        namespace_platforms = _group_by_metadata(all_platforms, "namespace")
        self._fleets = _group_by_metadata(api.list(FLEETS), "namespace")
        gateways = _group_by_metadata(api.list(GATEWAYS), "namespace")
        self.targets = {
            get_namespaced_name(suite): Target.from_resources(
                suite,
                platforms[get_platform_name(suite)],
                self._fleets[get_namespaced_name(suite)[0]],
                gateways[get_namespaced_name(suite)[0]],
                namespace_platforms[get_namespaced_name(suite)[0]],
            )
            for suite in suites
            if _is_served(suite, variables)
        }

    def compute_route_group(self, target: Target) -> str:
        """Return a key that is equal for suites that share a model route.

        A fleet that uses several routes links them into one group. The key depends only on the
        fleets, so every shard computes the same one.
        """
        namespace_fleets = self._fleets[target.namespace]
        fleet_routes = [
            get_route_names(fleet)
            for fleet in namespace_fleets
            if get_platform_name(fleet) == target.platform
        ]
        routes = get_route_names(target.fleet)
        while linked_routes := [
            other for other in fleet_routes if other & routes and other - routes
        ]:
            routes = routes.union(*linked_routes)
        return f"{target.namespace}/{compute_digest([target.platform, min(routes, default='')])}"


def _is_served(suite: Json, variables: OperatorVariables) -> bool:
    if variables.namespaces and get_namespaced_name(suite)[0] not in variables.namespaces:
        return False
    has_opted_in = (
        str(get_field(suite, "metadata", "annotations", SHADOW_ANNOTATION)).lower() == "true"
    )
    return not is_terminating(suite) and (has_opted_in or not variables.shadow)


def _group_by_metadata(resources: Sequence[Json], key: str) -> defaultdict[str, list[Any]]:
    groups = defaultdict(list)
    for resource in resources:
        groups[resource["metadata"][key]].append(resource)
    return groups
