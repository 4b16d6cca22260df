import json
from pathlib import Path

import pytest

import eval_pipeline
from eval_pipeline.reports.output_directory import INDEX_NAME
from eval_pipeline_tests.support.cli import cli

REPORTS = "results.parquet", "results.json", "junit.xml", "report.html", "summary.md", "score.json"


def run_table(response="Paris", directory="out"):
    Path("cases.csv").write_text(f"input,contains,response\nCapital?,Paris,{response}\n")
    return cli("run", "cases.csv", "--output-dir", directory)


@pytest.mark.parametrize("name", REPORTS)
def test_user_file_is_never_replaced(name):
    Path(name).write_text("my notes")
    result = run_table(directory=".")
    assert result.code == 2 and name in result.err
    assert Path(name).read_text() == "my notes"
    assert run_table().code == 0
    assert cli("show", "last", "--output-dir", ".").code == 2
    assert Path(name).read_text() == "my notes"


def test_edited_report_is_not_replaced():
    assert run_table().code == 0
    edited = Path("out/summary.md").read_text() + "Approved by me."
    Path("out/summary.md").write_text(edited)
    assert run_table().code == 2
    assert Path("out/summary.md").read_text() == edited


@pytest.mark.parametrize("keep_index", [True, False])
def test_earlier_reports_are_replaced(keep_index):
    assert run_table().code == 0
    if not keep_index:
        Path("out", INDEX_NAME).unlink()
    assert run_table("Lyon").code == 1
    assert json.loads(Path("out/score.json").read_text())["verdict"] == "failed"
    assert run_table().code == 0


@pytest.mark.parametrize("name", REPORTS)
def test_user_file_among_reports_without_an_index_is_not_replaced(name):
    assert run_table().code == 0
    Path("out", INDEX_NAME).unlink()
    Path("out", name).write_text("my notes")
    assert run_table().code == 2
    assert Path("out", name).read_text() == "my notes"


def test_file_written_during_the_run_is_kept():
    def call_agent(question):
        Path("out/junit.xml").write_text("<mine/>")
        return "Paris"

    Path("cases.csv").write_text("input,contains\nCapital?,Paris\n")
    assert eval_pipeline.evaluate("cases.csv", agent=call_agent, output_dir="out").passed
    assert Path("out/junit.xml").read_text() == "<mine/>"
    assert run_table().code == 2


def test_user_object_in_a_bucket_is_not_replaced(bucket, minio):
    assert [run_table(directory=f"{bucket}/a").code for _ in range(2)] == [0, 0]
    key = {"Bucket": bucket.removeprefix("s3://"), "Key": "b/summary.md"}
    minio.create_client().put_object(**key, Body=b"mine")
    assert run_table(directory=f"{bucket}/b").code == 2
    assert minio.create_client().get_object(**key)["Body"].read() == b"mine"


def test_compare_does_not_overwrite_its_input():
    Path("a.json").write_text("{}")
    result = cli("compare", "a.json", "b.json", "--output", "./a.json")
    assert result.code == 2 and "is being compared" in result.err
    assert Path("a.json").read_text() == "{}"
