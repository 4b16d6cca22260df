"""Reads the body of an HTTP reply, decompressed and within a size limit.

Some gateways compress although the request asks for `identity`. httpx2 decompresses those replies,
because it yields at most 1 MiB at a time, where httpx expands a chunk to any size.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any

import httpx

from eval_pipeline.transport.errors import CallError, build_malformed_error

MAX_REPLY_BYTES = 8 * 2**20


async def aiter_body(
    raw_chunks: AsyncIterator[bytes], headers: Mapping[str, str]
) -> AsyncGenerator[bytes]:
    """Yield the decompressed chunks of a body with these response `headers`.

    Raises:
        CallError: The body exceeds MAX_REPLY_BYTES, compressed or not, or cannot be decompressed.
    """
    chunks = _limit_async_chunks(raw_chunks)
    with _open_decoder(headers, chunks) as decoder:
        async for chunk in _limit_async_chunks(decoder.aiter_bytes()) if decoder else chunks:
            yield chunk


def read_body(response: httpx.Response) -> bytes:
    """Return the whole body of a synchronous `response`. Raises CallError as `aiter_body` does."""
    chunks = _limit_chunks(response.iter_raw())
    with _open_decoder(response.headers, chunks) as decoder:
        return b"".join(_limit_chunks(decoder.iter_bytes()) if decoder else chunks)


@contextlib.contextmanager
def _open_decoder(
    headers: Mapping[str, str], chunks: Iterator[bytes] | AsyncIterator[bytes]
) -> Iterator[Any]:
    """Yield an httpx2 response that decompresses `chunks`, or None if they are not compressed."""
    encoding = headers.get("content-encoding", "").lower()
    if encoding in ("br", "zstd") or "," in encoding:
        raise build_malformed_error(
            "the reply has a Content-Encoding that was not requested", encoding
        )
    if encoding not in ("gzip", "deflate"):
        yield None
        return
    import httpx2

    try:
        yield httpx2.Response(200, headers={"content-encoding": encoding}, content=chunks)
    except httpx2.DecodingError as error:
        raise CallError("Network", f"invalid {encoding} data: {error}", symptom="broken") from None


async def _limit_async_chunks(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    byte_count = 0
    async for chunk in chunks:
        _check_size(byte_count := byte_count + len(chunk))
        yield chunk


def _limit_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    byte_count = 0
    for chunk in chunks:
        _check_size(byte_count := byte_count + len(chunk))
        yield chunk


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_REPLY_BYTES:
        message = f"the reply is larger than {MAX_REPLY_BYTES // 2**20} MiB"
        raise CallError("TooLarge", message, unusable=True)
