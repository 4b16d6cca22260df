"""Write the last known outcomes of an evaluation's unknown cases, for the next evaluation."""

from collections.abc import Sequence
from contextlib import ExitStack

import msgspec

from eval_pipeline.reports.earlier_outcomes import LAST_KNOWN_FILE
from eval_pipeline.reports.report import Report
from eval_pipeline.reports.trial_entry import TrialEntry


class LastKnownWriter:
    """Writes `LAST_KNOWN_FILE` if the evaluation has unknown trials. `stack` closes the file.

    An evaluation that is compared with a baseline has not read those outcomes, and writes no file.
    """

    def __init__(self, report: Report, stack: ExitStack) -> None:
        record, self._file = report.record, None
        if report.verdict.cases.unknown and not report.history.is_baseline:
            key = f"{record.prefix}/{LAST_KNOWN_FILE}"
            self._file = stack.enter_context(record.files.open_writer(key))

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        if self._file:
            outcomes = {
                entry.earlier: None
                for entry in entries
                if entry.report.outcome == "unknown"
                and entry.earlier
                and entry.earlier.outcome != "unknown"
            }
            self._file.write(msgspec.json.encode(list(outcomes)) + b"\n")
