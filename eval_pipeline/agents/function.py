"""An agent that is a Python function, from the question to its answer.

A function that is named by file or module runs in worker processes. A callable runs in this one.
"""

import logging
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from eval_pipeline.agents import loading
from eval_pipeline.agents.in_process import UserFunctionError, call_with_timeout
from eval_pipeline.agents.output_selection import select_output
from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.agents.reply_parser import REPLY_FIELDS, TEXT_KEYS, parse_reply_fields
from eval_pipeline.agents.worker import calling
from eval_pipeline.agents.worker.sources import ModuleScanner
from eval_pipeline.agents.worker_connection import CallResult, InterferenceError, WorkerConnection
from eval_pipeline.agents.worker_pool import WorkerPool
from eval_pipeline.agents.worker_process import WorkerProcess, get_interpreter
from eval_pipeline.model import Agent, InputError, Json, Reply, Turn
from eval_pipeline.model.text import parse_json, replace_surrogates
from eval_pipeline.transport.budget import charge_discarded_request, reserve_rerun
from eval_pipeline.transport.discarded_replies import record_discarded_reply
from eval_pipeline.transport.endpoint_client import EndpointClient
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError, build_malformed_error
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, scrub_secrets
from eval_pipeline.transport.session import CallSession

MAX_PRESTARTED_WORKERS = 4

_WorkerKey = tuple[str, str, str | None]  # the function, interpreter and state function

log = logging.getLogger(__name__)
_answered_clients: weakref.WeakSet[EndpointClient] = weakref.WeakSet()
_scanners: weakref.WeakKeyDictionary[CallSession, ModuleScanner] = weakref.WeakKeyDictionary()
_pools: dict[tuple[CallSession, _WorkerKey], WorkerPool] = {}
# Started by the check and adopted by the first call, so that the function is imported once.
_prestarted_workers: dict[_WorkerKey, WorkerProcess] = {}


class _RerunError(Exception):
    """The turn must start again in another worker, once the cost of doing so is reserved."""

    def __init__(self, request_count: int, *, exclusive: bool) -> None:
        self.request_count, self.exclusive = request_count, exclusive


def _check_function(agent: Agent) -> None:
    if loading.is_callable(agent.settings):
        _, parameters = _inspect_callable(loading.get_callable(agent.settings))
    else:
        loading.check_unchanged(agent.settings)
        parameters = prestart_worker(agent.settings).parameters or []
    if agent.settings.get("history") and not {"history", "messages"}.intersection(parameters):
        raise InputError(
            "a case has messages before its question, so the function needs a `history` or "
            "`messages` parameter"
        )
    if agent.settings.get("conversations") and not parameters:
        log.warning("%s takes no `history`, so it does not receive earlier turns", agent.name)


@driver("function", check=_check_function)
async def call_function(request: Request) -> Reply:
    """Return the function's reply to `request.turn`. Raises CallError if there is none."""
    endpoint, sources = request.agent.endpoint, request.calls.sources
    assert endpoint, "the endpoint holds the timeout"
    client = request.calls.get_client(endpoint)
    rerun: _RerunError | None = None

    async def run_attempt() -> Reply:
        sources.require_single_version()
        try:
            if loading.is_callable(request.agent.settings):
                reply = await _call_in_process(request, endpoint.timeout)
            else:
                reply = await _call_in_worker(request, endpoint.timeout, rerun)
        except TimeoutError:
            # Timeouts count toward the circuit breaker only until the function first answers.
            raise CallError(
                "Timeout",
                f"no reply in {endpoint.timeout:g} s",
                unusable=request.ceiling is not None and request.ceiling <= endpoint.timeout,
                symptom=None if client in _answered_clients else "timeout",
            ) from None
        except CallError as error:
            if error.failure.unusable:
                _answered_clients.add(client)
            raise
        _answered_clients.add(client)
        sources.require_single_version()
        return reply

    # The attempt enforces the timeout, since it can tell the call that hung from those it delayed.
    untimed_endpoint = replace(endpoint, timeout=float("inf"), retries=0)
    while True:  # at most two reruns: a replay in a shared worker, then an exclusive worker
        try:
            reply, _ = await request.calls.run(untimed_endpoint, run_attempt)
            return reply
        except _RerunError as error:
            rerun = error
        # Outside the attempt: calls that hold budget may be waiting for its worker or its slot.
        await reserve_rerun(rerun.request_count)


async def _call_in_process(request: Request, timeout: float) -> Reply:
    function, conversation_id = (
        loading.get_callable(request.agent.settings),
        _get_conversation_id(request),
    )
    call = calling.bind_arguments(
        function, _inspect_callable(function), request.messages(), conversation_id
    )
    scanner = _scanners.setdefault(request.calls, ModuleScanner())
    request.calls.sources.record_digests(scanner.scan_modules())
    started_at = time.monotonic()
    try:
        value = await call_with_timeout(timeout, call)
        latency = time.monotonic() - started_at
        outcome = calling.encode_result(value, request.turn.query, TEXT_KEYS, REPLY_FIELDS)
        result = CallResult(outcome, latency)
    except UserFunctionError as raised:
        result = CallResult(calling.encode_error(raised.error), 0.0)
    finally:
        request.calls.sources.record_digests(scanner.scan_modules())
    return _decode_reply(result, conversation_id, request.turn)


