"""The error of a failed call, and its classification from an HTTP response."""

import re
import time
from collections.abc import Mapping
from typing import Literal

from eval_pipeline.model import Failure

MAX_EXCERPT_LENGTH = 500
CONTENT_FILTER = "ContentFilter"
"""The kind of failure for a prompt that the provider's filter blocked."""

Symptom = Literal["throttled", "overloaded", "broken", "timeout", "unreachable", "rejected"]
"""The endpoint-wide condition behind a failure. A failure without one concerns only its call."""


class CallError(Exception):
    """A failed call to an agent or a judge.

    Args:
        kind: A short category for reports, such as "Network" or "Malformed".
        message: What went wrong.
        unusable: True if the agent is at fault, which fails the case. Otherwise the case is
            unknown, and a resume repeats it.
        symptom: The endpoint's condition, if the failure may affect other calls. Every symptom
            counts toward the circuit breaker, and all but "rejected" are retried.
        status: The HTTP status, if there was a response.
        retry_after: The delay in seconds that the server requested before a retry.
    """

    def __init__(
        self,
        kind: str,
        message: str,
        *,
        unusable: bool = False,
        symptom: Symptom | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        self.failure = Failure(kind, message, unusable)
        self.symptom = symptom
        self.status = status
        self.retry_after = retry_after
        super().__init__(str(self.failure))


class Stopped(CallError):
    """The call was not made, because the circuit is open or the cost cap is reached."""

    def __init__(self, reason: str) -> None:
        super().__init__("Stopped", reason)


def build_malformed_error(description: str, body: object = "") -> CallError:
    """Return the error for an unusable reply, with `description` and an excerpt of `body`."""
    excerpt = str(body)[:MAX_EXCERPT_LENGTH]
    return CallError(
        "Malformed", f"{description}: {excerpt}" if excerpt else description, unusable=True
    )


def build_encoding_error(error: UnicodeDecodeError) -> CallError:
    """Return the error for a reply that is not UTF-8, which cannot be scored as it was sent."""
    invalid = error.object[error.start : error.end].hex()
    return build_malformed_error(f"the reply is not valid UTF-8 ({error.reason}: 0x{invalid})")


def build_status_error(
    status: int, body: str, headers: Mapping[str, str] | None = None
) -> CallError:
    """Return the error for a response whose `status` is not 2xx."""
    message, headers = f"HTTP {status} {body[:MAX_EXCERPT_LENGTH]}".strip(), headers or {}
    effective_status = 401 if _is_account_error(status, body, headers) else status
    kind, symptom = _STATUSES.get(effective_status) or (
        ("BadRequest", None) if 400 <= status < 500 else ("Server", "broken")
    )
    if status == 400 and _FILTERED_PROMPT.search(body):
        kind = CONTENT_FILTER
    delay = parse_retry_after(body, headers)
    return CallError(
        kind, message, unusable=not symptom, symptom=symptom, status=status, retry_after=delay
    )


_STATUSES: dict[int, tuple[str, Symptom]] = {
    401: ("AuthFailure", "rejected"),
    402: ("AuthFailure", "rejected"),
    403: ("AuthFailure", "rejected"),
    407: ("AuthFailure", "rejected"),
    408: ("Network", "timeout"),
    409: ("Server", "broken"),  # a lock timeout, which the providers' SDKs also retry
    429: ("RateLimit", "throttled"),
    503: ("Overloaded", "overloaded"),
    504: ("Server", "timeout"),
    529: ("Overloaded", "overloaded"),
}
_ACCOUNT_ERRORS = {
    400: re.compile("API_KEY_INVALID|Please pass a valid API key|Your credit balance is too low"),
    # Other providers also send `insufficient_quota` for a per-minute rate limit.
    429: re.compile(
        r"billing_not_active|credit_balance_exhausted|_spend_limit_exceeded"
        r"|openai\.com.{0,300}insufficient_quota",
        re.DOTALL,
    ),
}
_FILTERED_PROMPT = re.compile(r'"code\\*":\s*\\*"content_filter\\*"|ResponsibleAIPolicyViolation')
_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?")
_RETRY_DELAY = re.compile(r'"retryDelay\\*":\s*\\*"([0-9]+(?:\.[0-9]+)?)s')


def _is_account_error(status: int, body: str, headers: Mapping[str, str]) -> bool:
    """Detect key and billing errors: 400 from Gemini and Anthropic, and 429 from OpenAI."""
    if status == 429 and headers.get("x-should-retry") == "false":
        return True
    return status in _ACCOUNT_ERRORS and bool(_ACCOUNT_ERRORS[status].search(body))


def parse_retry_after(body: str, headers: Mapping[str, str]) -> float | None:
    """Return the requested retry delay in seconds, from `headers` or (for Google) from `body`."""
    for header, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if _SECONDS.fullmatch(value := headers.get(header, "").strip()):
            return float(value) / per_second
    if match := _RETRY_DELAY.search(body):
        return float(match[1])
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError, OverflowError:
        return None
