"""The alert sensor's state.

It is stored in the Dagster instance and not in the sensor's cursor, which a failed tick discards.
"""

from typing import Literal

import dagster as dg
import msgspec

from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model.verdict import Outcome

Status = Outcome | Literal["no verdict"]


class SuiteState(msgspec.Struct):
    """`status` is None until a run of the suite has ended."""

    spec: SuiteSpec
    status: Status | None = None
    # The day of traces, if any, and the evaluation id. A result that sorts before it is outdated.
    sort_key: tuple[str, str] = ("", "")


class AlertState(msgspec.Struct):
    watermark: float  # the Unix time up to which runs have been processed
    end_times_by_run: dict[str, float] = {}  # the processed runs near `watermark`
    suites: dict[str, SuiteState] = {}  # by slug
    outbox: list[str] = []  # the undelivered messages, oldest first
    load_errors_digest: str = ""


def read_state(instance: dg.DagsterInstance, key: str) -> AlertState | None:
    """Return the state under `key`, or None before the sensor's first tick."""
    stored = instance.daemon_cursor_storage.get_cursor_values({key}).get(key)
    return msgspec.json.decode(stored, type=AlertState) if stored else None


def write_state(instance: dg.DagsterInstance, key: str, state: AlertState) -> None:
    """Replace the state under `key` in one write."""
    instance.daemon_cursor_storage.set_cursor_values({key: msgspec.json.encode(state).decode()})
