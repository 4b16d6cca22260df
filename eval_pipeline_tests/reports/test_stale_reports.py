"""A command that fails before it evaluates leaves no earlier pass in `--output-dir`."""

import json
from pathlib import Path

import pytest

import eval_pipeline
from eval_pipeline_tests.support.cli import cli

RUN = "run", "cases.csv", "--output-dir", "out"


def list_visible_files(directory="out"):
    return sorted(path.name for path in Path(directory).glob("[!.]*"))


def read_verdict(directory="out"):
    return json.loads(Path(directory, "score.json").read_text())["verdict"]


@pytest.fixture(autouse=True)
def earlier_pass():
    Path("cases.csv").write_text("input,contains,response\nCapital?,Paris,Paris\n")
    assert cli(*RUN).code == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "missing.csv"],
        ["run", "--no-such-flag"],
        ["rescore", "unknown"],
        ["show", "unknown"],
    ],
)
def test_bad_input_removes_earlier_reports(arguments):
    Path("out/notes.txt").write_text("my notes")
    assert cli(*arguments, "--output-dir", "out").code == 2
    assert (read_verdict(), list_visible_files()) == ("inconclusive", ["notes.txt", "score.json"])


def test_api_error_removes_earlier_reports():
    with pytest.raises(eval_pipeline.InputError):
        eval_pipeline.evaluate("cases.csv", output_dir="out", no_such_option=1)
    assert (read_verdict(), list_visible_files()) == ("inconclusive", ["score.json"])


def test_edited_report_is_kept_without_the_pass():
    Path("out/summary.md").write_text("my notes")
    assert cli(*RUN).code == 2
    assert (read_verdict(), Path("out/summary.md").read_text()) == ("inconclusive", "my notes")


def test_directory_remains_a_baseline():
    evaluation_id = json.loads(Path("out/score.json").read_text())["evaluation"]
    for _ in range(2):
        assert cli(*RUN, "--baseline", "out", "--threshold", "7").code == 2
        assert read_verdict() == "inconclusive"
    assert cli("compare", "last", "out").code == 2
    result = cli(*RUN, "--baseline", "out", "--store", "other", "--json")
    assert result.code == 0 and evaluation_id in json.dumps(result.json["baseline"])
    assert not Path("out/.eval-pipeline-baseline").exists()


def test_only_subdirectories_of_a_run_with_several_suites_are_invalidated():
    entries = [{"name": name, "files": ["cases.csv"]} for name in "ab"]
    Path("eval-pipeline.yaml").write_text(json.dumps({"suites": entries}))
    assert cli("run", "--output-dir", "all").code == 0
    assert cli("show", "last", "--output-dir", "all/saved").code == 0
    Path("cases.csv").unlink()
    assert cli("run", "--output-dir", "all").code == 2
    verdicts = [read_verdict(f"all/{name}") for name in ("a", "b", "saved")]
    assert verdicts == ["inconclusive", "inconclusive", "passed"]


@pytest.mark.parametrize("arguments", [["run", "--help"], ["validate", "missing.csv"]])
def test_command_that_writes_no_report_keeps_the_directory(arguments):
    cli(*arguments, "--output-dir", "out")
    assert read_verdict() == "passed"
