"""Prices of calls, from the configured price table or else the offline genai-prices data."""

import functools
import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from eval_pipeline.model import Agent, Cost, Price, Reply, Usage

_REGION_PREFIX = re.compile(r"[a-z-]+\.(?=.*\.)")
_BEDROCK_ID = re.compile(r"([a-z-]+\.)?[a-z][a-z0-9]*\.[a-z]")


class Prices:
    """Looks up models' prices. Entries in `table` override those of genai-prices."""

    def __init__(self, table: Mapping[str, Price]) -> None:
        self._table = table

    def compute_cost(
        self, usage: Usage | None, *models: str | None, provider: str = ""
    ) -> Cost | None:
        """Return the cost of `usage` for the first priced of `models`, or None if unpriced."""
        priced_model = usage and self.find_price(
            *models, provider=provider, prompt_tokens=usage.prompt
        )
        if not usage or not priced_model:
            return None
        model, price = priced_model
        total = usage.input * price.input + usage.output * price.output
        cached = (usage.cache_read, price.cache_read), (usage.cache_write, price.cache_write)
        for tokens, rate in cached:
            if tokens and rate is None:
                return None
            total += tokens * (rate or 0)
        return Cost(total / 1_000_000, model)

    def compute_reply_cost(self, reply: Reply, agent: Agent) -> Cost | None:
        """Return the cost of `reply`. An agent without a model may have a price under its name."""
        model = agent.model or (agent.name if agent.name in self._table else None)
        return reply.cost or self.compute_cost(reply.usage, reply.model, model)

    def get_max_call_cost(
        self, *models: str | None, provider: str = "", request_count: int | None = 1
    ) -> Decimal | None:
        """Return the maximum cost of one call to the first priced of `models`, if it is known.

        That is the price table's `max_tokens_per_call`, or else `request_count` context windows,
        at the model's highest rate. A `request_count` of None means any number of requests.
        """
        if not (
            priced_model := self.find_price(*models, provider=provider, prompt_tokens=sys.maxsize)
        ):
            return None
        model, price = priced_model
        rate = max(price.input, price.output, price.cache_read or 0, price.cache_write or 0)
        if not rate:
            return Decimal(0)
        token_count = price.max_tokens_per_call
        if not token_count and request_count and (entry := _find_model(model, provider)):
            token_count = request_count * (entry.context_window or 0)
        return Decimal(rate) * token_count / 1_000_000 if token_count else None

    def find_price(
        self, *models: str | None, provider: str = "", prompt_tokens: int = 0
    ) -> tuple[str, Price] | None:
        """Return the first priced of `models` and its rates for `prompt_tokens`, or None."""
        model_ids = [model for model in models if model]
        for model in model_ids:
            region = _REGION_PREFIX.match(model)
            for key in (model, model[region.end() :] if region else model):
                if key in self._table:
                    return key, self._table[key]
        # Bedrock replies with a short id. The configured id is longer, and selects the region.
        if len(model_ids) > 1 and model_ids[0] in model_ids[1]:
            model_ids.reverse()
        for model in model_ids:
            if price := _find_list_price(model, provider, prompt_tokens):
                return model, price
        return None


def get_choice_count(parameters: Mapping[str, Any]) -> int:
    """Return how many completions a request with these `parameters` is billed for."""
    choice_count = parameters.get("n")
    return max(1, choice_count) if isinstance(choice_count, int) else 1


def load_price_list() -> Any:
    """Load the genai-prices data. The first call takes 0.1 s, so it precedes any timed case."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


_RATES = "input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok"


@functools.lru_cache(maxsize=1024)
def _find_model(model: str, provider: str) -> Any:
    provider_id = provider or ("aws" if _BEDROCK_ID.match(model) else None)
    try:
        return load_price_list().find_provider_model(model, None, provider_id, None)[1]
    except LookupError:
        return None


@functools.lru_cache(maxsize=1024)
def _find_list_prices(model: str, provider: str) -> Any:
    if not (entry := _find_model(model, provider)):
        return None
    prices = entry.get_prices(datetime.now(UTC))
    # Price cannot express a per-request fee, which can be most of the cost.
    return None if getattr(prices, "requests_kcount", None) else prices


@functools.lru_cache(maxsize=8192)
def _find_list_price(model: str, provider: str, prompt_tokens: int) -> Price | None:
    if not (list_prices := _find_list_prices(model, provider)):
        return None
    rates = [_select_rate(getattr(list_prices, name, None), prompt_tokens) for name in _RATES]
    return None if rates[0] is None else Price(rates[0], rates[1] or Decimal(0), rates[2], rates[3])


def _select_rate(list_price: Any, prompt_tokens: int) -> Decimal | None:
    """Return the flat rate, or that of the highest tier that `prompt_tokens` reaches."""
    if list_price is None or isinstance(list_price, Decimal):
        return list_price
    tier_prices = [tier.price for tier in list_price.tiers if prompt_tokens > tier.start]
    return Decimal(tier_prices[-1] if tier_prices else list_price.base)
