"""An asset that is computed by a graph: plan -> one step for each shard -> merge.

No value passes between the steps, so they need no shared IO manager. A shard's number is in its
mapping key, and the ids of the evaluation and of the stored plan are in run tags.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import dagster as dg

from eval_pipeline.defs import shard_steps
from eval_pipeline.defs.executors import SERIAL_STEP_TAG, SHARD_STEP_TAG
from eval_pipeline.defs.spec import MERGE_OP, Stage
from eval_pipeline.defs.steps import Step

MAX_SHARD_ATTEMPTS = 3
RETRY_DELAY_SECONDS = 1
_KEY_SEPARATOR = "_of_"

StepOpener = Callable[[dg.AssetExecutionContext], AbstractContextManager[Step]]


def build_sharded_asset(
    name: str,
    stage: Stage,
    asset_spec: dg.AssetSpec,
    merge: Callable[[Step], Iterator[Any]],
    open_step: StepOpener,
    store_key: str,
    pool: str | None = None,
) -> dg.AssetsDefinition:
    """Define the asset `asset_spec`, which must have one dependency, as the graph `name`.

    `merge` yields the asset's events once every shard has ended.
    """
    nothing_input = {"upstream": dg.In(dg.Nothing)}
    options: dict[str, Any] = {"ins": nothing_input, "required_resource_keys": {store_key}}
    serial_options: dict[str, Any] = options | {"tags": {SERIAL_STEP_TAG: "true"}}

    @dg.op(name=f"{name}__plan", out=dg.DynamicOut(dg.Nothing), pool=pool, **serial_options)
    def plan_shards(context: dg.OpExecutionContext) -> Any:
        with open_step(dg.AssetExecutionContext(context)) as step:
            count = shard_steps.plan_shards(step, stage)
        for number in range(1, count + 1):
            yield dg.DynamicOutput(None, mapping_key=f"{number}{_KEY_SEPARATOR}{count}")

    @dg.op(
        name=f"{name}__shard",
        out=dg.Out(dg.Nothing),
        tags={SHARD_STEP_TAG: "true"},
        retry_policy=dg.RetryPolicy(max_retries=MAX_SHARD_ATTEMPTS, delay=RETRY_DELAY_SECONDS),
        **options,
    )
    def run_shard(context: dg.OpExecutionContext) -> None:
        number, count = map(int, str(context.get_mapping_key()).split(_KEY_SEPARATOR))
        # Dagster skips the steps after a failed one, so the last retry succeeds without working.
        # The trials that it omits are unknown, and the run still gets a verdict and reports.
        if context.retry_number >= MAX_SHARD_ATTEMPTS:
            context.log.error(
                f"Shard {number} of {count} failed {MAX_SHARD_ATTEMPTS} times, "
                "so its remaining cases are unknown."
            )
            return
        with open_step(dg.AssetExecutionContext(context)) as step:
            shard_steps.run_shard(step, stage, number - 1)

    @dg.op(name=f"{name}__merge", out=dg.Out(dg.Nothing), **serial_options)
    def merge_shards(context: dg.OpExecutionContext) -> Any:
        with open_step(dg.AssetExecutionContext(context)) as step:
            yield from merge(step)

    @dg.graph(name=name, ins={"upstream": dg.GraphIn()})
    def compute_asset(upstream: Any) -> Any:
        shards = plan_shards.alias("plan")(upstream).map(run_shard.alias("shard"))
        return merge_shards.alias(MERGE_OP)(shards.collect())

    [dependency] = asset_spec.deps
    return dg.AssetsDefinition.from_graph(
        compute_asset,
        keys_by_input_name={"upstream": dependency.asset_key},
        keys_by_output_name={"result": asset_spec.key},
        descriptions_by_output_name={"result": asset_spec.description or ""},
        group_name=asset_spec.group_name,
        partitions_def=asset_spec.partitions_def,
        backfill_policy=dg.BackfillPolicy.single_run() if asset_spec.partitions_def else None,
    )
