import shutil
from pathlib import Path

import pytest

from eval_pipeline.engine.stages import aggregate_results, finalize_evaluation
from eval_pipeline.model import StoreError
from eval_pipeline.reports import Report
from eval_pipeline.reports.history import MAX_HISTORY_LENGTH, read_history
from eval_pipeline.reports.trial_entry import iter_entry_batches
from eval_pipeline.store import Store
from eval_pipeline_tests.reports.helpers import (
    build_outcome_report,
    build_report,
    make_case,
    make_suite,
)


def get_changes(report):
    entries = [entry for batch in iter_entry_batches(report) for entry in batch]
    return {entry.label: entry.change for entry in entries if entry.change}


def get_directory(report):
    return Path(report.record.reports.locate_file("")).parent


def test_changes_are_classified():
    assert (
        get_changes(build_outcome_report(a=True, b=False, c=True, d=False, e=None, gone=True)) == {}
    )
    assert get_changes(build_outcome_report(a=False, b=True, c=None, d=False, e=False, f=True)) == {
        "a": "newly failing",
        "b": "newly passing",
        "c": "newly unknown",
        "f": "added",
    }


def test_repeated_case_passes_only_if_all_repeats_pass():
    suite = make_suite(map(make_case, "abc"), repeats=2)
    build_report(suite, lambda t, _: "no" if (t.case, t.repeat) in {("a", 1), ("b", 1)} else "yes")
    current = build_report(
        suite, lambda t, _: "no" if (t.case, t.repeat) in {("a", 2), ("c", 2)} else "yes"
    )
    assert get_changes(current) == {
        "b #1": "newly passing",
        "b #2": "newly passing",
        "c #2": "newly failing",
    }


def test_previous_evaluation_excludes_outages_unfinished_runs_and_other_suites():
    good, outage = build_outcome_report(a=True), build_outcome_report(a=None)
    Store().create(good.record.suite, "api")
    build_report(make_suite([make_case("a")], platform="other"), lambda *_: "no")
    current = build_outcome_report(a=False)
    assert list(current.history.earlier) == [good.evaluation.id, outage.evaluation.id]
    assert get_changes(current) == {"a": "newly failing"}


def test_history_excludes_later_evaluations():
    first, second, _ = (
        build_outcome_report(a=True),
        build_outcome_report(a=False),
        build_outcome_report(a=True),
    )
    reloaded = Report.from_record(Store().find(second.evaluation.id))
    assert list(reloaded.history.earlier) == [first.evaluation.id]


def test_resume_compares_with_previous_run_and_rescore_with_original():
    first, second = build_outcome_report(a=True, b=True), build_outcome_report(a=False, b=None)
    record, revisions = second.record, {}
    journal_rows = [
        *record.get_chunk(0).work_log.iter_transcripts(),
        *record.get_chunk(0).work_log.iter_judgements(),
    ]
    for purpose in ("resume", "rescore"):
        revision = Store().create_revision(
            record, record.suite, lambda _: journal_rows, purpose, "api"
        )
        aggregate_results(revision)
        finalize_evaluation(revision)
        revisions[purpose] = Report.from_record(revision)
    assert revisions["resume"].history.previous == first.evaluation.id
    assert revisions["rescore"].history.previous == second.evaluation.id
    later = build_outcome_report(a=True, b=True)
    assert list(later.history.earlier) == [first.evaluation.id, revisions["rescore"].evaluation.id]


@pytest.mark.parametrize("name", ["verdict.json", "chunks/000000/results.json.zst"])
@pytest.mark.parametrize(
    "corrupt_content", [b"", b'{"outcome": 3', b"[1]", b'[{"trial":["\xff"', None]
)
def test_corrupt_evaluation_is_skipped(name, corrupt_content):
    intact, corrupt = build_outcome_report(a=True), build_outcome_report(a=False)
    path = get_directory(corrupt) / name
    path.unlink() if corrupt_content is None else path.write_bytes(corrupt_content)
    current = build_outcome_report(a=False)
    assert current.history.previous == intact.evaluation.id
    assert b"1 newly failing" in current.record.reports.read_file("report.html")


def test_listing_error_gives_empty_history(monkeypatch):
    build_outcome_report(a=True)
    record = build_outcome_report(a=True).record

    def raise_store_error(prefix):
        raise StoreError("access denied")

    monkeypatch.setattr(record.files, "list_names", raise_store_error)
    assert read_history(record, record.verdict).previous is None


def test_read_count_is_independent_of_store_size(monkeypatch):
    source = get_directory(build_outcome_report(a=True))
    for n in range(1000):
        copy = source.with_name(f"20200101T000000Z-{n:09}")
        copy.mkdir()
        shutil.copy(source / "verdict.json", copy)
    record, reads = build_outcome_report(a=False).record, []
    read = record.files.read
    monkeypatch.setattr(record.files, "read", lambda key: reads.append(key) or read(key))
    history = read_history(record, record.verdict)
    # Each verdict, and the previous evaluation's header, settings, chunk summaries and results.
    assert (len(history.earlier), len(reads)) == (MAX_HISTORY_LENGTH, MAX_HISTORY_LENGTH + 4)


def test_history_on_s3(bucket):
    build_outcome_report(bucket, a=True)
    assert get_changes(build_outcome_report(bucket, a=False)) == {"a": "newly failing"}


def test_mostly_unknown_evaluation_does_not_hide_new_failures():
    build_outcome_report(a=True, b=True, c=True), build_outcome_report(a=True, b=None, c=None)
    assert get_changes(build_outcome_report(a=True, b=False, c=False)) == dict.fromkeys(
        "bc", "newly failing"
    )
