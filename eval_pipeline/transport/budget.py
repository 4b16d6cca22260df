"""Enforces an evaluation's cost cap, including the calls in flight.

A call's `bound` is estimated from its request, and a service can exceed it. Its `max_cost` cannot
be exceeded. All calls in flight but one reserve their `max_cost`, so only that one can overshoot. A
`service` is the name of the agent, judge or embedding model that is called.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal

from eval_pipeline.model import Frozen
from eval_pipeline.transport.errors import CallError, Stopped

CAP_REACHED = "the cost cap was reached"
OVERRUN_MULTIPLIER = 2  # after a cost exceeds its bound, later calls reserve this multiple of it
LEASE_HEADROOM_FACTOR = 2  # leaves as much for judges as for the open conversations
_ZERO = Decimal(0)


class LedgerEntry(Frozen, frozen=True):
    """A ledger entry. A call is entered at its estimate, then corrected to its actual cost."""

    usd: Decimal = _ZERO
    overruns: dict[str, Decimal] = {}  # by service, an actual cost that exceeded its bound
    lease: str | None = None  # the id of the lease that a shard paid from


@dataclass
class Reservation:
    """The caller's handle on a reserved call."""

    usd: Decimal | None = _ZERO  # the actual cost, set by the caller; None if unpriced
    affordable_fraction: Decimal = Decimal(
        1
    )  # the affordable fraction of the range from `min_bound` to `bound`


@dataclass
class _Call:
    budget: Budget
    service: str
    bound: Decimal
    min_bound: Decimal  # the lowest value to which `bound` can be reduced
    max_cost: Decimal | None
    request_count: int = 1  # each with the above bounds
    extra_usd: Decimal = _ZERO  # the cost of requests whose replies were discarded
    estimate: Decimal | None = None  # the amount in the ledger, for each request; None once settled
    reserved: Decimal = _ZERO  # the part of the cap that other calls may not use
    is_billable: bool = False  # the service may have processed an attempt
    is_cost_unknown: bool = False  # that attempt got no reply, so its cost is unknown


_CURRENT_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


