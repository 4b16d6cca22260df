import csv
import json
from pathlib import Path

import pandas
import pytest

import eval_pipeline
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

PANEL = "fair", "lenient", "random"


def get_judge_score(model, n):
    """Return `model`'s score for case `n`. Even-numbered cases are labelled as passing."""
    return {"fair": (0.9, 0.1)[n % 2], "lenient": (1.0, 0.8)[n % 2], "random": n % 4 // 2}[model]


@pytest.fixture
def evaluation(make_judged_command):
    return cli(*make_judged_command(20, get_judge_score, PANEL, reply="=1+1"), "--json").json


def write_labels(text, path="labels.csv"):
    Path(path).write_text(text, newline="")
    return path


def format_labels(line="case-{n},{word}\n", label_words=("pass", "fail"), cases=20):
    return "".join(line.format(n=n, word=label_words[n % 2]) for n in range(cases))


def test_reports_include_judge_agreement(evaluation):
    agreement = evaluation["agreement"]
    assert (agreement["results"], agreement["unanimous"]) == (20, 5)
    assert [(pair["agreement"], pair["kappa"]) for pair in agreement["pairs"]] == [(0.5, 0)] * 3
    assert agreement["disputed"][0]["case"] == "case-0"
    assert "The judges agree on 5 of 20 results; most disputed: case-0" in cli("show", "last").out


def test_each_judge_and_strategy_is_rated(evaluation):
    calibration = eval_pipeline.calibrate("last", write_labels("case,label\n" + format_labels()))
    ratings = {rating.rater.removeprefix("openai/"): rating for rating in calibration.ratings}
    assert {
        rater: (r.current.agreement, r.current.kappa, r.current.false_pass_rate)
        for rater, r in ratings.items()
    } == {
        "fair": (1, 1, 0),
        "lenient": (0.5, 0, 1),
        "random": (0.5, 0, 0.5),
        "max": (0.5, 0, 1),
        "average": (0.75, 0.5, 0.5),
        "majority_vote": (0.75, 0.5, 0.5),
    }
    assert (ratings["lenient"].suggested_threshold, ratings["lenient"].held_out.kappa) == (0.9, 1)
    assert ratings["majority_vote"].suggested_threshold == 0.85
    assert "judge openai/lenient" in cli("calibrate", "last", "labels.csv").out

    expected = calibration.summary()
    for path in (
        write_labels(
            "\ufeffOur review;\r\n\r\nCase ID;Label\r\n"
            + format_labels("case-{n}; {word}\r\n", ("TRUE", "FALSE"))
        ),
        write_labels(
            format_labels('{{"case": "case-{n}", "label": {word}}}\n', ("true", "false")), "a.jsonl"
        ),
        pandas.DataFrame({"id": [f"case-{n}" for n in range(20)], "passed": [1, 0] * 10}),
    ):
        assert eval_pipeline.calibrate("last", path).summary() == expected


def test_invalid_or_too_few_labels_give_errors_and_no_statistics(evaluation):
    rows = "case-1,maybe\ncase1,pass\n,pass\ncase-2,pass\ncase-2,fail\n"
    result = cli("calibrate", "last", write_labels("case,label\n" + rows))
    assert (result.code, result.out) == (2, "")
    assert result.err.splitlines() == [
        "error: labels.csv: row 2, column 'label': must be pass or fail, not 'maybe'",
        "error: labels.csv: row 3, column 'case': there is no case 'case1'; did you mean 'case-1'?",
        "error: labels.csv: row 4, column 'case': is empty",
        "error: labels.csv: row 6, column 'label': contradicts row 5",
    ]
    for text, message in [
        ("case,label\n" + format_labels(cases=9), "too few labels"),
        ("case,comment\ncase-1,fine\n", "no label column"),
        ("case,label,metric\ncase-1,pass,other\n", "no result for the metric 'other'"),
        ("case,label,evaluation\ncase-1,pass,2020\n", "labels the replies of 2020"),
    ]:
        assert message in cli("calibrate", "last", write_labels(text)).err

    pass_only_labels = write_labels("case,label\n" + format_labels(label_words=("pass", "")))
    calibration = cli("calibrate", "last", pass_only_labels, "--json").json
    fair = calibration["ratings"][0]
    assert [fair["current"]["false_pass_rate"], fair["current"]["kappa"], fair["held_out"]] == [
        None
    ] * 3
    assert "rows with no label are left out: 10" in calibration["notes"]


def test_label_requires_a_repeat_when_there_are_several(make_judged_command):
    cli(*make_judged_command(2, get_judge_score, ["fair"]), "--repeat", 2)
    assert (
        "several repeats" in cli("calibrate", "last", write_labels("case,label\ncase-0,pass\n")).err
    )


def test_exported_sample_escapes_formulas_and_round_trips(evaluation):
    assert cli("calibrate", "last", "--export-sample", "sample.csv", "--size", 14).code == 0
    with open("sample.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len({row["case"] for row in rows}) == 14
    assert {(row["response"], row["label"]) for row in rows} == {("'=1+1", "")}

    with open("sample.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(
            row | {"label": "Fail" if int(row["case"][5:]) % 2 else "Pass"} for row in rows
        )
    assert "may hold labels" in cli("calibrate", "last", "--export-sample", "sample.csv").err
    calibration = eval_pipeline.calibrate("last", "sample.csv")
    assert (calibration.labels, calibration.ratings[0].current.agreement) == (14, 1)


def test_exported_sample_masks_forbidden_text(make_judged_command):
    arguments = make_judged_command(1, get_judge_score, ["fair"])
    write_labels(
        "id,question,response,expected,not contains\na,number-0?,is tok-4711,x,tok-\n", "cases.csv"
    )
    cli(*arguments)
    assert eval_pipeline.export_sample("last", "sample.jsonl") == 1
    assert json.loads(Path("sample.jsonl").read_text())["response"] == "is [masked]"


def test_an_evaluation_without_judges_has_nothing_to_calibrate(server):
    cli("run", write_evalsuite(server.url, make_echo_cases(1)))
    assert "no judge scored anything" in cli("calibrate", "last", write_labels("case,label\n")).err


def test_no_threshold_is_suggested_for_uninformative_scores(evaluation):
    inverted_labels = write_labels("case,label\n" + format_labels(label_words=("fail", "pass")))
    calibration = eval_pipeline.calibrate("last", inverted_labels)
    assert {r.suggested_threshold for r in calibration.ratings if "random" not in r.rater} == {None}
    assert "none beats chance" in calibration.notes[-1]


def test_one_failing_label_gives_no_false_pass_rate(evaluation):
    single_failure_labels = write_labels(
        "case,label\n" + format_labels(label_words=("pass", "pass"), cases=19) + "case-19,fail\n"
    )
    ratings = eval_pipeline.calibrate("last", single_failure_labels).ratings
    assert {rating.current.false_pass_rate for rating in ratings} == {None}


def test_failed_majority_vote_reports_the_vote_count(make_judged_command):
    result = cli(*make_judged_command(1, lambda model, n: {"a": 0.9, "b": 0.3}[model], ["a", "b"]))
    assert "only 1 of 2 judges gave 0.5 or more" in result.out
