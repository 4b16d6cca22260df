"""Distinguishes an unavailable endpoint from a few failing calls."""

from eval_pipeline.transport.errors import CallError, Symptom

FAILURE_THRESHOLDS: dict[Symptom, int] = {
    "unreachable": 1,
    "rejected": 4,
    "timeout": 4,
    "broken": 8,
    "overloaded": 8,
    "throttled": 4,
}
"""How many distinct calls must fail, with no reply in between, before the circuit opens."""

MAX_RETRY_AFTER_SECONDS = 120.0  # a longer Retry-After fails the call, which a resume can repeat
# How long the failures must last before the circuit opens.
INITIAL_GRACE_SECONDS = 2.5  # the endpoint has never replied
GRACE_SECONDS = 8.0
THROTTLED_GRACE_SECONDS = 70.0  # longer than the window of a per-minute quota


class CircuitBreaker:
    """Counts the failures since an endpoint's last reply. Times are in monotonic seconds."""

    def __init__(self) -> None:
        self.reply_count = 0
        self._failing_since = 0.0
        self._failed_calls: set[object] = set()
        self._timeout_count = 0

    @property
    def failed_call_count(self) -> int:
        """The number of distinct calls that have failed since the last reply."""
        return len(self._failed_calls)

    def record_reply(self) -> None:
        """Count a reply, which resets the failures."""
        self.reply_count += 1
        self._failed_calls.clear()

    def record_failure(self, call_id: object, error: CallError, now: float) -> None:
        """Count a failed attempt. Retries of one call pass the same `call_id`."""
        if not self._failed_calls:
            self._failing_since = now
        self._failed_calls.add(call_id)
        self._timeout_count += _is_client_timeout(error)

    def should_open(self, error: CallError, now: float, oldest_started_at: float | None) -> bool:
        """Return whether to stop calling the endpoint, after `record_failure` for `error`.

        `oldest_started_at` is the start time of the oldest attempt in flight, if there is one.
        """
        assert error.symptom
        if error.status == 401 and not self.reply_count:
            return True
        if oldest_started_at is not None and oldest_started_at < self._failing_since:
            return False  # a slow attempt from before the first failure may still succeed
        has_timed_out = self._timeout_count >= FAILURE_THRESHOLDS["timeout"]
        if not self.reply_count and self.failed_call_count > 1 and has_timed_out:
            return True  # at concurrency 1, four calls with their retries would take too long
        if self.failed_call_count < FAILURE_THRESHOLDS[error.symptom]:
            return False
        return now - self._failing_since >= self._get_grace_seconds(error)

    def _get_grace_seconds(self, error: CallError) -> float:
        if error.symptom == "rejected" or _is_client_timeout(error):
            return 0.0
        if (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            return 0.0
        if error.retry_after is not None:
            return max(GRACE_SECONDS, 3 * error.retry_after)
        if error.symptom == "throttled":
            return THROTTLED_GRACE_SECONDS
        return GRACE_SECONDS if self.reply_count else INITIAL_GRACE_SECONDS


def _is_client_timeout(error: CallError) -> bool:
    return error.symptom == "timeout" and not error.status
