"""The interface through which a judged metric calls a judge."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import cached_property
from typing import Annotated, Any, cast

import msgspec

from eval_pipeline.judges.answers import find_answer
from eval_pipeline.judges.chat_client import ChatClient
from eval_pipeline.judges.embeddings import embed
from eval_pipeline.judges.meter import UsageMeter
from eval_pipeline.judges.output_schema import OutputSchema, get_output_schema
from eval_pipeline.judges.prompts import LIBRARY_SYSTEM_PROMPT, compose_prompt
from eval_pipeline.judges.protocols import Question
from eval_pipeline.judges.routes import Route, resolve_route
from eval_pipeline.model import Judge, Panel, Score
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError, Stopped
from eval_pipeline.transport.retrying import retry_call
from eval_pipeline.transport.session import CallSession

ScoreCacheAccess = tuple[Callable[[str], Score | None], Callable[[str, Score], None]]
"""The functions that read and write the scores that later evaluations may reuse."""

MAX_ANSWER_RETRIES = 2
_ANSWER_INSTRUCTION = "Answer with one JSON object and nothing else"
_RETRY_FEEDBACK = "\n\nAn earlier reply to this could not be used: {}. " + _ANSWER_INSTRUCTION + "."


class _InvalidAnswerError(CallError):
    """The judge replied, but not with an answer of the requested form."""


class Grade(msgspec.Struct, kw_only=True):
    reason: str = ""  # first, so that the judge reasons before it scores
    score: Annotated[float, msgspec.Meta(ge=0, le=1)]


class Judges:
    """One evaluation's judge clients."""

    def __init__(self, panel: Panel, calls: CallSession) -> None:
        self.calls, self._panel = calls, panel
        self.shared: dict[str, asyncio.Future[str]] = {}
        self._clients: dict[str, ChatClient] = {}

    def create_session(self, judge: Judge) -> JudgeSession:
        """Return a new session for one judgement by `judge`."""
        return JudgeSession(self, self._get_client(judge))

    def get_identity(self, judge: Judge, embeds: bool = False) -> list[object]:
        """Return the cache-key parts for `judge`: its model as resolved from the environment.

        With `embeds`, they include the embedding model.
        """
        model_key = _get_model_key(self._get_client(judge).route)
        earlier = (other for other in self._panel.judges if other.id < judge.id)
        # Identical judges get different keys, so that one's score is not reused as the others'
        # votes.
        duplicate_count = sum(
            _get_model_key(self._get_client(other).route) == model_key for other in earlier
        )
        return [model_key, duplicate_count, embeds and _get_model_key(self.embedding)]

    @cached_property
    def embedding(self) -> Route:
        if not self._panel.embedding:
            raise CallError("Judge", "no embedding model is configured")
        return resolve_route(self._panel.embedding, embedding=True)

    def _get_client(self, judge: Judge) -> ChatClient:
        if judge.id not in self._clients:
            self._clients[judge.id] = ChatClient(resolve_route(judge), self.calls)
        return self._clients[judge.id]


