"""Server-sent events whose data is JSON."""

import codecs
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import httpx
from httpx_sse import EventSource

from eval_pipeline.model.text import parse_json
from eval_pipeline.transport.errors import build_encoding_error
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, scrub_secrets

DONE = "[DONE]"
_HEADERS = {"content-type": "text/event-stream; charset=utf-8-sig"}


async def iter_json_events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[tuple[str, Any]]:
    """Yield each event's name and value, without secrets. Data that is not JSON stays text."""
    source = EventSource(httpx.Response(200, headers=_HEADERS, content=_terminate_stream(chunks)))
    async with contextlib.aclosing(source.aiter_sse()) as events:
        async for event in events:
            value = scrub_secrets(event.data, MIN_LENGTH_IN_REPLIES)
            with contextlib.suppress(ValueError):
                value = parse_json(value)
            yield event.event, value


async def _terminate_stream(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield `chunks`, checked as UTF-8, then the final blank line that servers often omit.

    This cannot complete a truncated event, whose data is not valid JSON.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()  # httpx would replace invalid bytes
    async for chunk in chunks:
        try:
            decoder.decode(chunk)
        except UnicodeDecodeError as error:
            raise build_encoding_error(error) from None
        yield chunk
    yield b"\n\n"
