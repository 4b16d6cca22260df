"""The job that runs one suite from `manifest` to `score` in a single run."""

from typing import Any

import dagster as dg

from eval_pipeline.defs.executors import shard_aware_executor
from eval_pipeline.defs.runs import SUITE_TAG
from eval_pipeline.defs.source import SuiteSource
from eval_pipeline.defs.spec import STAGE_ORDER, SuiteSpec


def build_suite_job(spec: SuiteSpec, source: SuiteSource) -> Any:
    """Define an unpartitioned job, in which the `judge_aggregate` step materializes the metrics.

    The UI launches a partitioned job as a job backfill. Dagster's "Re-execute from failure" for
    one raises ParameterCheckError on a partition range, and skips terminated runs.
    """
    return dg.define_asset_job(
        spec.job_name,
        selection=[spec.get_asset_key(stage) for stage in STAGE_ORDER if stage != "metric_scores"],
        description=f"Evaluates {spec.title}: calls its agents and scores their replies.",
        run_tags={SUITE_TAG: spec.title, **source.get_run_tags(spec)},
        executor_def=shard_aware_executor if spec.is_sharded else dg.in_process_executor,
    )