class Budget:
    """One evaluation's spending in US dollars. With a `cap` of None, nothing is limited."""

    def __init__(self, cap: Decimal | None) -> None:
        self.cap = cap
        self.spent = _ZERO
        self._is_lease = False
        self._max_costs: dict[str, Decimal] = {}  # by service, of its latest call
        self.reached: str | None = None  # the stop message, once a call has been rejected
        self._append_entry: Callable[[LedgerEntry], None] = lambda entry: None
        self._overruns: dict[str, Decimal] = {}
        self._in_flight: Counter[str] = Counter()  # by service
        self._unbounded_call: _Call | None = None  # in flight without its max_cost reserved
        self._reserved = self._conversation_usd = _ZERO
        self._conversation_services: dict[asyncio.Task[object] | None, str] = {}  # in a lease
        self._success_counts: Counter[str] = Counter()
        self._rejected_amounts: dict[str, Decimal] = {}  # by service, the amount that did not fit
        self._changed = asyncio.Event()

    def limit_to_lease(self, usd: Decimal) -> None:
        """Make `usd`, a shard's part of the cost cap, the limit.

        Every call then reserves its `max_cost`, so that no shard can overshoot. No call's bound is
        reduced, since the whole cap may have room for it.
        """
        self.cap, self._is_lease = usd, True

    def attach_ledger(
        self, previous_entries: Iterable[LedgerEntry], append_entry: Callable[[LedgerEntry], None]
    ) -> None:
        """Count `previous_entries` as spent, and pass each new entry to `append_entry`."""
        for entry in previous_entries:
            self.spent += entry.usd
            self._overruns |= entry.overruns
        self._append_entry = append_entry

    @contextlib.asynccontextmanager
    async def reserve_cost(
        self,
        bound: Decimal | None,
        service: str = "",
        min_bound: Decimal | None = None,
        *,
        max_cost: Decimal | None = None,
    ) -> AsyncIterator[Reservation]:
        """Reserve a call's estimated cost until the block sets the actual cost on the result.

        A service's calls run one at a time until one succeeds, which shows whether its costs stay
        within their bounds.

        Args:
            bound: The estimated upper bound on the cost; None if the call is unpriced.
            service: The agent, judge or embedding model.
            min_bound: The lowest bound that the caller can reduce the call to, if `bound` does not
                fit under the cap.
            max_cost: The cost that the call cannot exceed. Calls without one run one at a time.

        Raises:
            Stopped: The call is unpriced, or does not fit under the cap.
        """
        reservation = Reservation()
        if self.cap is None:
            yield reservation
            return
        if bound is None:
            raise Stopped("a call with no price cannot be made under a cost cap")
        call = _Call(self, service, bound, bound if min_bound is None else min_bound, max_cost)
        self._max_costs[service] = max_cost or _ZERO
        await self._reserve_call(call)
        if call.bound < bound:
            reservation.affordable_fraction = (call.bound - call.min_bound) / (
                bound - call.min_bound
            )
        call.min_bound = call.bound  # a retry sends the same request
        token = _CURRENT_CALL.set(call)
        try:
            yield reservation
            self._success_counts[service] += 1
        except BaseException:
            reservation.usd = reservation.usd or (None if call.is_billable else _ZERO)
            raise
        finally:
            _CURRENT_CALL.reset(token)
            self._settle_call(call, reservation.usd)

    @contextlib.asynccontextmanager
    async def reserve_conversation(
        self, turn_bounds: Iterable[Decimal], service: str
    ) -> AsyncIterator[None]:
        """Wait until `turn_bounds` fit under the cap beside those of the open conversations.

        Otherwise the cap could interrupt all conversations at once, and waste their cost. A
        conversation starts regardless if no other is open. If it then does not fit in a lease,
        the lease counts as reached, so that the caller does not start it.
        """
        if self.cap is None:
            yield
            return
        bounds = list(turn_bounds)
        while True:
            required_usd = sum((self._apply_overrun(bound, service) for bound in bounds), _ZERO)
            total_usd = self._conversation_usd + required_usd
            if has_headroom := self._is_lease and len(bounds) > 1:
                total_usd = LEASE_HEADROOM_FACTOR * total_usd + self._max_costs.get(service, _ZERO)
            if not required_usd or self.spent + total_usd <= self.cap:
                break
            if not self._conversation_usd:
                if has_headroom:
                    self.reject_call(f"the next conversation could cost ${required_usd:.4f}")
                break
            await self._changed.wait()
        self._conversation_usd += required_usd
        task = asyncio.current_task()
        if has_headroom and required_usd:
            self._conversation_services[task] = service
        try:
            yield
        finally:
            self._conversation_services.pop(task, None)
            self._conversation_usd -= required_usd
            self._notify_waiters()

    def reject_call(self, reason: str) -> Stopped:
        """Mark the cap as reached because of `reason`, and return the error to raise."""
        self.reached = f"{CAP_REACHED} (${self.spent:.4f} of ${self.cap:f} is spent, and {reason})"
        return Stopped(self.reached)

    def _apply_overrun(self, bound: Decimal, service: str) -> Decimal:
        return max(bound, OVERRUN_MULTIPLIER * self._overruns.get(service, _ZERO))

    async def _reserve_call(self, call: _Call) -> None:
        assert self.cap is not None
        while True:
            remaining_usd = self.cap - self.spent - self._get_withheld_amount()
            # After one call is rejected, a cheaper one would start a case that cannot finish.
            min_amount = self._rejected_amounts.get(call.service) or self._get_min_amount(call)
            if min_amount > remaining_usd:
                self._rejected_amounts[call.service] = min_amount
                raise self.reject_call(f"the next call could cost ${min_amount:.4f}")
            amount = min(
                self._apply_overrun(call.bound, call.service), remaining_usd / call.request_count
            )
            reserved = self._get_reservation(call, amount)
            if reserved is not None and self._reserved + reserved <= remaining_usd:
                break
            await self._changed.wait()
        call.bound = min(call.bound, amount)
        call.estimate, call.reserved, call.is_billable, call.is_cost_unknown = (
            amount,
            reserved,
            False,
            False,
        )
        self._reserved += reserved
        self._in_flight[call.service] += 1
        self._unbounded_call = self._unbounded_call or call
        # Written before the call, so that a killed run still counts it.
        self._append_entry(LedgerEntry(amount * call.request_count))

    def _get_withheld_amount(self) -> Decimal:
        """Return the part of a lease that the current task must leave to open conversations.

        A conversation that the lease interrupts is paid for again, but a judge's call can wait.
        """
        services = self._conversation_services
        if not services or asyncio.current_task() in services:
            return _ZERO
        max_costs = (self._max_costs.get(service, _ZERO) for service in set(services.values()))
        return self._conversation_usd + max(max_costs)

    def _get_min_amount(self, call: _Call) -> Decimal:
        """Return how much of the cap must be unspent for `call` to start."""
        if not self._is_lease:
            return self._apply_overrun(call.min_bound, call.service) * call.request_count
        amount = self._apply_overrun(call.bound, call.service)
        return self._get_max_amount(call, amount)

    def _get_max_amount(self, call: _Call, amount: Decimal) -> Decimal:
        """Return the cost that `call` cannot exceed, which is infinite if that is unknown."""
        if call.max_cost is None or self._overruns.get(call.service, _ZERO) > call.max_cost:
            return Decimal("Infinity")
        return max(amount, call.max_cost) * call.request_count

    def _get_reservation(self, call: _Call, amount: Decimal) -> Decimal | None:
        """Return what `call` must reserve to start now, or None if it must wait for another."""
        if self._in_flight[call.service] and not self._success_counts[call.service]:
            return None
        if self._unbounded_call is None and not self._is_lease:
            return amount * call.request_count
        return self._get_max_amount(call, amount)

    def _settle_call(self, call: _Call, usd: Decimal | None) -> None:
        if (estimate := call.estimate) is None:
            return
        usd = estimate if usd is None else usd
        is_overrun = usd != estimate and usd > max(
            call.bound, self._overruns.get(call.service, _ZERO)
        )
        overruns = {call.service: usd} if is_overrun else {}
        self._overruns |= overruns
        total_usd, call.extra_usd = usd + call.extra_usd, _ZERO
        self._append_entry(LedgerEntry(total_usd - estimate * call.request_count, overruns))
        self._reserved -= call.reserved
        self.spent += total_usd
        call.estimate = None
        self._in_flight[call.service] -= 1
        if self._unbounded_call is call:
            self._unbounded_call = None
        self._notify_waiters()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


