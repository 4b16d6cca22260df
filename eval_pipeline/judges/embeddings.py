"""Embedding vectors for texts, from a service or a local model."""

import asyncio
import math
from collections.abc import Sequence

import msgspec

from eval_pipeline.judges.max_cost import get_max_call_cost
from eval_pipeline.judges.meter import UsageMeter
from eval_pipeline.judges.protocols import post_openai
from eval_pipeline.judges.routes import Route
from eval_pipeline.model import Usage
from eval_pipeline.transport.chat_replies import TokenCount, convert_body
from eval_pipeline.transport.errors import build_malformed_error
from eval_pipeline.transport.session import CallSession

FRAMING_TOKENS = 4  # for each text


class _Vector(msgspec.Struct):
    embedding: list[float]
    index: int | None = None  # Gemini omits index 0


class _Counts(msgspec.Struct):
    prompt_tokens: TokenCount = None


class _Embeddings(msgspec.Struct):
    data: list[_Vector]
    model: str | None = None
    usage: _Counts | None = None


async def embed(
    calls: CallSession, route: Route, meter: UsageMeter, texts: Sequence[str]
) -> list[list[float]]:
    """Return a vector for each of `texts`, and add the usage to `meter`. Raises CallError."""
    if route.provider.protocol == "local":
        from eval_pipeline.judges import local

        return list((await asyncio.to_thread(local.embed, route.model, texts)).tolist())

    max_usage = Usage(sum(len(text.encode()) + FRAMING_TOKENS for text in texts))
    bound = route.compute_cost(calls.prices, max_usage)
    max_cost = get_max_call_cost(route, calls.prices, len(texts))
    async with calls.budget.reserve_cost(
        bound, route.endpoint.name, max_cost=max_cost
    ) as reservation:
        request = route.parameters | {"input": list(texts)}
        body, _ = await post_openai(calls, route, "embeddings", request)
        reply = convert_body(body, _Embeddings, "a list of embeddings")
        tokens = reply.usage.prompt_tokens if reply.usage else None
        reservation.usd = route.compute_cost(
            calls.prices, Usage(tokens) if tokens else None, reply.model
        )
        meter.embedding_tokens += tokens or 0
        meter.add_cost(reservation.usd)
    vectors = [row.embedding for row in sorted(reply.data, key=lambda row: row.index or 0)]
    if len(vectors) != len(texts) or not all(0 < math.hypot(*v) < math.inf for v in vectors):
        raise build_malformed_error(
            "the embedding model did not give a usable vector for every text"
        )
    return vectors
