"""Applies `--simulator` and `--state` to a suite of any format."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from eval_pipeline.agents import loading
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.model import Agent, InputError, Json, Judge, Suite
from eval_pipeline.model.suite import RECORDED_DRIVER

_DRIVERS_WITHOUT_STATE = "openai", "anthropic", "openai_responses", "a2a", "query", "http"
_TOOL_METRICS = frozenset(
    f"assert:{name}"
    for name in ("tools", "tool_calls", "write_tools", "forbidden_tools", "max_tool_calls")
)


def apply_simulation_options(suite: Suite, inputs: Inputs) -> Suite:
    """Return `suite` with its simulator and state function. Raises InputError if one is invalid."""
    if inputs.simulator:
        suite = suite.replace_settings(simulator=_read_simulator(inputs.simulator, suite))
        if not suite.summary.has_simulations:
            warning = "--simulator is not used, as no case has a simulated user"
            suite = suite.replace_settings(warnings=(*suite.warnings, warning))
    if inputs.state:
        settings = _describe_state_function(inputs.state, inputs.agent_python)
        agents = tuple(_apply_state_function(agent, settings) for agent in suite.agents)
        if not (inputs.no_agent_calls or any(agent.state_function for agent in agents)):
            raise InputError("--state needs --agent; give a recorded reply's state in `state`")
        suite = suite.replace_settings(agents=agents)
    if warnings := tuple(_iter_unreported_warnings(suite)):
        suite = suite.replace_settings(warnings=tuple(dict.fromkeys(suite.warnings + warnings)))
    return suite


def _iter_unreported_warnings(suite: Suite) -> Iterator[str]:
    """Warn, before any call is paid for, of checks that an agent's replies can never pass."""
    metric_ids = suite.summary.check_counts
    for agent in suite.agents:
        mapped_fields = agent.settings.get("reply", ()) if agent.driver == "http" else None
        if "assert:state" in metric_ids and not agent.state_function:
            if agent.driver in _DRIVERS_WITHOUT_STATE and "state" not in (mapped_fields or ()):
                yield f"agent {agent.name} reports no state, so expected_state needs --state"
        if not _TOOL_METRICS.isdisjoint(metric_ids):
            if mapped_fields is not None and "tool_calls" not in mapped_fields:
                yield f"agent {agent.name} maps no reply.tool_calls, so no tool check can pass"
            elif agent.driver == "a2a":
                yield f"agent {agent.name}: A2A reports no tool calls, so no tool check can pass"


def _read_simulator(name: str, suite: Suite) -> Judge:
    """A configured judge's id selects that judge, with its URL, key and parameters."""
    if judge := next((judge for judge in suite.panel.judges if judge.id == name), None):
        return judge
    provider, _, model = name.partition("/")
    if not (provider and model):
        raise InputError(
            "--simulator must be PROVIDER/MODEL, as in openai/gpt-6-luna, or a judge's id, "
            f"not {name!r}"
        )
    return Judge(name, provider.lower(), model)


def _describe_state_function(function: str | Callable[..., Any], python: str | None) -> Json:
    if callable(function):
        return loading.describe_function(function)
    if not (isinstance(function, str) and loading.FUNCTION_REFERENCE.fullmatch(function)):
        raise InputError(f"--state must be FILE.py:FUNCTION or MODULE:FUNCTION, not {function!r}")
    settings = loading.describe_function(function)
    settings["state_function"] = settings["function"]
    return settings | ({"python": loading.resolve_interpreter(python)} if python else {})


def _apply_state_function(agent: Agent, state_settings: Json) -> Agent:
    if agent.driver == RECORDED_DRIVER:
        return agent
    settings = agent.settings
    if agent.driver == "function":
        if loading.is_callable(settings) != loading.is_callable(state_settings):
            raise InputError(
                "the agent and the state function must run in one process: pass both as "
                "callables, or both as FILE.py:FUNCTION"
            )
        if not loading.is_callable(settings):
            settings = settings | {"state_function": state_settings["function"]}
    variants = {id: _apply_state_function(v, state_settings) for id, v in agent.variants.items()}
    return replace(agent, settings=settings, variants=variants, state_function=state_settings)
