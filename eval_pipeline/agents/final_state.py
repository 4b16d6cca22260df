"""Reading the final state of the system under test with the user's state function.

For a function agent, the state function runs in the process that held the conversation, so that it
sees the agent's module state. For any other agent, it has worker processes of its own.
"""

import functools
import logging

from eval_pipeline.agents import function, loading
from eval_pipeline.agents.in_process import UserFunctionError, call_with_timeout
from eval_pipeline.agents.registry import Request
from eval_pipeline.agents.worker import calling
from eval_pipeline.agents.worker_connection import InterferenceError
from eval_pipeline.model import Agent, Failure, InputError, Json
from eval_pipeline.model.text import parse_json, replace_surrogates
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, scrub_secrets

DEFAULT_TIMEOUT_SECONDS = 60.0

log = logging.getLogger(__name__)


def check_state_function(agent: Agent) -> None:
    """Raise InputError if the agent's state function has changed or cannot be called."""
    if not (settings := agent.state_function):
        return
    if loading.is_callable(settings):
        try:
            calling.check_state_parameters(loading.get_callable(settings))
        except calling.LoadError as error:
            raise InputError(str(error)) from None
        return
    loading.check_unchanged(settings)
    if agent.driver != "function":  # a function agent's worker has imported it
        function.prestart_worker(settings)


async def read_final_state(request: Request, conversation_id: str | None) -> Json | Failure:
    """Return the result of the state function of `request.agent` for `conversation_id`.

    A failure is never `unusable`, because the agent did not cause it.
    """
    endpoint = request.agent.endpoint
    timeout = endpoint.timeout if endpoint else DEFAULT_TIMEOUT_SECONDS
    try:
        return _decode_state(await _call_state_function(request, conversation_id, timeout))
    except TimeoutError:
        return Failure("State", f"the state function did not return in {timeout:g} s")
    except InterferenceError:
        return Failure("State", "the process ended or stalled before the state was read")
    except CallError as error:
        return Failure("State", error.failure.message)


async def _call_state_function(
    request: Request, conversation_id: str | None, timeout: float
) -> dict[str, str]:
    agent, settings = request.agent, request.agent.state_function
    assert settings, "the agent has a state function"
    if loading.is_callable(settings):
        call = functools.partial(loading.get_callable(settings), conversation_id)
        try:
            return calling.encode_state(await call_with_timeout(timeout, call))
        except UserFunctionError as raised:
            return calling.encode_error(raised.error)
    is_shared = agent.driver == "function"
    pool = function.get_pool(request.calls, agent.settings if is_shared else settings)
    previous = pool.conversations.get((request.case.id, conversation_id))
    async with pool.lease_worker(previous, exclusive=False, timed=False) as worker:
        if is_shared and worker is not previous:  # a new process would report its initial state
            raise InterferenceError
        return (await worker.call_function(None, conversation_id, timeout)).outcome


def _decode_state(outcome: dict[str, str]) -> Json | Failure:
    if "error" in outcome:
        log.debug(
            "the state function raised:\n%s",
            replace_surrogates(scrub_secrets(outcome["traceback"])),
        )
        error = scrub_secrets(outcome["error"])[:MAX_EXCERPT_LENGTH]
        message = f"the state function raised {error} (at {outcome['location']})"
    elif "malformed" in outcome:
        message = scrub_secrets(outcome["malformed"])
    else:
        text = scrub_secrets(replace_surrogates(outcome["state"]), MIN_LENGTH_IN_REPLIES)
        try:
            state: Json = parse_json(text)
            return state
        except (ValueError, RecursionError) as parse_error:
            message = f"the state cannot be stored ({parse_error})"
    return Failure("State", replace_surrogates(message))
