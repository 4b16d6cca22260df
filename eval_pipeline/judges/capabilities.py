"""Detects which request parameters a judge's server does not support."""

import logging
import re
from typing import NamedTuple

from eval_pipeline.judges.protocols import Question
from eval_pipeline.transport.chat_requests import TOKEN_LIMITS, UNSUPPORTED_FIELD
from eval_pipeline.transport.errors import CallError

log = logging.getLogger(__name__)

SCHEMA, LOGPROBS, SYSTEM = "structured output", "logprobs", "a system message"
_ERROR_PATTERNS = {
    LOGPROBS: r"log_?prob",
    SCHEMA: r"response_?(format|mime)|(output_(config\.)?|text\.)format|schema|structured|guided"
    r"|grammar",
    SYSTEM: r"system[ _](role|message|prompt)|'system'|roles must|developer instruction",
    "reasoning_effort": r"effort",
}
# An overlong prompt might fit without the system message, which would then be marked unsupported.
_CONTEXT_OVERFLOW = re.compile(r"context (length|size|window)|(prompt|input) is too long", re.I)


class UnsupportedParameter(NamedTuple):
    name: str
    is_named: bool  # by the server's error message; otherwise it is a guess


class CapabilityDetector:
    """Marks a parameter as unsupported only after a request without it has succeeded."""

    def __init__(self, label: str) -> None:
        self.unsupported: set[str] = set()
        self._accepted: set[str] = set()
        self._label = label

    def find_unsupported(self, question: Question, error: CallError) -> UnsupportedParameter | None:
        """Return the parameter to omit from `question` on a retry, if `error` may concern one."""
        parameters, message = _list_parameters(question), error.failure.message
        if error.status == 403:  # OpenAI rejects logprobs for its reasoning models with 403
            parameters = [parameter for parameter in parameters if parameter == LOGPROBS]
        elif error.status not in (400, 422) or error.symptom or _CONTEXT_OVERFLOW.search(message):
            return None
        if not UNSUPPORTED_FIELD.search(message):
            parameters = [parameter for parameter in parameters if parameter not in TOKEN_LIMITS]
        named = {
            match.start(): parameter
            for parameter in parameters
            if (
                match := re.search(
                    _ERROR_PATTERNS.get(parameter, rf"\b{re.escape(parameter)}\b"), message, re.I
                )
            )
        }
        if named:
            return UnsupportedParameter(named[min(named)], is_named=True)
        untested = [p for p in (LOGPROBS, SCHEMA, SYSTEM) if p in set(parameters) - self._accepted]
        return (
            UnsupportedParameter(untested[0], is_named=False)
            if untested and error.status != 403
            else None
        )

    def record_success(self, question: Question, candidates: list[UnsupportedParameter]) -> None:
        """Record that `question` succeeded after the `candidates` were omitted in turn.

        A guessed candidate is confirmed only if it was the last one omitted.
        """
        self._accepted.update(_list_parameters(question))
        confirmed = {
            candidate.name
            for candidate in candidates
            if candidate.is_named or candidate is candidates[-1]
        }
        for parameter in sorted(confirmed - self.unsupported):
            self.unsupported.add(parameter)
            renamed = parameter in TOKEN_LIMITS and question.parameters.keys() & set(TOKEN_LIMITS)
            action = (
                f"sending {renamed.pop()} instead" if renamed else "omitting it from later requests"
            )
            log.warning("%s does not accept %s; %s", self._label, parameter, action)


def _list_parameters(question: Question) -> list[str]:
    features = (
        (SCHEMA, question.shape),
        (LOGPROBS, question.top_logprobs),
        (SYSTEM, question.system),
    )
    return [*question.parameters, *(parameter for parameter, value in features if value)]
