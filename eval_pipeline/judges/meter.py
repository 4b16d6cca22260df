"""The tokens and cost of one judgement."""

import asyncio
import contextlib
from collections.abc import Iterator
from decimal import Decimal

from eval_pipeline.model import Usage


class UsageMeter:
    """Accumulates the usage of the calls that one judgement makes."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.embedding_tokens = 0
        self.cost: Decimal | None = Decimal(0)  # None if any call was unpriced
        self._pending_calls: set[asyncio.Future[None]] = set()

    def add_cost(self, usd: Decimal | None) -> None:
        """Add one call's cost; `usd` is None if the call was unpriced."""
        self.cost = None if usd is None or self.cost is None else self.cost + usd

    async def wait_for_calls(self) -> None:
        """Wait for the calls in flight, which can outlast a concurrent call that failed."""
        while self._pending_calls:
            await asyncio.wait(self._pending_calls)

    @contextlib.contextmanager
    def _track_call(self) -> Iterator[None]:
        call: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pending_calls.add(call)
        try:
            yield
        finally:
            self._pending_calls.remove(call)
            call.set_result(None)
