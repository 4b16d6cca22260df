"""Comparing two finished evaluations, from the store, report directories or summary files."""

import os
from typing import Protocol, runtime_checkable

from msgspec.structs import replace

from eval_pipeline.analysis.regressions import apply_regression_limit
from eval_pipeline.analysis.side_loading import load_comparison_side, load_saved_side
from eval_pipeline.analysis.summary_file import ComparedRun, read_summary
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import InputError, Json
from eval_pipeline.model.base import Location
from eval_pipeline.model.statistics import ALPHA, Comparison, Finding
from eval_pipeline.model.text import sanitize_line
from eval_pipeline.reports import Report
from eval_pipeline.reports.saved_report import SavedReport
from eval_pipeline.stats.comparison import compare_sides, find_underpowered, get_gate_outcome
from eval_pipeline.stats.formatting import describe_comparison, to_json_value
from eval_pipeline.store import Record, Store
from eval_pipeline.store.backends import is_directory_reference


@runtime_checkable
class StoredResult(Protocol):
    """A result of `evaluate`, `rescore` or `load`."""

    record: Record


class Compared:
    """The result of `compare`. It is truthy if the candidate passes against the baseline.

    Attributes:
        finding: `better`, `worse`, `no worse` or `inconclusive`.
        reason: The finding as a sentence.
        candidate: The candidate's evaluation id or file.
        regressed: The ids of the cases whose pass rate fell.
        improved: The ids of the cases whose pass rate rose.
        details: Each paired test, and the caveats.
    """

    def __init__(
        self, details: Comparison, before: ComparedRun, after: ComparedRun, alpha: float
    ) -> None:
        self.details = details
        self.finding: Finding = details.finding
        self.reason: str = details.reason
        self.candidate: str = after.side.name
        self.regressed = list(dict.fromkeys(flip.case for flip in details.regressed))
        self.improved = list(dict.fromkeys(flip.case for flip in details.improved))
        self._runs, self._alpha = (before, after), alpha

    def summary(self) -> Json:
        """Return what `compare --json` prints: the paired comparison, then Lightspeed's keys."""
        from eval_pipeline.analysis.lightspeed_comparison import compare_unpaired

        paired: Json = {"candidate": self.candidate} | to_json_value(self.details)
        return paired | compare_unpaired(*self._runs, self._alpha)

    def assert_passed(self) -> None:
        """Raise AssertionError, with the finding and the changed cases, unless this is truthy."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self:
            raise AssertionError("\n".join(map(sanitize_line, describe_comparison(self.details))))

    def __bool__(self) -> bool:
        return get_gate_outcome(self.details) == "passed"

    def __repr__(self) -> str:
        return f"<{self.finding}: {self.reason}>"


def compare(
    baseline: Location | StoredResult,
    candidate: Location | StoredResult,
    *,
    margin: float | None = None,
    max_regressions: int | None = None,
    alpha: float = ALPHA,
    store: Location | None = None,
) -> Compared:
    """Test whether `candidate` is better or worse than `baseline`, case by case.

    Args:
        baseline: A result of `evaluate`, an evaluation id, `last`, a report directory or a
            Lightspeed summary file.
        candidate: The same. If both are summary files, the older one is the baseline.
        margin: The largest acceptable drop, from 0 to 1.
        max_regressions: The most cases that may regress. It replaces the significance tests.
        alpha: The significance level.
        store: The directory or S3 URL of the store that has the ids. Defaults to
            `$EVAL_PIPELINE_STORE`, else `.eval-pipeline`.

    Returns:
        The finding and the cases that changed.

    Raises:
        InputError: An argument is invalid, an evaluation is unknown or unfinished, or the two share
            no scored case.
    """
    errors, runs, notes = ErrorCollector(), [], []
    if not 0 < alpha < 1:
        errors.append(f"--alpha: must be between 0 and 1, not {alpha}")
    if margin is not None and not 0 <= margin <= 1:
        errors.append(f"--margin: must be from 0 to 1, not {margin}")
    if max_regressions is not None and max_regressions < 0:
        errors.append(f"--max-regressions: must be 0 or more, not {max_regressions}")
    sides = baseline, candidate
    for side_name, value in zip(("baseline", "candidate"), sides, strict=True):
        if not isinstance(value, str | os.PathLike | StoredResult):
            raise InputError(
                f"{side_name}: expected a result, an id or a path, not {type(value).__name__}"
            )
    names = [s.record.id if isinstance(s, StoredResult) else os.fspath(s) for s in sides]
    file_flags = [name.lower().endswith(".json") or os.path.isfile(name) for name in names]
    for value, name, is_file in zip(sides, names, file_flags, strict=True):
        with errors:
            if is_file:
                runs.append(read_summary(name))
                continue
            if is_directory_reference(name):
                report = SavedReport.from_directory(name)
                side = load_saved_side(report)
                runs.append(ComparedRun(side, report.started_at, {}, report.comparison))
                if report.is_estimate:
                    notes.append(f"{name} stopped early, so the test is only approximate")
                continue
            record = value.record if isinstance(value, StoredResult) else Store(store).find(name)
            runs.append(_load_stored_run(record))
            if record.verdict and record.verdict.estimate:
                notes.append(f"{record.id} stopped early, so the test is only approximate")
    errors.raise_if_any()
    before, after = runs
    if before.side.name == after.side.name:
        raise InputError(f"both are {before.side.name}; name two evaluations")
    if all(file_flags) and after.timestamp.timestamp() < before.timestamp.timestamp():
        before, after = after, before
        notes.append("the second file is the older, so it is the baseline")
    if any(file_flags) and not all(file_flags):
        before.side.judges = {}
        notes.append("a summary file does not record whether its judges and queries were the same")
    details = compare_sides(before.side, after.side, margin, alpha)
    if max_regressions is not None:
        details = apply_regression_limit(details, before.side, after.side, max_regressions)
    elif margin is None and (gated := _find_confirmed_comparison(before, after, alpha)):
        details = replace(
            details,
            finding="worse",
            reason=gated.reason,
            doubtful=False,
            confirmation=gated.confirmation,
        )
    elif details.finding == "inconclusive" and find_underpowered(details.differences, alpha):
        details = replace(details, doubtful=True)  # unlike a run, no threshold also applies
    label_notices = [f"in {r.side.name}, {r.side.labels}" for r in (before, after) if r.side.labels]
    details = replace(details, reason="; ".join([details.reason, *label_notices]))
    return Compared(replace(details, caveats=(*notes, *details.caveats)), before, after, alpha)


def _find_confirmed_comparison(
    before: ComparedRun, after: ComparedRun, alpha: float
) -> Comparison | None:
    """Return the comparison of `after` if its further trials show a regression from `before`."""
    gated = after.comparison
    if not (gated and gated.confirmation and gated.baseline == before.side.name):
        return None
    return gated if gated.finding == "worse" and gated.confirmation.p_value < alpha / 2 else None


def _load_stored_run(record: Record) -> ComparedRun:
    verdict = Report.from_record(record).verdict
    intervals = {
        m.metric: to_json_value(m.mean_interval)
        | {"mean": m.mean, "confidence_level": 100 - 100 * ALPHA}
        for m in verdict.metrics
        if m.mean_interval and len(verdict.agents) == 1
    }
    side = load_comparison_side(record)
    return ComparedRun(side, record.evaluation.created_at, intervals, verdict.baseline)
