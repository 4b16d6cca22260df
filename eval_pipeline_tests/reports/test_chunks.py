"""The verdict and the reports do not depend on how the cases are chunked."""

import io
import json
import random
import re
import shutil
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet
import pytest
from msgspec.structs import replace

from eval_pipeline.engine.verdict import compute_verdict
from eval_pipeline.formats import chunking
from eval_pipeline.model import Check, Failure, Reply, Score, StoreError, Usage
from eval_pipeline.model.endpoint import Cost
from eval_pipeline.reports import Report, html_cases, spool, trial_entry
from eval_pipeline.reports.overview import OVERVIEW_FILE
from eval_pipeline.store import Store
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_report,
    make_case,
    make_contains_check,
    make_suite,
    render_terminal,
)

TEXT_REPORTS = "score.json", "results.json", "junit.xml", "summary.md", "report.html"
VOLATILE_TEXT = re.compile(r"\d{8}T\d{6}Z-[\w.-]+|\d\d \w{3}(?: \d{4},)? \d\d:\d\d|--store \S+")


def split_suite(suite, max_trials):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "MAX_CHUNK_TRIALS", max_trials)
        return chunking.chunk_suite(suite)


def build_random_report(seed, max_trials, store, baseline=None):
    """Return a report with two agents, repeats, a panel, and all three outcomes."""
    cases = [
        make_case(f"c{n}", make_contains_check("yes"), Check(JUDGED), tags=(f"t{n % 3}",))
        for n in range(14)
    ]
    suite = make_suite(cases, ("b", "a"), ("j1", "j2", "j3"), repeats=2, baseline=baseline)

    def get_reply(trial, turn):
        generator = random.Random(f"{seed}{trial}")
        if generator.random() < 0.15:
            return Failure("Network", f"request {generator.randrange(10**9, 10**10)} failed")
        cost = Cost(Decimal(generator.randrange(1000)) / 10**5, "reported")
        text = generator.choice(["yes", "yes", "yes", "no"])
        return Reply(text, usage=Usage(3, 4), cost=cost, latency=generator.random())

    def get_score(trial, turn, judge_id):
        generator = random.Random(f"{seed}{trial}{judge_id}")
        if generator.random() < 0.1:
            return Failure("Timeout", "no response")
        return Score(generator.choice([0.1, 0.6, 0.7, 1.0]), generator.choice("xyz"))

    return build_report(split_suite(suite, max_trials), get_reply, get_score, store)


def build_chunked_report(cases, get_reply):
    return build_report(split_suite(make_suite(cases), 2), get_reply)


def read_outputs(report):
    files = report.record.reports
    verdict = replace(report.verdict, finished_at=None, collected_at=None)
    table = pyarrow.parquet.read_table(io.BytesIO(files.read_file("results.parquet")))
    texts = {name: files.read_file(name).decode() for name in TEXT_REPORTS} | {
        "verdict": repr(verdict),
        "parquet": repr(table.drop_columns("finished_at").to_pylist()),
        "terminal": render_terminal(report),
        "terminal --all": render_terminal(report, every_case=True),
    }
    # The reviewer's random sample differs between evaluations.
    texts["report.html"] = re.sub("data-sample='[^']*'", "", texts["report.html"])
    return {name: VOLATILE_TEXT.sub("", text) for name, text in texts.items()}


def read_html_data(report):
    page = report.record.reports.read_file("report.html").decode()
    pattern = '<script type="application/json">(.*?)</script>'
    index, *blocks = map(json.loads, re.findall(pattern, page))
    return page, index, [detail for block in blocks for detail in block]


@pytest.mark.parametrize(("seed", "max_trials"), [(0, 4), (1, 12), (2, 40)])
def test_outputs_are_equal_for_any_chunk_size(seed, max_trials, tmp_path, monkeypatch):
    def build_outputs(max_trials, store):
        baseline = build_random_report(seed + 100, max_trials, store)
        report = build_random_report(seed, max_trials, store, baseline.evaluation.id)
        assert report.verdict.baseline.regressed
        assert report.verdict.agreement.disputed
        return report.record.count_chunks(), read_outputs(report)

    chunk_count, expected = build_outputs(1000, tmp_path / "one")
    assert chunk_count == 1
    monkeypatch.setattr(trial_entry, "MAX_BATCH_SIZE", 5)
    monkeypatch.setattr(spool, "MAX_SPOOL_MEMORY_BYTES", 100)
    chunk_count, actual = build_outputs(max_trials, tmp_path / "many")
    assert chunk_count > 1
    assert actual == expected


