"""A run's outcome, as stored in the status of an EvalSuite or an EvalRequest."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, Self, cast

from eval_pipeline.model import Json
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.transport.secrets import scrub_secrets

Reason = Literal[
    "Passed", "Failed", "Inconclusive",  # the verdicts
    "Crashed", "Cancelled", "Overdue", "Invalid", "Pending", "Unpublished", "Superseded",
]  # fmt: skip

MAX_MESSAGE_LENGTH = 4000
MAX_CLOCK_SKEW = timedelta(minutes=5)
# A condition has no fields for these values, so they are a suffix of its message. The pattern is
# anchored at the end, so a tenant's text cannot forge them.
_SUFFIX_PATTERN = re.compile(
    r" \[evaluation=(\S*) fingerprint=(\S*) collected=(\S+Z) ended=(\S+Z)\]\Z"
)


@dataclass(frozen=True)
class RunResult:
    reason: Reason
    message: str
    collected_at: datetime  # determines the order and the age of results
    ended_at: datetime
    evaluation: str = ""
    fingerprint: str = ""  # set only for a verdict, as are `score` and `report_url`
    score: str = ""
    report_url: str = ""

    @classmethod
    def from_condition(cls, condition: Json | None) -> Self | None:
        """Parse an EvalPassed condition. Return None if it is missing or inconsistent."""
        if not condition or not (suffix := _SUFFIX_PATTERN.search(condition["message"])):
            return None
        if (condition["status"] == "True") != (condition["reason"] == "Passed"):
            return None
        try:
            collected, ended = map(datetime.fromisoformat, suffix.group(3, 4))
        except ValueError:
            return None
        reason, message = cast(Reason, condition["reason"]), condition["message"][: suffix.start()]
        return cls(reason, message, collected, ended, suffix[1], suffix[2])

    @property
    def condition_message(self) -> str:
        collected, ended = (
            f"{time_point.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
            for time_point in (self.collected_at, self.ended_at)
        )
        return (
            f"{sanitize_message(self.message)} "
            f"[evaluation={self.evaluation} fingerprint={self.fingerprint} "
            f"collected={collected} ended={ended}]"
        )

    @property
    def is_future_dated(self) -> bool:
        return self.collected_at > datetime.now(UTC) + MAX_CLOCK_SKEW

    def should_replace(self, stored_result: RunResult | None) -> bool:
        """Return whether this result should overwrite `stored_result`."""
        if stored_result is None:
            return True
        if self.evaluation and self.evaluation == stored_result.evaluation:
            return (
                bool(self.fingerprint) and not stored_result.fingerprint
            )  # the verdict arrived late
        if stored_result.is_future_dated and not self.is_future_dated:
            return True  # a result with a wrong timestamp must not block all later results
        return self.collected_at > stored_result.collected_at


def sanitize_message(message: str) -> str:
    """Return `message` as one line of bounded length, with secrets masked."""
    line = sanitize_line(scrub_secrets(message).replace("\n", "; "))
    return line if len(line) <= MAX_MESSAGE_LENGTH else line[: MAX_MESSAGE_LENGTH - 3] + "..."