async def _call_in_worker(request: Request, timeout: float, rerun: _RerunError | None) -> Reply:
    pool, timed = get_pool(request.calls, request.agent.settings), request.case.is_timed
    conversation_id = _get_conversation_id(request)
    key = request.case.id, conversation_id
    previous, exclusive = pool.conversations.get(key), rerun.exclusive if rerun else timed
    async with pool.lease_worker(previous, exclusive=exclusive, timed=timed) as worker:
        pool.conversations.pop(key, None)
        replay_count = len(request.replies) if _can_keep_state(worker) else 0
        try:
            if replay_count and worker is not previous:
                if not rerun:
                    raise _RerunError(replay_count + 1, exclusive=exclusive)
                conversation_id = await _replay_turns(request, worker, timeout)
            result = await worker.call_function(request.messages(), conversation_id, timeout)
        except InterferenceError:
            if exclusive and worker is not previous:
                raise CallError("Function", "the function's process ended while idle") from None
            charge_discarded_request(None)
            record_discarded_reply(None, None)
            raise _RerunError(replay_count + 1, exclusive=True) from None
        if timed:
            pool.record_cpu_usage(result, request.ceiling)
        reply = _decode_reply(result, conversation_id, request.turn)
        has_more_turns = len(request.replies) + 1 < len(request.case.turns)
        if has_more_turns or request.case.simulation or request.agent.state_function:
            pool.conversations[request.case.id, reply.conversation_id] = worker
        return reply


def release_conversation(request: Request, conversation_id: str | None) -> None:
    """Stop reserving a worker for a finished conversation. Does nothing for other drivers."""
    if request.agent.driver == "function" and (
        pool := _pools.get((request.calls, _get_worker_key(request.agent.settings)))
    ):
        pool.conversations.pop((request.case.id, conversation_id), None)


def _can_keep_state(worker: WorkerConnection) -> bool:
    parameters = worker.process.parameters
    return not parameters or "conversation_id" in parameters


async def _replay_turns(request: Request, worker: WorkerConnection, timeout: float) -> str:
    """Rebuild a conversation's module state in `worker`, and return its new conversation id."""
    messages, conversation_id = request.messages(), uuid.uuid4().hex
    ends = range(len(messages) - 2 * len(request.replies), len(messages), 2)
    for end, turn in zip(ends, request.case.turns, strict=False):
        result = await worker.call_function(messages[:end], conversation_id, timeout)
        reply = _decode_reply(result, conversation_id, turn)
        cost = request.calls.prices.compute_reply_cost(reply, request.agent)
        charge_discarded_request(cost.usd if cost else None)
        record_discarded_reply(reply.usage, cost)
        conversation_id = reply.conversation_id or conversation_id
    return conversation_id


def _get_conversation_id(request: Request) -> str:
    return (request.replies[-1].conversation_id if request.replies else None) or uuid.uuid4().hex


def _get_worker_key(settings: Json) -> _WorkerKey:
    return settings["function"], get_interpreter(settings), settings.get("state_function")


def prestart_worker(settings: Json) -> WorkerProcess:
    """Start the worker that the first call adopts. Raises InputError if the import fails."""
    key = _get_worker_key(settings)
    for old_key in list(_prestarted_workers):
        if old_key == key or len(_prestarted_workers) >= MAX_PRESTARTED_WORKERS:
            if old_process := _prestarted_workers.pop(old_key, None):
                old_process.kill_group()
                old_process.socket.close()
    process = WorkerProcess(settings)
    process.wait_until_ready()
    _prestarted_workers[key] = process
    return process


def get_pool(calls: CallSession, settings: Json) -> WorkerPool:
    """Return the workers of the function in `settings`, which close with `calls`."""
    key = calls, _get_worker_key(settings)
    if key not in _pools:
        location = settings["function"].rpartition(":")[0]
        if location.endswith(".py"):
            calls.sources.record_digests({location: settings["source"]})
        process = _prestarted_workers.pop(key[1], None)
        _pools[key] = WorkerPool(settings, calls.sources, process)
        calls.exit_stack.push_async_callback(lambda: _pools.pop(key).aclose())
    return _pools[key]


def _inspect_callable(function: Callable[..., Any]) -> tuple[bool, list[str]]:
    try:
        return calling.inspect_parameters(function)
    except calling.LoadError as error:
        raise InputError(str(error)) from None


def _decode_reply(result: CallResult, conversation_id: str, turn: Turn) -> Reply:
    outcome = select_output(result.outcome, turn)
    if "error" in outcome:
        log.debug(
            "the function raised:\n%s", replace_surrogates(scrub_secrets(outcome["traceback"]))
        )
        message = (
            f"{scrub_secrets(outcome['error'])[:MAX_EXCERPT_LENGTH]} (at {outcome['location']})"
        )
        raise CallError("Function", str(replace_surrogates(message)))
    if "malformed" in outcome:
        raise build_malformed_error(
            outcome["malformed"], replace_surrogates(scrub_secrets(outcome.get("excerpt", "")))
        )
    try:
        text = outcome.get("reply") or outcome["parts"]
        data = parse_json(scrub_secrets(replace_surrogates(text), MIN_LENGTH_IN_REPLIES))
        reply = msgspec.convert(data, Reply) if "reply" in outcome else parse_reply_fields(data)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise build_malformed_error(
            f"what the function returned cannot be stored ({error})"
        ) from None
    conversation_id = reply.conversation_id or conversation_id
    return replace(reply, conversation_id=conversation_id, latency=result.latency, recorded=False)
