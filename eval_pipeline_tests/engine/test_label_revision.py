import csv
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import httpx
import pytest

import eval_pipeline
from eval_pipeline.cli.reports_server import HOST, serve_reports
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli

NOTICE = "human labels override the judge on 3 results (2 changed to pass, 0 to fail)"


def get_judge_score(model, n):
    return 0.1 if n < 2 else 0.9


def write_labels(evaluation_id, labels, path="labels.csv"):
    rows = [f"case-{n},{label},{evaluation_id}\n" for n, label in labels.items()]
    Path(path).write_text("".join(["case,label,evaluation\n", *rows]))
    return path


def replace_in_cases(old, new):
    Path("cases.csv").write_text(Path("cases.csv").read_text().replace(old, new))


@pytest.fixture
def command(make_judged_command):
    return make_judged_command(4, get_judge_score)


@pytest.fixture
def original_id(command):
    return cli(*command, "--json").json["evaluation"]


@pytest.fixture
def revision_id(original_id):
    labels = write_labels(original_id, {0: "pass", 1: "pass", 2: "pass"})
    return cli("rescore", original_id, "--labels", labels, "--json").json["evaluation"]


def test_every_output_says_that_labels_override_the_judge(original_id, server):
    request_count = len(server.requests)
    labels = write_labels(original_id, {0: "pass", 1: "pass", 2: "pass"})
    result = cli("rescore", "last", "--labels", labels, "--output-dir", "out")
    assert (result.code, len(server.requests)) == (0, request_count)
    assert eval_pipeline.load(original_id).verdict == "failed"

    for text in (
        result.out,
        cli("show", "last").out,
        cli("show", "last", "--json").json["reason"],
        cli("compare", original_id, "last").out,
        cli("compare", original_id, "last", "--quiet").out,
        cli("compare", "out", original_id, "--json").out,
        ElementTree.parse("out/junit.xml").findtext("system-out"),
        *(Path("out", name).read_text() for name in ("report.html", "summary.md", "score.json")),
    ):
        assert NOTICE in text
    assert "human labels" in cli("list").out.splitlines()[1]
    assert json.loads(Path("out/score.json").read_text())["labels"]["changed_to_pass"] == 2
    results = eval_pipeline.load("last").results.fillna({"human_label": ""})
    assert results[["status", "human_label", "judge_status", "score"]].values.tolist() == [
        ["PASS", "pass", "FAIL", 1],
        ["PASS", "pass", "FAIL", 1],
        ["PASS", "pass", "PASS", 0.9],
        ["PASS", "", "PASS", 0.9],
    ]


def test_later_labels_replace_earlier_ones_and_survive_a_rescore(revision_id):
    labels = [{"case": f"case-{n}", "label": "fail", "evaluation": revision_id} for n in (0, 3)]
    for evaluated in (eval_pipeline.rescore("last", labels=labels), eval_pipeline.rescore("last")):
        assert evaluated.results.status.tolist() == ["FAIL", "PASS", "PASS", "FAIL"]
        assert "on 4 results (1 changed to pass, 1 to fail)" in evaluated.reason
    assert "the human label fail overrides the judge's PASS" in cli("show", "last").out


def test_label_does_not_apply_to_a_changed_reply_or_expectation(revision_id, command, caplog):
    replace_in_cases("number-0?,answer", "number-0?,another answer")
    replace_in_cases("number-1?,answer,truth", "number-1?,answer,another truth")
    rescored = cli("rescore", "last", *command[1:], "--json")
    assert (rescored.code, rescored.json["labels"]["results"]) == (1, 1)
    assert "the human label of case 'case-0'" in caplog.text

    result = cli("rescore", "last", "--labels", "labels.csv")
    assert result.code == 2
    assert "row 2: the reply of case 'case-0'" in result.err
    assert "row 3: the expectation for" in result.err
    # A rubric is tuned against fixed labels, so `calibrate` compares only the replies.
    assert cli("calibrate", "last", "labels.csv").err.count("error:") == 1

    Path("unbound.csv").write_text("case,label\ncase-0,pass\n")
    assert (
        "another revision has a different" in cli("rescore", "last", "--labels", "unbound.csv").err
    )


