"""The upper bound on the cost of one call to a judge or an embedding model."""

from decimal import Decimal

from eval_pipeline.judges.routes import Route
from eval_pipeline.transport.prices import Prices


def get_max_call_cost(route: Route, prices: Prices, request_count: int) -> Decimal | None:
    """Return the most that a call with `request_count` inputs or choices can cost, if known."""
    provider = route.provider.price_list or route.provider.name
    return prices.get_max_call_cost(
        route.model, route.judge.model, provider=provider, request_count=request_count
    )
