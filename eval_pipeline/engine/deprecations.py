"""Warnings about models that their providers have withdrawn or will withdraw soon."""

import logging
from collections.abc import Iterator
from datetime import UTC, date, datetime

from eval_pipeline.engine.cost_cap import get_live_agents
from eval_pipeline.metrics import find_metric
from eval_pipeline.model import Agent, Suite
from eval_pipeline.transport.deprecations import find_deprecation_date

log = logging.getLogger(__name__)

NOTICE_DAYS = 60
_logged_warnings: set[tuple[date, str]] = set()


def get_current_date() -> date:
    """Return today's date in UTC."""
    return datetime.now(UTC).date()


def log_deprecations(suite: Suite, *, agents: bool = True) -> None:
    """Log a warning for each model that `suite` calls and that is at or near its deprecation.

    A process logs each warning once a day. With `agents` false, only judges are checked.
    """
    today = get_current_date()
    for role, model, provider in _iter_models(suite, agents):
        deprecation_date = find_deprecation_date(model, provider)
        if not deprecation_date or (deprecation_date - today).days > NOTICE_DAYS:
            continue
        status = (
            f"reached its deprecation date on {deprecation_date}, so calls to it may fail"
            if deprecation_date <= today
            else f"reaches its deprecation date on {deprecation_date}, when calls may begin to fail"
        )
        warning = f"{suite.name}: {role} {model} {status}; choose a current model"
        if (today, warning) not in _logged_warnings:
            _logged_warnings.add((today, warning))
            log.warning("%s", warning)


def _iter_models(suite: Suite, agents: bool) -> Iterator[tuple[str, str, str]]:
    """Yield the role, name and provider of each model that is called."""
    for agent in get_live_agents(suite) if agents else ():
        if model := agent.model or (agent.endpoint and agent.endpoint.name):
            yield "agent model", model, _get_agent_provider(agent)
    if agents and (simulator := suite.get_simulator()):
        from eval_pipeline.judges.routes import resolve_route

        route = resolve_route(simulator)
        yield "simulator model", route.model, route.provider.name
    for metric_id in suite.get_metric_ids():
        if not ((metric := find_metric(metric_id, suite.panel)) and metric.judged):
            continue
        from eval_pipeline.judges.routes import resolve_route

        for judge in suite.panel.get_judges(metric_id):
            route = resolve_route(judge)
            yield "judge model", route.model, route.provider.name
        if metric.embeds and suite.panel.embedding:
            route = resolve_route(suite.panel.embedding, embedding=True)
            yield "embedding model", route.model, route.provider.name


def _get_agent_provider(agent: Agent) -> str:
    """Azure withdraws OpenAI's models on different dates."""
    url = agent.endpoint.url if agent.endpoint else ""
    is_azure = ".azure." in url or "?api-version=" in url
    return "azure" if is_azure or agent.settings.get("provider") == "azure" else ""
