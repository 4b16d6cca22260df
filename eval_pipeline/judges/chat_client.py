"""One judge's chat calls: cost reservation, unsupported parameters and truncated replies."""

import asyncio
import dataclasses
import logging
from decimal import Decimal
from typing import Any

import msgspec

from eval_pipeline.judges.capabilities import (
    LOGPROBS,
    SCHEMA,
    SYSTEM,
    CapabilityDetector,
    UnsupportedParameter,
)
from eval_pipeline.judges.max_cost import get_max_call_cost
from eval_pipeline.judges.meter import UsageMeter
from eval_pipeline.judges.protocols import Completion, Question, send_question
from eval_pipeline.judges.routes import Route
from eval_pipeline.model import Usage
from eval_pipeline.transport.chat_replies import require_finished
from eval_pipeline.transport.chat_requests import TOKEN_LIMITS
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.model_families import REASONING_TOKEN_ALLOWANCE, is_reasoning_model
from eval_pipeline.transport.prices import get_choice_count
from eval_pipeline.transport.session import CallSession

log = logging.getLogger(__name__)

FALLBACK_TOKEN_LIMIT = 4096  # used if none is set and the protocol or a cost cap requires one
MIN_TOKEN_LIMIT = 256  # the floor when the remaining budget lowers the limit
FRAMING_TOKENS = 512  # the chat template, and what a provider adds to explain a schema
TRUNCATION_THRESHOLD = 5


class ChatClient:
    """The chat client of one judge. It adapts later requests to what the server accepts."""

    def __init__(self, route: Route, calls: CallSession) -> None:
        self.route, self._calls = route, calls
        self._capabilities = CapabilityDetector(route.endpoint.name)
        self._needs_limit = calls.budget.cap is not None or route.provider.protocol == "anthropic"
        self._limit = route.token_limit or (FALLBACK_TOKEN_LIMIT if self._needs_limit else None)
        is_default_limit = route.endpoint.has_default_token_limit or not route.token_limit
        self._reasoning_limit = (
            self._limit + REASONING_TOKEN_ALLOWANCE if self._limit and is_default_limit else None
        )
        if is_reasoning_model(route.model, route.judge.model):
            self._limit = self._reasoning_limit or self._limit
        self._logprobs_tried: asyncio.Event | None = None
        self._complete_count = self._truncated_count = self._max_output_tokens = 0

    async def request_completion(self, meter: UsageMeter, original: Question) -> tuple[str, Any]:
        """Return the text and log probabilities of a complete reply. Raises CallError."""
        if original.top_logprobs and self._logprobs_tried is None:
            # A server may reject logprobs with 403, and concurrent 403s would open the circuit.
            self._logprobs_tried = asyncio.Event()
            try:
                return await self._negotiate_completion(meter, original)
            finally:
                self._logprobs_tried.set()
        if original.top_logprobs and self._logprobs_tried:
            await self._logprobs_tried.wait()
        return await self._negotiate_completion(meter, original)

    async def _negotiate_completion(self, meter: UsageMeter, original: Question) -> tuple[str, Any]:
        candidates: list[UnsupportedParameter] = []
        while True:
            omitted = self._capabilities.unsupported | {candidate.name for candidate in candidates}
            question, limit = self._build_question(original, omitted), self._limit
            try:
                completion = await self._send_within_budget(meter, question)
            except CallError as error:
                candidate = self._capabilities.find_unsupported(question, error)
                if not candidate or candidate.name in omitted:
                    raise
                candidates.append(candidate)
            else:
                self._capabilities.record_success(question, candidates)
                reply = completion.reply.separate_reasoning()
                is_cut_in_reasoning = reply.truncated and (reply.reasoning or not reply.text)
                if is_cut_in_reasoning and self._reasoning_limit not in (None, limit):
                    # A reasoning model that its name did not identify.
                    self._limit = self._reasoning_limit
                    continue
                self._require_complete(completion)
                return completion.reply.text, completion.logprobs

    def _build_question(self, original: Question, omitted: set[str]) -> Question:
        parameters = {k: v for k, v in self.route.parameters.items() if k not in omitted}
        default_name = self.route.provider.token_limit
        names = [name for name in (default_name, *TOKEN_LIMITS) if name not in omitted]
        if self._limit and (names or self._needs_limit):
            parameters[names[0] if names else default_name] = self._limit
        return Question(
            original.prompt,
            None if SYSTEM in omitted else original.system,
            None if SCHEMA in omitted else original.shape,
            None if LOGPROBS in omitted else original.top_logprobs,
            parameters,
        )

    async def _send_within_budget(self, meter: UsageMeter, question: Question) -> Completion:
        """Send `question`, lowering its token limit if the cost cap is nearly reached."""
        budget, full_limit = self._calls.budget, self._limit or 0
        min_limit = min(full_limit, max(MIN_TOKEN_LIMIT, 2 * self._max_output_tokens))
        bound, min_bound = (
            self._compute_cost_bound(question, tokens) for tokens in (full_limit, min_limit)
        )
        max_cost = bound and get_max_call_cost(
            self.route, self._calls.prices, get_choice_count(question.parameters)
        )
        name = self.route.endpoint.name
        async with budget.reserve_cost(bound, name, min_bound, max_cost=max_cost) as reservation:
            if (
                limit := min_limit + int((full_limit - min_limit) * reservation.affordable_fraction)
            ) < full_limit:
                lowered = {name: limit for name in TOKEN_LIMITS if name in question.parameters}
                question = dataclasses.replace(question, parameters=question.parameters | lowered)
            completion = await send_question(self._calls, self.route, question)
            reply = completion.reply
            reservation.usd = self.route.compute_cost(self._calls.prices, reply.usage, reply.model)
            meter.usage += reply.usage or Usage()
            meter.add_cost(reservation.usd)
        self._max_output_tokens = max(
            self._max_output_tokens, reply.usage.output if reply.usage else 0
        )
        if reply.truncated and limit < full_limit:
            raise budget.reject_call("the remainder is too small for a judge's complete reply")
        return completion

    def _compute_cost_bound(self, question: Question, limit: int) -> Decimal | None:
        """Return the cost bound at one token per byte, which no tokeniser exceeds."""
        if self._calls.budget.cap is None:
            return None
        schema = question.shape and question.shape.schema
        sent = msgspec.json.encode([question.system, question.prompt, schema])
        usage = Usage(len(sent) + FRAMING_TOKENS, limit)
        return self.route.compute_cost(self._calls.prices, usage)

    def _require_complete(self, completion: Completion) -> None:
        reply = completion.reply
        require_finished(reply, "Judge", "the judge's reply")
        if reply.refusal_signal:
            raise CallError("Judge", f"the judge declined to answer ({reply.refusal_signal})")
        if not reply.truncated:
            self._complete_count += 1
            return
        self._truncated_count += 1
        limit = f"its limit of {self._limit} tokens" if self._limit else "the server's token limit"
        hint = "raise max_completion_tokens in its parameters (max_tokens under `llm`)"
        client = self._calls.get_client(self.route.endpoint)
        # A few long replies must not open the circuit for the other cases.
        if (
            self._truncated_count >= max(TRUNCATION_THRESHOLD, self._complete_count)
            and not client.open_reason
        ):
            reason = f"{self.route.endpoint.name} keeps being cut off at {limit}; {hint}"
            log.warning("%s", reason)
            client.open_circuit(reason)
        raise CallError("Truncated", f"the judge's reply was cut off at {limit}; {hint}")