def test_labels_do_not_apply_to_another_run(original_id, command):
    Path("unbound.csv").write_text("case,label\ncase-0,pass\ncase-1,pass\n")
    assert cli("rescore", original_id, "--labels", "unbound.csv").code == 0
    os.utime("unbound.csv", (0, 0))
    assert "older than these replies" in cli("rescore", "last", "--labels", "unbound.csv").err

    result = cli(*command, "--baseline", "last-passed", "--json")
    assert (result.code, result.json["baseline"]["baseline"]) == (1, None)
    for path, message in [
        ("unbound.csv", "the store has other runs"),
        (write_labels(original_id, {0: "pass"}), f"labels the replies of {original_id}"),
    ]:
        result = cli("rescore", "last", "--labels", path)
        assert (result.code, message in result.err) == (2, True)


def test_label_decides_a_judge_error_and_a_resume_keeps_it(make_judged_command, server):
    command = make_judged_command(3, lambda model, n: 0.9 if n == 0 else "no score")
    original_id = cli(*command, "--json").json["evaluation"]
    request_count = len(server.requests)
    labels = write_labels(original_id, {0: "fail", 1: "pass"})
    revision = cli("rescore", "last", "--labels", labels, "--json").json
    assert revision["cases"] == {"total": 3, "passed": 1, "failed": 1, "unknown": 1}
    assert len(server.requests) == request_count

    make_judged_command(3, lambda model, n: 0.9)
    resumed = cli("run", "--resume", "last", "--json").json
    assert (resumed["cases"]["failed"], resumed["labels"]["results"]) == (1, 2)


def test_label_cannot_override_a_rule(command):
    header = "id,question,response,expected,contains\n"
    Path("cases.csv").write_text(f"{header}case-0,number-0?,a,x,b\ncase-1,q,a,,a\n")
    original_id = cli(*command, "--json").json["evaluation"]
    result = cli("rescore", "last", "--labels", write_labels(original_id, {0: "pass"}), "--json")
    assert result.json["cases"]["failed"] == 1
    result = cli("rescore", "last", "--labels", write_labels(original_id, {0: "pass", 1: "fail"}))
    assert "row 3, column 'label': no judge scored this result" in result.err


def test_invalid_labels_create_no_revision(original_id):
    labels = write_labels(original_id, {0: "pass"})
    for arguments, message in [
        ([labels, "--pass-threshold", "0"], "cannot be combined with --pass-threshold"),
        ([labels, "cases.csv"], "cannot be combined with new cases"),
        ([write_labels(original_id, {0: ""}, "blank.csv")], "no row labels a judged result"),
        ([write_labels(f"{original_id}-r009", {0: "pass"}, "a.csv")], "not a finished evaluation"),
        (["absent.csv"], "absent.csv"),
    ]:
        result = cli("rescore", "last", "--labels", *arguments)
        assert (result.code, message in result.err) == (2, True), result.err
    assert len(cli("list", "--json").lines) == 1


