"""Rejects the agents that cannot receive the messages before a case's question."""

import msgspec
from msgspec.structs import replace

from eval_pipeline.agents.chat import STATELESS_DRIVERS
from eval_pipeline.model import Agent, InputError


def require_history_support(agent: Agent) -> Agent:
    """Return `agent` for a suite with history. A function's driver checks its parameters later.

    Raises:
        InputError: The agent's protocol or request body has no field for earlier messages.
    """
    if agent.driver == "function":
        return replace(agent, settings=agent.settings | {"history": True})
    if agent.driver in STATELESS_DRIVERS:
        return agent
    cause = f"the {agent.driver} driver cannot send them"
    if agent.driver == "http":
        from eval_pipeline.agents.templated import LIST_VALUES, PLACEHOLDER

        body = msgspec.json.encode(agent.settings["body"]).decode()
        if not set(PLACEHOLDER.findall(body)).isdisjoint(LIST_VALUES):
            return agent
        cause = 'its body must send "{{history}}" or "{{messages}}"'
    raise InputError(f"agent {agent.name}: a case has messages before its question, and {cause}")
