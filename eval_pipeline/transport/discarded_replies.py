"""Collects the replies that a trial paid for and that its transcript does not keep."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from eval_pipeline.model import Cost, Usage
from eval_pipeline.model.transcript import DiscardedReply

_DISCARDED_REPLIES: ContextVar[list[DiscardedReply]] = ContextVar("discarded_replies")


@contextlib.contextmanager
def collect_discarded_replies() -> Iterator[list[DiscardedReply]]:
    """Yield a list that receives each `record_discarded_reply` call in the block."""
    replies: list[DiscardedReply] = []
    with _DISCARDED_REPLIES.set(replies):
        yield replies


def record_discarded_reply(usage: Usage | None, cost: Cost | None) -> None:
    """Add a reply to the current trial's reported cost. A `cost` of None counts as unpriced."""
    _DISCARDED_REPLIES.get([]).append(DiscardedReply(usage, cost))
