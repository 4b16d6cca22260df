"""The stored total that counts toward an evaluation's cost cap, over all attempts and stages."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

from eval_pipeline.store import Record
from eval_pipeline.store.journal import Journal
from eval_pipeline.store.revisions import iter_revisions
from eval_pipeline.store.work_log import WorkLog
from eval_pipeline.transport.budget import LedgerEntry
from eval_pipeline.transport.prices import Prices


def open_ledger(record: Record) -> Journal:
    """Return the journal of the evaluation's cost entries."""
    return Journal(record.files, f"{record.prefix}/spending", LedgerEntry)


def reconcile_ledger(record: Record, ledger: Journal) -> list[LedgerEntry]:
    """Return entries for everything spent so far, and append to `ledger` those that it lacks."""
    stored_entries = list(ledger.read())
    missing_entries = []
    if not stored_entries and record.evaluation.purpose == "resume":
        inherited: list[LedgerEntry] = []
        for parent in itertools.islice(iter_revisions(record), 1, None):
            inherited += reconcile_ledger(parent, open_ledger(parent))
            if parent.evaluation.purpose != "rescore":  # a rescore's ledger starts at zero
                break
        overruns = {name: usd for entry in inherited for name, usd in entry.overruns.items()}
        missing_entries.append(LedgerEntry(_sum_costs(inherited), overruns))
    if record.evaluation.purpose != "rescore":  # a rescore's copied rows were paid for earlier
        # An attempt without a cap writes no ledger, so its costs are only in the work log.
        logged_usd = sum_logged_costs(record, range(record.count_chunks()))
        if (unrecorded_usd := logged_usd - _sum_costs(stored_entries + missing_entries)) > 0:
            missing_entries.append(LedgerEntry(unrecorded_usd))
    for entry in missing_entries:
        ledger.append(entry)
    return stored_entries + missing_entries


def sum_logged_costs(record: Record, chunk_indexes: Iterable[int]) -> Decimal:
    """Return the cost of the calls in the work logs of the chunks at `chunk_indexes`."""
    chunks = map(record.get_chunk, chunk_indexes)
    work_logs = (log for chunk in chunks for log in (chunk.work_log, chunk.confirmation_log))
    return sum((usd for log in work_logs for usd in _iter_logged_costs(record, log)), Decimal(0))


def _iter_logged_costs(record: Record, work_log: WorkLog) -> Iterator[Decimal]:
    prices = Prices(record.suite.prices)
    for transcript in work_log.iter_transcripts():
        agent_name = transcript.trial.agent
        if transcript.simulator_cost:
            yield transcript.simulator_cost
        for reply in transcript.list_billed_replies():
            cost = reply.cost
            if not cost and agent_name in record.suite.prices:  # an agent that names no model
                cost = prices.compute_cost(reply.usage, agent_name)
            if cost:
                yield cost.usd
    yield from (judgement.cost for judgement in work_log.iter_judgements() if judgement.cost)


def _sum_costs(entries: Sequence[LedgerEntry]) -> Decimal:
    return sum((entry.usd for entry in entries), Decimal(0))
