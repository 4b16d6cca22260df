"""The sensor that reports evaluations made outside Dagster in the same store."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import dagster as dg

from eval_pipeline.defs import metadata
from eval_pipeline.defs.clock import SYSTEM_CLOCK, Clock
from eval_pipeline.defs.partitions import add_evaluation_partition, get_partitions_name
from eval_pipeline.defs.resources import STORE_KEY, EvalStore
from eval_pipeline.defs.runs import RUN_LABEL
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model import StoreError
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.reports import Report
from eval_pipeline.store import Record, Store
from eval_pipeline.store.journal import MAX_PARALLEL_REQUESTS

REPORTED_PARTITIONS = "eval_pipeline_seen"
"""The ids already reported. They are dynamic partitions, as a cursor is rewritten every tick."""
TICK_BUDGET_SECONDS = 2.0  # evaluations not reported by then are left to the next tick


def build_store_sensor(
    specs: Sequence[SuiteSpec], clock: Clock = SYSTEM_CLOCK, name_suffix: str = ""
) -> dg.SensorDefinition:
    store_key = STORE_KEY + name_suffix

    @dg.sensor(
        name=f"evaluations_in_store{name_suffix}",
        default_status=dg.DefaultSensorStatus.RUNNING,
        required_resource_keys={store_key},
    )
    def observe_evaluations(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Shows evaluations from the CLI and the Python API as observations of `score`."""
        eval_store: EvalStore = getattr(context.resources, store_key)
        instance, store = context.instance, eval_store.open_store()
        reported_ids, count = set(instance.get_dynamic_partitions(REPORTED_PARTITIONS)), 0
        previous_digests, processed_digests = set((context.cursor or "").split()), []
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            listings = list(executor.map(lambda s: store.list_suite_ids(s.platform, s.name), specs))
        suite_listings = list(zip(specs, listings, strict=True))
        random.shuffle(
            suite_listings
        )  # so that a suite with a constant backlog cannot starve the others
        deadline, is_over_budget = clock.monotonic() + TICK_BUDGET_SECONDS, False
        for spec, ids in suite_listings:
            # The cursor lists digests of processed listings, so an unchanged suite needs no query.
            listing_digest = compute_digest([spec.slug, ids])
            if listing_digest not in previous_digests:
                if is_over_budget:
                    continue
                try:
                    for record in _iter_unreported(instance, store, spec, reported_ids):
                        _report_evaluation(instance, eval_store, spec, record)
                        count += 1
                        if clock.monotonic() >= deadline:
                            break
                except StoreError as error:
                    context.log.warning(f"{spec.title}: {error}")
                    continue
                finally:
                    is_over_budget = clock.monotonic() >= deadline
            processed_digests += [listing_digest] if reported_ids.issuperset(ids) else []
        context.update_cursor(" ".join(processed_digests))
        return dg.SkipReason(f"New evaluations in the store: {count}.")

    return observe_evaluations


def _iter_unreported(
    instance: dg.DagsterInstance, store: Store, spec: SuiteSpec, reported_ids: set[str]
) -> Iterator[Record]:
    """Sync the suite's partitions with the store, and yield its unreported finished evaluations."""
    name = get_partitions_name(spec)
    # Read before the store's ids, because a run may be adding an evaluation.
    partition_keys = set(instance.get_dynamic_partitions(name))
    ids = store.list_suite_ids(spec.platform, spec.name)
    for pruned in partition_keys - set(map(get_original_id, ids)):
        instance.delete_dynamic_partition(name, pruned)
    if restored := {get_original_id(id) for id in ids if id in reported_ids} - partition_keys:
        instance.add_dynamic_partitions(name, sorted(restored))
    yield from (
        r for r in store.iter_records([id for id in ids if id not in reported_ids]) if r.verdict
    )


def _report_evaluation(
    instance: dg.DagsterInstance, store: EvalStore, spec: SuiteSpec, record: Record
) -> None:
    add_evaluation_partition(instance, spec, record.id)
    if not instance.has_run(record.evaluation.labels.get(RUN_LABEL, "")):
        # An observation, not a materialization: CLI flags can change the cases and the threshold,
        # so this evaluation must not trigger the assets that wait for the check.
        observation_metadata = metadata.describe_verdict(Report.from_record(record), store)
        instance.report_runless_asset_event(
            dg.AssetObservation(spec.get_asset_key("score"), metadata=observation_metadata)
        )
    instance.add_dynamic_partitions(REPORTED_PARTITIONS, [record.id])