def test_only_a_complete_random_sample_gives_a_corrected_rate(make_judged_command):
    cli(*make_judged_command(50, lambda model, n: 0.9 if n < 40 else 0.1))
    assert cli("calibrate", "last", "--export-sample", "a.csv", "--random", "--size", 30).code == 0
    with open("a.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    numbers = [int(row["case"][5:]) for row in rows]
    rows = [
        row | {"label": "pass" if n % 2 else "fail"} for row, n in zip(rows, numbers, strict=True)
    ]

    calibration = eval_pipeline.calibrate("last", rows)
    judge_passes = [n % 2 for n in numbers if n < 40]
    judge_failures = [n % 2 for n in numbers if n >= 40] or [0]
    expected_rate = 0.8 * sum(judge_passes) / len(judge_passes)
    expected_rate += 0.2 * sum(judge_failures) / len(judge_failures)
    [corrected] = calibration.corrected
    assert (corrected.judged_rate, corrected.rate) == (0.8, pytest.approx(expected_rate))
    assert {(each.case, each.kind) for each in calibration.disagreements} == {
        (f"case-{n}", "false fail" if n % 2 else "false pass") for n in numbers if (n < 40) != n % 2
    }

    unsampled_number = next(n for n in range(50) if n not in numbers)
    for biased_rows, message in [
        ([row | {"random_sample": ""} for row in rows], "not from a random sample"),
        ([*rows[1:], rows[0] | {"case": f"case-{unsampled_number}"}], "1 of the 30 cases"),
    ]:
        biased = eval_pipeline.calibrate("last", biased_rows)
        assert (biased.corrected, message in biased.notes[0]) == ((), True)

    assert eval_pipeline.rescore("last", labels=rows).details.labels.corrected == (corrected,)
    Path("b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = cli("calibrate", "last", "b.jsonl").out  # the revision keeps the judges' results
    assert f"Disagreements: {len(calibration.disagreements)}" in output
    for text in (output, cli("show", "last").out):
        assert f"(95% interval {corrected.interval}), from 30 random labelled cases" in text


def test_labels_do_not_appear_as_changes_in_the_next_run(original_id, revision_id, command):
    changes = cli(*command, "--json").json["changes"]
    assert (changes["since"], changes["newly_failing"]) == (original_id, 0)
    cli("show", revision_id, "--output-dir", "main")
    terminal = cli(*command, "--baseline", "main").out
    assert f"Since the baseline {revision_id} (passed, 1.0000; with human labels)" in terminal


def test_view_marks_a_labeled_verdict(original_id, revision_id):
    with serve_reports(Store(), HOST, 0) as url, httpx.Client(trust_env=False) as client:
        for path in (
            "/",
            f"/suite?platform=_&name={Store().get(original_id).evaluation.suite}",
            f"/compare?baseline={original_id}&candidate={revision_id}",
        ):
            assert client.get(url + path).text.count('"flag">human labels<') == 1


def test_exported_sample_has_the_rubric_and_the_whole_conversation(command):
    texts = "number-0?", "First reply", "And then?", "Last reply"
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    Path("talk.jsonl").write_text(json.dumps({"messages": messages, "rubric": "It is polite."}))
    cli("run", "talk.jsonl", *command[2:])
    assert cli("calibrate", "last", "--export-sample", "sample.csv").code == 0
    [row] = csv.DictReader(Path("sample.csv").read_text("utf-8-sig").splitlines(keepends=True))
    assert (row["query"], row["response"], row["expected"]) == (*texts[2:], "It is polite.")
    assert row["earlier turns"] == "User: number-0?\nAgent: First reply"


def test_further_trials_do_not_clear_regressions_that_labels_reveal(make_judged_command):
    judge_flags = make_judged_command(20, lambda model, n: 0.9)[2:]
    Path("agent.py").write_text("def answer(question):\n    return 'answer'\n")
    rows = "".join(f"case-{n},number-{n}?,truth\n" for n in range(20))
    Path("cases.csv").write_text(f"id,input,expected\n{rows}")
    command = "run", "cases.csv", "--agent", "agent.py:answer", *judge_flags, "--json"
    baseline_id = cli(*command).json["evaluation"]
    run_id = cli(*command, "--baseline", baseline_id).json["evaluation"]
    assert cli("rescore", run_id, "--labels", write_labels(run_id, {0: "fail"})).code == 0
    labels = write_labels(run_id, {0: "fail", 1: "fail"})
    revision = cli("rescore", run_id, "--labels", labels, "--json").json
    resumed = cli("run", "--resume", revision["evaluation"], "--json").json
    assert (revision["verdict"], resumed["verdict"]) == ("inconclusive", "inconclusive")
    assert "human labels fail 2 cases that passed in the baseline" in resumed["reason"]
    assert cli("rescore", "last", "--max-regressions", 2).code == 0
