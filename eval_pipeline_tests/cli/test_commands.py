import asyncio
from pathlib import Path

import pandas
import pytest
import yaml

from eval_pipeline import aevaluate, evaluate
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import (
    make_echo_cases,
    make_evalsuite_documents,
    write_evalsuite,
)


def test_json_output_and_the_parquet_file(server):
    result = cli("run", write_evalsuite(server.url, make_echo_cases(20, failing=3)), "--json")
    assert result.code == 0
    cases = {"total": 20, "passed": 17, "failed": 3, "unknown": 0}
    expected = {"suite": "smoke", "verdict": "passed", "score": 0.85, "threshold": 0.85}
    assert (expected | {"cases": cases}).items() <= result.json.items()
    assert Path(result.json["report"]).is_file()
    first = pandas.read_parquet(result.json["results"]).iloc[0].to_dict()
    expected = {"evaluation": result.json["evaluation"], "suite": "smoke", "agent": "helper"}
    expected |= {"repeat": 1, "case": "case-0", "turn": "1", "metric": "assert:contains"}
    assert (expected | {"status": "FAIL", "score": 0, "threshold": 0.5}).items() <= first.items()


def test_exit_codes(server):
    suite = write_evalsuite(server.url, make_echo_cases(2, failing=1))
    failed = cli("run", suite)
    assert failed.code == 1 and "case-0" in failed.out and "report.html" in failed.out
    assert cli("run", suite, "--exit-zero").code == 0
    assert cli("run", "missing.yaml", "--exit-zero").code == 2
    assert cli("run", suite, "--store", suite, "--exit-zero").code == 3
    server.handler = lambda request: 401
    assert cli("run", suite).code == 3


@pytest.mark.parametrize(
    "arguments",
    [
        ["--pass-threshold", "85"],
        ["--concurrency", "0"],
        ["--max-cost", "nan"],
        ["--api", "Cohere"],
        ["--endpoint", "localhost:80"],
        ["--api-key-env", "NOT_SET"],
        ["--suite", "other"],
        ["--judge", "openai/gpt-4o"],
        ["--unheard-of"],
    ],
    ids=" ".join,
)
def test_bad_flags_exit_2_before_any_call(server, arguments):
    result = cli("run", write_evalsuite(server.url, make_echo_cases(1)), *arguments)
    assert (result.code, server.requests) == (2, []) and "error" in result.err


def test_multiple_suites_get_separate_output_and_the_worst_exit_code(server):
    documents = make_evalsuite_documents(server.url, make_echo_cases(1), name="good")
    documents += make_evalsuite_documents(server.url, make_echo_cases(1, failing=1), name="bad")[2:]
    Path("suites.yaml").write_text(yaml.dump_all(documents))
    result = cli("run", "suites.yaml", "--json", "--output-dir", "out")
    assert result.code == 1 and [line["verdict"] for line in result.lines] == ["passed", "failed"]
    assert Path("out/good/junit.xml").is_file() and Path("out/bad/junit.xml").is_file()
    assert cli("run", "suites.yaml", "--suite", "good").code == 0


def test_validate_shows_the_plan_and_makes_no_call(server):
    cases = [*make_echo_cases(2), {"name": "bare", "input": "?"}]
    result = cli("validate", write_evalsuite(server.url, cases, schedule="@daily"))
    assert (result.code, server.requests) == (0, [])
    assert "assert:contains x 2" in result.out and "@daily" in result.out
    assert "no assertion in bare" in result.err


def test_list_and_show(server):
    suite = write_evalsuite(server.url, make_echo_cases(2, failing=1))
    ids = [evaluate(suite).evaluation for _ in range(3)]
    assert [line["evaluation"] for line in cli("list", "--json").lines] == ids[::-1]
    assert ids[0] not in cli("list", "--limit", 2).out
    assert "case-0" in cli("show", ids[0][-8:]).out
    assert cli("show", "last", "--json").json["evaluation"] == ids[2]
    assert [cli("show", id).code for id in ("nothing", "2", "../format")] == [2, 2, 2]


def test_reports_on_s3(server, bucket, minio):
    suite = write_evalsuite(server.url, make_echo_cases(1))
    results = cli("run", suite, "--store", f"{bucket}/a/", "--json").json["results"]
    name, key = results.removeprefix("s3://").split("/", 1)
    assert minio.create_client().get_object(Bucket=name, Key=key)["Body"].read(4) == b"PAR1"
    missing = cli("run", suite, "--store", "s3://no-such-bucket")
    assert missing.code == 3 and "NoSuchBucket" in missing.err and len(server.requests) == 1


def test_the_python_api_works_inside_a_running_loop(server):
    suite = Path(write_evalsuite(server.url, make_echo_cases(2)))

    async def evaluate_in_running_loop():
        return evaluate(suite, repeat=2), await aevaluate(suite)

    blocking, awaited = asyncio.run(evaluate_in_running_loop())
    assert list(blocking.results["repeat"]) == [1, 2, 1, 2]
    assert awaited.verdict == "passed"


def test_only_failed_reruns_failed_cases_under_a_separate_suite_name(server):
    first = evaluate(write_evalsuite(server.url, make_echo_cases(5, failing=2)))
    server.requests.clear()
    fixed = write_evalsuite(server.url, make_echo_cases(5))
    rerun = cli("run", fixed, "--only-failed", first.evaluation, "--json").json
    assert (rerun["suite"], rerun["verdict"]) == ("smoke-rerun", "passed")
    assert sorted(server.queries) == ["say 0", "say 1"]
    assert cli("run", fixed, "--only-failed", "last").code == 2


def test_project_file_is_the_default_input_and_flags_override_it(server):
    assert "nothing to evaluate" in cli("run").err
    write_evalsuite(server.url, make_echo_cases(2, failing=1))
    entries = [{"files": "suite.yaml", "name": name, "pass_threshold": 1} for name in "ab"]
    Path("eval-pipeline.yaml").write_text(yaml.dump({"suites": entries}))
    assert [line["verdict"] for line in cli("run", "--json").lines] == ["failed", "failed"]
    selected = cli("run", "--suite", "b", "--pass-threshold", 0.5, "--json").json
    assert (selected["suite"], selected["verdict"]) == ("b", "passed")
