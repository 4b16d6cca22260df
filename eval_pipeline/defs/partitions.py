"""A suite's finished evaluations, as the partitions of its `rescored` asset."""

import dagster as dg

from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model.evaluation import get_original_id


def get_partitions_name(spec: SuiteSpec) -> str:
    return f"{spec.slug}_evaluations"


def build_evaluation_partitions(spec: SuiteSpec) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=get_partitions_name(spec))


def add_evaluation_partition(instance: dg.DagsterInstance, spec: SuiteSpec, id: str) -> None:
    """Add a partition for evaluation `id`. A revision shares its original's partition."""
    instance.add_dynamic_partitions(get_partitions_name(spec), [get_original_id(id)])
