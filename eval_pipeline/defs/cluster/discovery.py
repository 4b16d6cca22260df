"""The sensor that synchronizes the definitions and each suite's readiness with the cluster."""

import threading

import dagster as dg

# Private: the public client reloads through the webserver, which code servers cannot reach.
from dagster._grpc.client import DagsterGrpcClient

from eval_pipeline.cluster.api import KubernetesApi
from eval_pipeline.cluster.discovery import ClusterSnapshot
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.status import write_status
from eval_pipeline.cluster.target import Target
from eval_pipeline.defs.cluster.catalog import Catalog, build_catalog, write_catalog
from eval_pipeline.defs.cluster.ticks import process_items

RELOAD_TIMEOUT_SECONDS = 180
_reload_lock = threading.Lock()


def build_discovery_sensor(
    api: KubernetesApi, operator: OperatorConfig, loaded_catalog: Catalog
) -> dg.SensorDefinition:
    # The resource versions last validated, by suite. Unchanged suites are skipped.
    validated_versions: dict[str, list[str]] = {}

    def update_status(target: Target) -> None:
        write_status(api, target, operator)
        validated_versions[target.title] = target.resource_versions

    @dg.sensor(
        name="discover_suites",
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def discover_suites(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Reloads the definitions when suites change, and updates each EvalRunnable condition."""
        snapshot = ClusterSnapshot(api, operator.variables)
        targets = snapshot.targets.values()
        changed = (t for t in targets if validated_versions.get(t.title) != t.resource_versions)
        errors = process_items(changed, update_status)
        catalog = build_catalog(snapshot, operator)
        if catalog != loaded_catalog:
            write_catalog(context.instance, operator, catalog)
            reload_definitions(context)
        if errors:
            raise dg.Failure("\n".join(errors))
        return dg.SkipReason(
            f"{len(catalog)} suites{'' if catalog == loaded_catalog else '; reloading'}."
        )

    return discover_suites


def reload_definitions(context: dg.SensorEvaluationContext) -> None:
    """Ask the parent `dagster code-server` process to replace this process."""
    origin = context.code_location_origin
    port, socket = getattr(origin, "port", None), getattr(origin, "socket", None)
    if not (port or socket):
        raise dg.Failure(
            "The suites changed, and only `dagster code-server start` can reload them."
        )

    def request_reload() -> None:
        try:
            DagsterGrpcClient(port=port, socket=socket).reload_code(timeout=RELOAD_TIMEOUT_SECONDS)
        finally:
            _reload_lock.release()

    if _reload_lock.acquire(blocking=False):
        threading.Thread(target=request_reload, name="reload", daemon=True).start()
