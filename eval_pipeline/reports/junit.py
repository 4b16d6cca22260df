"""Write `junit.xml`, with one test case per trial. A failed agent or judge call is an `error`."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO
from xml.sax.saxutils import escape, quoteattr

from eval_pipeline.reports.overview import Overview
from eval_pipeline.reports.report import Report, TrialReport
from eval_pipeline.reports.spool import open_spool
from eval_pipeline.reports.trial_entry import TrialEntry
from eval_pipeline.stats.formatting import describe_removed_cases

_ELEMENTS = {"FAIL": "failure", "ERROR": "error", "SKIPPED": "skipped"}
_ILLEGAL_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_REPLACEMENT = "\ufffd"  # deleting a character could join its neighbours into a forbidden string


class JunitWriter:
    """Spools the test cases, because the root element starts with their totals."""

    def __init__(self, report: Report, file: IO[bytes], stack: ExitStack) -> None:
        self._file, self._spool = file, stack.enter_context(open_spool())
        self._suite = quoteattr(report.evaluation.suite)
        self._verdict, self._test_count = report.verdict, 0
        self._counts = dict.fromkeys(_ELEMENTS.values(), 0)

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        self._test_count += len(entries)
        text = "".join(map(self._render_test_case, entries))
        self._spool.write(_ILLEGAL_IN_XML.sub(_REPLACEMENT, text).encode())

    def finish_file(self, overview: Overview) -> None:
        totals = 'failures="{failure}" errors="{error}" skipped="{skipped}"'.format_map(
            self._counts
        )
        self._file.write(b'<?xml version="1.0" encoding="UTF-8"?>\n')
        self._file.write(
            f'<testsuite name="evalsuite" tests="{self._test_count}" {totals}>\n'.encode()
        )
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, self._file)
        verdict, lines = self._verdict, []
        # The test cases alone do not explain a verdict that these rules decide.
        has_further_rule = verdict.required or verdict.tags or verdict.baseline
        if verdict.labels or (verdict.outcome != "passed" and has_further_rule):
            lines.append(f"{verdict.outcome}: {verdict.reason}")
        if overview.removed_count:
            removed = describe_removed_cases(overview.removed_count, overview.removed_failing_count)
            lines.append(f"since {overview.previous}: {removed}")
        if lines:
            text = escape(_ILLEGAL_IN_XML.sub(_REPLACEMENT, "\n".join(lines)))
            self._file.write(f"  <system-out>{text}</system-out>\n".encode())
        self._file.write(b"</testsuite>\n")

    def _render_test_case(self, entry: TrialEntry) -> str:
        trial_report, name = entry.report, quoteattr(entry.label)
        case = f'  <testcase name={name} classname={self._suite} time="{trial_report.latency:.3f}"'
        if trial_report.outcome == "passed":
            return f"{case} />\n"
        statuses = {result.status for result in trial_report.results}
        kind = next(element for status, element in _ELEMENTS.items() if status in statuses)
        self._counts[kind] += 1
        message = quoteattr("; ".join(trial_report.reasons))
        # Many CI systems display only the element's text.
        text = escape("\n".join(_iter_reason_lines(trial_report)))
        return f"{case}>\n    <{kind} message={message}>{text}</{kind}>\n  </testcase>\n"


def _iter_reason_lines(trial_report: TrialReport) -> Iterator[str]:
    if trial_report.case.required:
        yield "This case is required: the suite cannot pass unless it does."
    has_multiple_turns = len(trial_report.case.turns) > 1
    for result in trial_report.results:
        if result.status != "PASS":
            turn = f" (turn {result.turn})" if has_multiple_turns and result.turn else ""
            yield f"{result.metric}{turn}: {result.reason}"
