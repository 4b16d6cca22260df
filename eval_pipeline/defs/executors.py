"""The executor that gives each step its own process or pod only if the run has shard steps."""

import sys

import dagster as dg

SHARD_STEP_TAG = "eval-pipeline/shard-step"
SERIAL_STEP_TAG = "eval-pipeline/serial-step"
"""Marks the other steps. They change the run's tags, and Dagster can lose concurrent changes."""

# Imported once for all steps. Opening the instance imports the private ones, which takes 0.8 s.
_PRELOADED_MODULES = [
    "eval_pipeline.definitions",
    "dagster._core.storage.sqlite_storage",
    "dagster._daemon",
]
_RETRIES_CONFIG: dict[str, object] = {"retries": {"enabled": {}}}
_STEP_LIMITS = [{"key": SERIAL_STEP_TAG, "limit": 1}]


class StepJobLauncher:
    """Marks a run launcher whose runs may create a Kubernetes Job for each step."""


# It has no config schema. That of `k8s_job_executor` would let anyone who can launch a run choose
# the image, ServiceAccount and mounts of its step pods.
@dg.executor(name="shard_aware", config_schema={})
def shard_aware_executor(context: dg.InitExecutorContext) -> dg.Executor:
    """Runs in one process, unless a selected asset is sharded."""
    ops = context.job.get_definition().graph.iterate_op_defs()
    if not any(SHARD_STEP_TAG in op.tags for op in ops):
        return _create_executor(dg.in_process_executor, context)
    if isinstance(context.instance.run_launcher, StepJobLauncher):
        from dagster_k8s import k8s_job_executor

        return _create_executor(k8s_job_executor, context, tag_concurrency_limits=_STEP_LIMITS)
    return _create_executor(
        dg.multiprocess_executor,
        context,
        tag_concurrency_limits=_STEP_LIMITS,
        max_concurrent=sys.maxsize,  # a queued shard's part of the concurrency would be unused
        start_method={"forkserver": {"preload_modules": _PRELOADED_MODULES}},
    )


def has_sharded_job(definitions: dg.Definitions) -> bool:
    return any(job.executor_def is shard_aware_executor for job in definitions.jobs or ())


def _create_executor(
    definition: dg.ExecutorDefinition, context: dg.InitExecutorContext, **config: object
) -> dg.Executor:
    assert definition.executor_creation_fn
    return definition.executor_creation_fn(
        dg.InitExecutorContext(context.job, definition, _RETRIES_CONFIG | config, context.instance)
    )
