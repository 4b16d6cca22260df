"""The last discovered suites, stored in the Dagster instance, which every process can read."""

from collections.abc import Mapping

import dagster as dg
import msgspec

from eval_pipeline.cluster.api import get_field
from eval_pipeline.cluster.discovery import ClusterSnapshot
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.formats.cron import parse_schedule
from eval_pipeline.formats.evalsuite.annotations import PREFIX
from eval_pipeline.formats.lightspeed import list_tenant_metrics
from eval_pipeline.model import Frozen, Json

SHARDS_ANNOTATION = PREFIX + "shards"
MAX_NAME_LENGTH = 253  # Kubernetes' limit, so a longer reference matches no Platform


class CatalogEntry(Frozen, frozen=True):
    spec: SuiteSpec
    version: str
    route_group: str = msgspec.field(name="lane")


Catalog = Mapping[str, CatalogEntry]
"""Keyed by `namespace/name`."""


def build_catalog(snapshot: ClusterSnapshot, operator: OperatorConfig) -> Catalog:
    # A manifest can change without a reload, so its suite gets a partition for every allowed
    # metric.
    allowed_metrics = tuple(list_tenant_metrics(operator.system))
    assertions = tuple(metric for metric in allowed_metrics if metric.startswith("assert:"))
    catalog = {}
    for target in snapshot.targets.values():
        metrics = allowed_metrics if target.manifest_name else assertions
        platform, schedule = target.platform[:MAX_NAME_LENGTH], _get_valid_schedule(target.suite)
        spec = SuiteSpec(
            target.name, metrics, target.namespace, platform, schedule, _is_sharded(target.suite)
        )
        catalog[target.title] = CatalogEntry(
            spec, target.version, snapshot.compute_route_group(target)
        )
    return catalog


def read_catalog(instance: dg.DagsterInstance, operator: OperatorConfig) -> Catalog:
    key = _build_cursor_key(operator)
    stored = instance.daemon_cursor_storage.get_cursor_values({key}).get(key, "{}")
    return msgspec.json.decode(stored, type=dict[str, CatalogEntry])


def write_catalog(instance: dg.DagsterInstance, operator: OperatorConfig, catalog: Catalog) -> None:
    encoded = msgspec.json.encode(catalog).decode()
    instance.daemon_cursor_storage.set_cursor_values({_build_cursor_key(operator): encoded})


def _get_valid_schedule(suite: Json) -> str | None:
    """Return the schedule, or None if it is invalid. The suite's status reports the error."""
    text = str(get_field(suite, "spec", "schedule") or "").strip()
    try:
        parse_schedule(text)
    except ValueError:
        return None
    return text


def _is_sharded(suite: Json) -> bool:
    """Only the annotation decides, because a manifest is not read until the suite runs."""
    count = get_field(suite, "metadata", "annotations", SHARDS_ANNOTATION)
    return count is not None and str(count).strip() != "1"


def _build_cursor_key(operator: OperatorConfig) -> str:
    return f"eval-pipeline/catalog/{operator.variables.shard}"