def test_trials_are_ordered_by_case_then_agent_then_repeat(tmp_path):
    report = build_random_report(0, 4, tmp_path)
    entries = json.loads(report.record.reports.read_file("results.json"))
    assert [(entry["name"], entry["agent"], entry["repeat"]) for entry in entries] == [
        (f"c{n}", agent, repeat) for n in range(14) for agent in "ba" for repeat in (1, 2)
    ]


def test_string_forbidden_in_another_chunk_is_masked():
    forbidding_case = make_case("z", Check("assert:not_contains", options={"values": ["hunter2"]}))
    report = build_chunked_report([*map(make_case, "abcd"), forbidding_case], lambda *_: "hunter2")
    outputs = read_outputs(report)
    outputs[OVERVIEW_FILE] = json.dumps(report.record.read_json(OVERVIEW_FILE, dict))
    assert [name for name, text in outputs.items() if "hunter2" in text] == []
    assert "[masked]" in outputs[OVERVIEW_FILE]


def test_missing_result_or_chunk_gives_no_verdict(monkeypatch):
    record = build_chunked_report(map(make_case, "abcde"), lambda *_: "yes").record
    with pytest.raises(StoreError, match="lacks results for case d"):
        compute_verdict(record, lambda chunk: [r for r in chunk.results if r.trial.case != "d"])
    monkeypatch.setattr(record, "iter_chunks", lambda: map(record.get_chunk, (0, 2)))
    with pytest.raises(StoreError, match="has results for 3 trials, expected 5"):
        compute_verdict(record)


def test_summary_reads_no_chunk():
    report = build_chunked_report(map(make_case, "abcde"), lambda trial, _: trial.case)
    expected = render_terminal(report)
    for chunk in report.record.iter_chunks():
        shutil.rmtree(report.record.files.locate(chunk.prefix))
    assert render_terminal(Report.from_record(Store().find("last"))) == expected
    assert "a, b, c and 2 more" in expected


@pytest.mark.parametrize("is_corrupt", [True, False])
def test_corrupt_or_outdated_overview_is_recomputed(is_corrupt):
    report = build_chunked_report(map(make_case, "abcde"), lambda *_: "no")
    expected = render_terminal(report)
    overview = report.record.read_json(OVERVIEW_FILE, dict)
    overview |= {"finished_at": "2020-01-01T00:00:00Z", "causes": []}
    path = Path(report.record.files.locate(f"{report.record.prefix}/{OVERVIEW_FILE}"))
    path.write_text("{" if is_corrupt else json.dumps(overview))
    assert render_terminal(Report.from_record(Store().find("last"))) == expected


@pytest.mark.parametrize("max_detail_bytes", [1, 700, 10**6])
def test_html_keeps_failures_first_and_states_omissions(max_detail_bytes, monkeypatch):
    monkeypatch.setattr(trial_entry, "MAX_BATCH_SIZE", 3)
    monkeypatch.setattr(html_cases, "MAX_INDEX_ROWS", 5)
    monkeypatch.setattr(html_cases, "MAX_DETAIL_BYTES", max_detail_bytes)
    replies = {"f": Failure("Network", "refused"), "h": "no", "j": "no"}
    report = build_chunked_report(
        map(make_case, "abcdefghij"), lambda trial, _: replies.get(trial.case, "yes")
    )
    page, index, details = read_html_data(report)
    assert [row[0] for row in index["rows"]] == list("hjfab")
    assert "This list has 5 of the 10 cases" in page
    queries = [detail["turns"][0]["query"] for detail in details]
    assert queries == [f"ask {name}" for name in "hjfab"[: index["detailCount"]]]
    assert len(details) == {1: 1, 700: 4, 10**6: 5}[max_detail_bytes]
