"""The W3C `traceparent` header, which lets a reply be found in the agent's own traces."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Self

_CURRENT_TRACE: ContextVar[TraceContext | None] = ContextVar("trace", default=None)


class TraceContext:
    """Adds a `traceparent` header to each HTTP request that is sent inside its `with` block.

    Attributes:
        trace_id: The id given to the constructor, or else a random one once a request was sent.
    """

    __slots__ = ("_token", "trace_id")

    def __init__(self, trace_id: str | None) -> None:
        self.trace_id = trace_id

    def __enter__(self) -> Self:
        self._token = _CURRENT_TRACE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT_TRACE.reset(self._token)


def build_trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return `traceparent` with a new parent id, unless the lower-case `headers` have their own."""
    trace = _CURRENT_TRACE.get()
    if trace is None or "traceparent" in headers:
        return {}
    random_digits = os.urandom(24).hex()
    trace.trace_id = trace.trace_id or random_digits[16:]
    return {"traceparent": f"00-{trace.trace_id}-{random_digits[:16]}-01"}  # 01: sampled
