"""Validating a suite before any agent or judge is called."""

import logging
from collections.abc import Iterator

from eval_pipeline.agents.registry import check_agent
from eval_pipeline.analysis.requirements import validate_tag_thresholds
from eval_pipeline.engine.cost_cap import get_live_agents, validate_cost_cap
from eval_pipeline.engine.deprecations import log_deprecations
from eval_pipeline.engine.export_validation import validate_exports
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.callables import (
    UNBOUND_MESSAGE,
    get_callable_metric_ids,
    score_with_callable,
)
from eval_pipeline.model import InputError, Judge, Suite
from eval_pipeline.model.errors import NotLoggedInError
from eval_pipeline.transport.secrets import export_environment

log = logging.getLogger(__name__)


def validate_suite(suite: Suite, *, agents: bool = True, planning: bool = False) -> None:
    """Raise InputError listing every error in the agents, metrics and exports that `suite` uses.

    With `agents` false, agents are skipped. With `planning`, export databases are skipped and a
    missing login is only a warning. Also applies `suite.environment` and logs deprecations.
    """
    export_environment(suite.environment)
    errors = [*(_validate_agents(suite, planning) if agents else ()), *_validate_metrics(suite)]
    errors += _validate_simulator(suite) if agents else ()
    errors += validate_tag_thresholds(suite)
    errors += validate_cost_cap(suite, agents=agents)
    errors += [] if planning else validate_exports(suite)
    if errors:
        raise InputError(f"{suite.name}: {message}" for message in errors)
    log_deprecations(suite, agents=agents)


def _validate_agents(suite: Suite, planning: bool) -> Iterator[str]:
    for agent in suite.get_agents_in_use():
        try:
            check_agent(agent)
            if agent.state_function:
                from eval_pipeline.agents.final_state import check_state_function

                check_state_function(agent)
        except InputError as error:
            if planning and isinstance(error, NotLoggedInError):
                log.warning("agent %s cannot be run from here: %s", agent.name, error)
                continue
            yield from (f"agent {agent.name}: {message}" for message in error.problems)


def _validate_simulator(suite: Suite) -> Iterator[str]:
    if not (suite.summary.has_simulations and get_live_agents(suite)):
        return
    if simulator := suite.get_simulator():
        from eval_pipeline.judges import validate_judges

        for message in validate_judges([simulator], None):
            yield "simulator" + message.removeprefix("judge")
    else:
        yield (
            "a case has a goal, so a model must play its user: pass --simulator PROVIDER/MODEL, "
            "or configure a judge"
        )


def _validate_metrics(suite: Suite) -> Iterator[str]:
    judges: dict[str, Judge] = {}
    embeds = False
    for id in suite.summary.valid_metric_ids:
        metric = find_metric(id, suite.panel)
        if metric is None:
            yield f"unknown metric {id!r}"
        elif metric.function is score_with_callable and id not in get_callable_metric_ids():
            yield f"{id}: {UNBOUND_MESSAGE}"
        elif metric.judged and not suite.panel.judges:
            yield f"{id} needs a judge, and none is configured"
        elif metric.embeds and not suite.panel.embedding:
            yield f"{id} needs an embedding model, and none is configured"
        elif metric.judged:
            judges |= {judge.id: judge for judge in suite.panel.get_judges(id)}
            embeds |= metric.embeds
    if judges:
        from eval_pipeline.judges import validate_judges

        yield from validate_judges(list(judges.values()), suite.panel.embedding if embeds else None)
