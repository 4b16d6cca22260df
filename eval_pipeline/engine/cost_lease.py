"""Dividing what is left of a cost cap among shards, which then spend without coordination.

The leases of at most one plan are valid. Whoever spends from the whole cap revokes them first.
"""

import contextlib
from collections.abc import AsyncIterator, Sequence
from decimal import ROUND_DOWN, Decimal, localcontext

from msgspec.structs import replace

from eval_pipeline.engine.cost_ledger import open_ledger, reconcile_ledger, sum_logged_costs
from eval_pipeline.engine.locking import hold_key_lock
from eval_pipeline.model import Frozen
from eval_pipeline.store import Record
from eval_pipeline.store.journal import Journal
from eval_pipeline.transport.budget import Budget, LedgerEntry

_GRANT_NAME = "leases/grant.json"


class CostLease(Frozen, frozen=True):
    """One shard's part of the cost cap, for all its attempts."""

    plan_id: str
    shard_index: int
    shard_count: int
    usd: Decimal
    logged_usd: Decimal  # the cost in the shard's work logs when the lease was granted
    overruns: dict[str, Decimal] = {}  # as in `LedgerEntry`


class _Grant(Frozen, frozen=True):
    plan_id: str | None  # None once revoked
    shard_count: int


async def grant_leases(record: Record, plan_id: str, shard_count: int) -> list[CostLease]:
    """Return a lease for each shard, in proportion to its trials, or none if there is no cap.

    Hold the evaluation's lock for this. Raises StoreError.
    """
    if (cap := record.suite.controls.max_cost) is None:
        return []
    await revoke_leases(record)
    ledger = open_ledger(record)
    entries = reconcile_ledger(record, ledger)
    ledger.flush()
    remaining_usd = max(Decimal(0), cap - sum(entry.usd for entry in entries))
    overruns = {name: usd for entry in entries for name, usd in entry.overruns.items()}
    leases = []
    for index in range(shard_count):
        indexes = range(index, record.count_chunks(), shard_count)
        trial_count = sum(map(record.suite.count_trials, indexes))
        with localcontext(rounding=ROUND_DOWN):
            usd = remaining_usd * trial_count / max(1, record.suite.count_trials())
        logged_usd = sum_logged_costs(record, indexes)
        leases.append(CostLease(plan_id, index, shard_count, usd, logged_usd, overruns))
    record.write_json(_GRANT_NAME, _Grant(plan_id, shard_count))
    return leases


async def revoke_leases(record: Record) -> None:
    """Invalidate the granted leases, and wait for the shards that still use one.

    Hold the evaluation's lock for this. Raises StoreError.
    """
    if (grant := record.read_json(_GRANT_NAME, _Grant)) is None:
        return
    record.write_json(_GRANT_NAME, replace(grant, plan_id=None))
    for index in range(grant.shard_count):
        async with _hold_lease_lock(record, index):
            pass
    record.files.delete(f"{record.prefix}/{_GRANT_NAME}")


@contextlib.asynccontextmanager
async def hold_lease(record: Record, lease: CostLease, budget: Budget) -> AsyncIterator[None]:
    """Limit `budget` to what earlier attempts left of `lease`, and save its ledger entries.

    A duplicate of the shard waits. A revoked lease allows no cost. Raises StoreError.
    """
    async with _hold_lease_lock(record, lease.shard_index):
        grant = record.read_json(_GRANT_NAME, _Grant)
        is_valid = grant is not None and grant.plan_id == lease.plan_id
        ledger, lease_id = open_ledger(record), f"{lease.plan_id}/{lease.shard_index}"
        entries = _reconcile_lease(record, lease, lease_id, ledger) if is_valid else []
        budget.limit_to_lease(lease.usd if is_valid else Decimal(0))
        budget.attach_ledger(
            [LedgerEntry(overruns=lease.overruns), *entries],
            lambda entry: ledger.append(replace(entry, lease=lease_id)),
        )
        with ledger.flush_in_background():
            yield


def _reconcile_lease(
    record: Record, lease: CostLease, lease_id: str, ledger: Journal
) -> Sequence[LedgerEntry]:
    """Return the lease's entries. A killed attempt may have saved its rows but not its ledger."""
    entries = [entry for entry in ledger.read() if entry.lease == lease_id]
    indexes = range(lease.shard_index, record.count_chunks(), lease.shard_count)
    logged_usd = sum_logged_costs(record, indexes) - lease.logged_usd
    if (unrecorded_usd := logged_usd - sum(entry.usd for entry in entries)) > 0:
        entries.append(LedgerEntry(unrecorded_usd, lease=lease_id))
        ledger.append(entries[-1])
    return entries


def _hold_lease_lock(record: Record, index: int) -> contextlib.AbstractAsyncContextManager[None]:
    key = f"{record.prefix}/leases/{index}/lock"
    return hold_key_lock(record.files, key, f"the cost lease of shard {index} of {record.id}")