class JudgeSession(UsageMeter):
    """One judge's calls for one judgement. A metric receives it as `sample.judge`.

    A CallError that the metric does not catch makes the result ERROR.
    """

    def __init__(self, judges: Judges, client: ChatClient) -> None:
        super().__init__()
        self.id = client.route.judge.id
        self.memory: ScoreCacheAccess | None = None
        self._judges, self._client = judges, client

    async def grade(self, instructions: str, /, **material: object) -> Score:
        """Ask the judge for a score.

        Args:
            instructions: How to score. It must not contain text from the agent.
            **material: The values to judge. Each is sent under its name, fenced off from the
                instructions. A value of None is omitted.

        Returns:
            A score from 0 to 1, with the judge's reason.

        Raises:
            CallError: The call failed, or no reply contained a valid score.
        """
        form = '{"reason": <your reasoning, in a few sentences>, "score": <a number from 0 to 1>}'
        prompt = compose_prompt(instructions, material, f"{_ANSWER_INSTRUCTION}: {form}")
        grade, _ = await self.request_answer(prompt, get_output_schema(Grade), system=None)
        return Score(grade.score, grade.reason)

    async def ask[T](self, instructions: str, kind: type[T], /, **material: object) -> T:
        """Ask the judge for a structured answer.

        Args:
            instructions: The question. It must not contain text from the agent.
            kind: The answer's type: a dataclass, pydantic model or msgspec Struct.
            **material: The values to judge, as for `grade`.

        Returns:
            An instance of `kind`.

        Raises:
            CallError: The call failed, or no reply matched `kind`.
        """
        shape: OutputSchema[T] = get_output_schema(cast(Hashable, kind))
        form = f"{_ANSWER_INSTRUCTION}. It must fit this JSON Schema:\n{json.dumps(shape.schema)}"
        value, _ = await self.request_answer(
            compose_prompt(instructions, material, form), shape, system=None
        )
        return value

    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """Compute embeddings. The metric must be declared with `embeds=True`.

        Args:
            texts: The texts to embed.

        Returns:
            One vector for each text, in order.

        Raises:
            CallError: No embedding model is configured, or the call failed.
        """
        with self._track_call():
            return await embed(self._judges.calls, self._judges.embedding, self, texts)

    def require_embeddings(self) -> None:
        """Raise CallError if the embedding model's circuit is open, before a judge is paid."""
        if open_reason := self._judges.calls.get_client(
            self._judges.embedding.endpoint
        ).open_reason:
            raise Stopped(open_reason)

    async def request_answer[T](
        self,
        prompt: str,
        shape: OutputSchema[T],
        check: Callable[[T], object] | None = None,
        top_logprobs: int | None = None,
        system: str | None = LIBRARY_SYSTEM_PROMPT,
    ) -> tuple[T, Any]:
        """Send `prompt` unchanged; return the answer and the reply's log probabilities, if any.

        The request is repeated if the answer does not match `shape`, or `check` raises ValueError.

        Raises:
            CallError: The call failed, or the last reply was still invalid.
        """
        feedback = ""

        async def request_valid_answer() -> tuple[T, Any]:
            nonlocal feedback
            question = Question(prompt + feedback, system, shape, top_logprobs)
            text, logprobs = await self._client.request_completion(self, question)
            try:
                value = shape.convert(find_answer(text, prompt))
                if check:
                    check(value)
            except ValueError as error:
                cause = " ".join(str(error).split())[:200]
                feedback = _RETRY_FEEDBACK.format(cause)
                message = f"the judge's reply is unusable ({cause})"
                raise _InvalidAnswerError(
                    "Judge", f"{message}: {text[:MAX_EXCERPT_LENGTH]}"
                ) from None
            return value, logprobs

        retry_count = min(MAX_ANSWER_RETRIES, self._client.route.endpoint.retries)
        with self._track_call():
            return await retry_call(
                request_valid_answer,
                lambda error: isinstance(error, _InvalidAnswerError),
                max_attempts=1 + retry_count,
            )

    async def compute_once(self, name: str, compute: Callable[[], Awaitable[str]]) -> str:
        """Return the text from `compute`, cached under `name` for this judge.

        The first judgement to request it pays. It is stored with the reusable scores, and a failure
        is not cached.
        """
        shared = self._judges.shared
        key = compute_digest([name, self._judges.get_identity(self._client.route.judge)])
        if key not in shared or (shared[key].done() and shared[key].exception()):
            shared[key] = asyncio.ensure_future(self._load_or_compute(key, compute))
        return await shared[key]

    async def _load_or_compute(self, key: str, compute: Callable[[], Awaitable[str]]) -> str:
        if not self.memory:
            return await compute()
        read_score, write_score = self.memory
        if not (stored := read_score(key)):
            write_score(key, stored := Score(0, await compute()))
        return stored.reason


def _get_model_key(route: Route) -> object:
    return route.provider.name, route.model, route.endpoint.url, route.judge.parameters
