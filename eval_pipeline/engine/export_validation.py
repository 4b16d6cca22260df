"""Checking export databases before an evaluation makes any call."""

import contextlib
import threading

from eval_pipeline.exports.backend import describe_backend, is_database
from eval_pipeline.model import InputError, Json, Suite
from eval_pipeline.runtime import clock
from eval_pipeline.transport.secrets import reveal

CHECK_TIMEOUT_SECONDS = 5.0


def validate_exports(suite: Suite) -> list[str]:
    """Return an error for each table that lacks a column. Unreachable databases are skipped."""
    entries = list(filter(is_database, suite.outputs.get("storage", ())))
    if not entries:
        return []
    from eval_pipeline.exports.sql import SqlBackend

    errors = []

    def check_table(entry: Json) -> None:
        with (
            contextlib.suppress(Exception),
            contextlib.closing(SqlBackend(reveal(entry), suite)) as db,
        ):
            try:
                db.inspect_columns()
            except InputError as error:
                errors.append(f"storage: {describe_backend(entry)}: {error}")

    threads = [threading.Thread(target=check_table, args=[entry], daemon=True) for entry in entries]
    deadline = clock.get_time() + CHECK_TIMEOUT_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        for timeout in clock.iter_timeouts(deadline):
            thread.join(timeout)
            if not thread.is_alive():
                break
    return sorted(errors)