async def reserve_attempt() -> None:
    """Before an attempt: charge a previous one whose cost is unknown, and reserve again."""
    if (call := _CURRENT_CALL.get()) and call.is_cost_unknown:
        call.budget._settle_call(call, None)
        await call.budget._reserve_call(call)


def charge_discarded_request(usd: Decimal | None) -> None:
    """Add the cost of a request whose reply the current call discards; None if it is unknown."""
    if (call := _CURRENT_CALL.get()) and call.estimate is not None:
        call.extra_usd += call.estimate if usd is None else usd


async def reserve_rerun(request_count: int) -> None:
    """Settle the current call's discarded requests, and reserve `request_count` further ones.

    This may wait for other calls, so the caller must hold no resource that they need.

    Raises:
        Stopped: The further requests do not fit under the cap.
    """
    if call := _CURRENT_CALL.get():
        call.budget._settle_call(call, _ZERO)
        call.request_count = request_count
        await call.budget._reserve_call(call)


@contextlib.contextmanager
def track_attempt() -> Iterator[None]:
    """Wrap one attempt, and mark its cost as unknown if it times out or is disconnected."""
    call = _CURRENT_CALL.get()
    if call is None:
        yield
        return
    was_billable, call.is_billable = call.is_billable, True
    try:
        yield
    except BaseException as error:
        if _is_unbilled(error):
            call.is_billable = was_billable
        else:
            call.is_cost_unknown = True
        raise


def _is_unbilled(error: BaseException) -> bool:
    if not isinstance(error, CallError) or error.symptom == "timeout":
        return False
    return error.status is not None or error.symptom == "unreachable"
