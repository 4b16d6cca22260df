"""Upper bounds on the cost of agent calls, derived from the size of their requests."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

import msgspec

from eval_pipeline.agents.chat import get_token_limit
from eval_pipeline.agents.history import build_chat_history
from eval_pipeline.model import Agent, Case, Json, Turn, Usage
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.transport.prices import Prices, get_choice_count

BOUNDED_DRIVERS = "openai", "anthropic", "openai_responses"
"""Drivers whose requests contain the whole prompt and set a token limit for the reply."""
FRAMING_TOKENS = 16  # for each message


def iter_turn_bounds(prices: Prices, agent: Agent, case: Case) -> Iterator[Decimal]:
    """Yield the cost bound of each turn, assuming that earlier replies reach their token limit."""
    history_sizes = [
        count_message_bytes(m) for t in case.turns[:1] for m in build_chat_history(t.history)
    ]
    for turn in () if agent.driver == RECORDED_DRIVER else case.turns:
        yield compute_turn_bound(prices, agent, turn, history_sizes) or Decimal(0)
        history_sizes += count_bytes(turn.query), get_reply_limit(agent, turn)


def compute_turn_bound(
    prices: Prices, agent: Agent, turn: Turn, history_sizes: Sequence[int]
) -> Decimal | None:
    """Return the cost of `turn` at one token per byte, or None if the agent has no price.

    `history_sizes` are the sizes of the earlier messages in bytes.
    """
    extras = agent.settings.get("request_params"), turn.request_params, turn.attachments
    sizes = [count_bytes(agent.system_prompt or ""), *history_sizes, count_bytes(turn.query)]
    prompt = sum(sizes) + FRAMING_TOKENS * len(sizes) + len(msgspec.json.encode(extras))
    reply = get_reply_limit(agent, turn)
    # Writing to a prompt cache can cost more than plain input.
    usages = Usage(prompt, reply), Usage(output=reply, cache_write=prompt)
    costs = (prices.compute_cost(usage, agent.model or agent.name) for usage in usages)
    return max((cost.usd for cost in costs if cost), default=None)


def get_reply_limit(agent: Agent, turn: Turn) -> int:
    """Return the maximum output tokens of `turn`, summed over the requested choices."""
    parameters = agent.settings.get("request_params", {}) | turn.request_params
    limits = (parameters.get(key) for key in ("max_completion_tokens", "max_tokens"))
    limit = next((limit for limit in limits if isinstance(limit, int)), get_token_limit(agent))
    return max(1, limit) * get_choice_count(parameters)


def count_message_bytes(message: Json) -> int:
    """Return the size of a chat message's content and tool calls."""
    calls = message.get("tool_calls")
    return count_bytes(message["content"] or "") + (len(msgspec.json.encode(calls)) if calls else 0)


def count_bytes(text: str) -> int:
    return len(text.encode())
