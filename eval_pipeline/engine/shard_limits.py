"""How many shards can run at once without breaking a limit or changing a result."""

import logging

from eval_pipeline.agents.loading import is_callable
from eval_pipeline.engine.cost_cap import get_concurrency_warnings, get_live_agents
from eval_pipeline.metrics import Metric, find_metric
from eval_pipeline.metrics.callables import get_callable_metric_ids
from eval_pipeline.model import Suite
from eval_pipeline.model.suite import DEFAULT_CONCURRENCY
from eval_pipeline.store import Record

log = logging.getLogger(__name__)


def count_shards(record: Record, requested: int, *, collect: bool) -> int:
    """Return how many shards to use, at most `requested`. Logs why, if only one is possible.

    With `collect`, the shards call the agents. Otherwise they only score.
    """
    suite = record.suite
    if requested > 1 and (reason := find_single_shard_reason(suite, collect=collect)):
        log.warning("%s: runs as one shard, because %s", suite.name, reason)
        return 1
    calls_agents = collect and get_live_agents(suite)
    if calls_agents or any(metric.is_async for metric in get_metrics(suite)):
        requested = min(requested, suite.controls.concurrency or DEFAULT_CONCURRENCY)
    rates = [max(1, int(rate)) for rate in _get_request_rates(suite, collect)]
    return min(requested, record.count_chunks(), *rates)


def find_single_shard_reason(suite: Suite, *, collect: bool) -> str | None:
    """Return what `suite` needs that separate processes cannot share, or None."""
    agents = get_live_agents(suite) if collect else []
    conditions = {
        "early stopping samples from all cases": collect and suite.controls.stop_early,
        "its cost cap allows one call at a time": agents and get_concurrency_warnings(suite),
        "it has latency checks": agents and suite.is_timed,
        "its scripts share one environment": agents and suite.summary.has_scripts,
        "its agent is a callable of this process": any(
            agent.driver == "function" and is_callable(agent.settings) for agent in agents
        ),
        "its state function is a callable of this process": any(
            agent.state_function and is_callable(agent.state_function) for agent in agents
        ),
        "a metric is a callable of this process": get_callable_metric_ids(),
    }
    return next((reason for reason, applies in conditions.items() if applies), None)


def get_metrics(suite: Suite) -> list[Metric]:
    """Return the registered metrics that `suite` uses."""
    return [metric for id in suite.get_metric_ids() if (metric := find_metric(id, suite.panel))]


def _get_request_rates(suite: Suite, collect: bool) -> list[float]:
    """Return the requests per minute of each limited endpoint that the shards would call."""
    agents = get_live_agents(suite) if collect else []
    metrics = get_metrics(suite)
    judges = [*suite.panel.judges, suite.panel.embedding] if any(m.judged for m in metrics) else []
    simulator = suite.get_simulator() if agents else None
    endpoints = [service.endpoint for service in (*agents, *judges, simulator) if service]
    return [e.requests_per_minute for e in endpoints if e and e.requests_per_minute]
