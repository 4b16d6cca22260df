"""Dagster definitions for the cluster's EvalSuites, and the sensors that serve them."""

import gc

import dagster as dg

from eval_pipeline.cluster.api import KubernetesApi
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.defs.clock import SYSTEM_CLOCK, Clock
from eval_pipeline.defs.cluster.catalog import read_catalog
from eval_pipeline.defs.cluster.discovery import build_discovery_sensor
from eval_pipeline.defs.cluster.manifests import build_manifest_sensor
from eval_pipeline.defs.cluster.publishing import build_publishing_sensor
from eval_pipeline.defs.cluster.requests import build_request_sensor
from eval_pipeline.defs.cluster.source import ClusterSource
from eval_pipeline.defs.factory import build_suite_definitions
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_plugins
from eval_pipeline.runtime.interpreter import RELAXED_GC_THRESHOLDS


def build_cluster_definitions(clock: Clock = SYSTEM_CLOCK) -> dg.Definitions:
    """Build the definitions from the stored catalog.

    Loading calls neither the API server nor S3, so their outages remove no definitions. `clock`
    times the waits and timeouts of runs and sensors.
    """
    # Definitions are long-lived, and garbage collection would add 50% to the reload time.
    gc.set_threshold(*RELAXED_GC_THRESHOLDS)
    operator, api = OperatorConfig.from_environment(), KubernetesApi()
    load_plugins(Inputs(plugin=operator.variables.plugins))
    with dg.DagsterInstance.get() as instance:
        catalog = read_catalog(instance, operator)
    specs = [entry.spec for entry in catalog.values()]
    suites = build_suite_definitions(specs, ClusterSource(api, operator, catalog, clock))
    sensors = [
        build_discovery_sensor(api, operator, catalog),
        build_request_sensor(api, operator, catalog, list(suites.jobs or ()), clock),
        build_manifest_sensor(api, operator),
        build_publishing_sensor(api, operator, catalog, clock),
    ]
    return dg.Definitions.merge(suites, dg.Definitions(sensors=sensors))
