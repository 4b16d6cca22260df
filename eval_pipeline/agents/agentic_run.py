"""The driver that creates an AgenticRun in the cluster of the current kubeconfig."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import tenacity

from eval_pipeline.agents.agentic_run_api import AgenticRunApi, is_not_found, load_api_client
from eval_pipeline.agents.agentic_run_summary import format_outcome, format_summary
from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.model import Agent, Endpoint, InputError, Json, Reply, Turn
from eval_pipeline.model.proposal import (
    IN_PROGRESS,
    STEP_CONDITIONS,
    get_mapping,
    get_mappings,
    get_run_phase,
)
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.secrets import reveal

RUN_PLURAL = "agenticruns"
STEPS = (*STEP_CONDITIONS, "escalation")
RETRIES = 2  # for reading a result, and for the deletion

log = logging.getLogger(__name__)


class _Settings(msgspec.Struct):
    namespace: str
    auto_approve: bool = True
    cleanup: bool = True
    timeout: float = 900
    cli_timeout: float = 30
    poll_interval: float = 2
    agent_ref: str | None = None


def _check_settings(agent: Agent) -> None:
    try:
        msgspec.convert(agent.settings, _Settings)
    except msgspec.ValidationError as error:
        raise InputError(str(error)) from None
    load_api_client()


@driver("agentic_run", check=_check_settings)
async def call_agentic_run(request: Request) -> Reply:
    settings = msgspec.convert(request.agent.settings, _Settings)
    with contextlib.closing(AgenticRunApi(settings.namespace, settings.cli_timeout)) as api:
        run = _Run(request, settings, api)
        try:
            return await run.execute_run()
        finally:
            await run.clean_up()


class _Run:
    def __init__(self, request: Request, settings: _Settings, api: AgenticRunApi) -> None:
        self._request, self._settings, self._api = request, settings, api
        self._name = f"eval-{secrets.token_hex(4)}"
        self._label = f"AgenticRun {settings.namespace}/{self._name}"
        self._spec = _build_spec(request.turn, settings.agent_ref)
        self._may_exist = False

    async def execute_run(self) -> Reply:
        creation_seconds = await self._run_rate_limited(self._create_run)
        created_at = time.monotonic()
        if self._settings.auto_approve:
            await self._run_rate_limited(self._approve_run)
        status = await self._wait_for_final_status()
        latency = creation_seconds + time.monotonic() - created_at
        results = await self._read_results(status)
        return Reply(
            text=format_summary(self._request.turn.query, status, results),
            latency=latency,
            details={
                "proposal_status": status,
                "proposal_results": results,
                "proposal_phases": list(results),
            },
        )

    async def clean_up(self) -> None:
        if self._settings.cleanup and self._may_exist:
            try:
                await self._run_with_retries(
                    partial(self._api.delete_object, RUN_PLURAL, self._name)
                )
            except CallError as error:
                log.warning("%s may be left in the cluster: %s", self._label, error)

    async def _create_run(self) -> None:
        existed_before, self._may_exist = self._may_exist, True
        try:
            await self._api.apply_object("AgenticRun", self._name, self._spec)
        except CallError as error:
            if error.symptom == "unreachable" or 400 <= (error.status or 0) < 500:
                self._may_exist = existed_before
            raise

    async def _approve_run(self) -> None:
        stages = []
        for step in STEP_CONDITIONS:
            if step in self._spec:
                agent = get_mapping(self._spec, step).get("agent")
                choice: Json = {"option": 0} if step == "execution" else {"agent": "default"}
                choice |= {"agent": agent} if agent else {}
                stages.append({"type": step.title(), "decision": "Approved", step: choice})
        await self._api.apply_object("AgenticRunApproval", self._name, {"stages": stages})

    async def _wait_for_final_status(self) -> Json:
        status: Json = {}
        read_error, timeout = "", self._settings.timeout
        deadline = time.monotonic() + timeout
        while True:
            try:
                status, read_error = await self._api.get_status(RUN_PLURAL, self._name), ""
            except CallError as error:
                if is_not_found(error, self._name):
                    raise CallError("Server", f"{self._label} was deleted as it ran") from None
                read_error = f"; the last read failed with {error}"
            if get_run_phase(status, self._spec) != IN_PROGRESS:
                return status
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                message = f"{self._label} did not finish in {timeout:g} s; last status: "
                raise CallError("Timeout", message + format_outcome(status) + read_error)
            await asyncio.sleep(min(remaining_seconds, self._settings.poll_interval))

    async def _read_results(self, status: Json) -> dict[str, list[Json]]:
        results: dict[str, list[Json]] = {}
        for step in STEPS:
            for reference in get_mappings(
                get_mapping(get_mapping(status, "steps"), step), "results"
            ):
                if reference.get("name") and (
                    result := await self._read_result(step, reference["name"])
                ):
                    results.setdefault(step, []).append(result)
        return results

    async def _read_result(self, step: str, name: str) -> Json:
        try:
            return await self._run_with_retries(
                partial(self._api.get_status, f"{step}results", name)
            )
        except CallError as error:
            log.warning("%s: the %s result %s is left out: %s", self._label, step, name, error)
            return {}

    async def _run_rate_limited(self, attempt: Callable[[], Awaitable[None]]) -> float:
        """Run `attempt` through the circuit breaker, and return its latency in seconds."""
        settings = self._settings
        endpoint = Endpoint(self._api.host, settings.namespace, timeout=settings.cli_timeout)
        return (await self._request.calls.run(endpoint, attempt))[1]

    async def _run_with_retries[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Retry `attempt` without the circuit breaker, so that a started run is always finished."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(1 + RETRIES),
            wait=tenacity.wait_fixed(min(2, self._settings.poll_interval)),
            reraise=True,
        )
        return await retrying(attempt)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, CallError) and error.symptom not in (None, "rejected")


def _build_spec(turn: Turn, agent_ref: str | None) -> Json:
    spec: Json = {"request": turn.query, "analysis": {}} | reveal(turn.proposal_spec or {})
    for step in STEP_CONDITIONS.keys() & spec.keys():
        # The API server drops nulls, so a step written as `execution:` would never run.
        stage = {} if spec[step] is None else spec[step]
        spec[step] = stage | {"agent": agent_ref} if agent_ref else stage
    return spec
