"""Usage errors and misbehaving user code must not produce a pass or exit code 0."""

import asyncio
import json
import os
from pathlib import Path

import pytest
from aiohttp import web

from eval_pipeline import evaluate, rescore
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.server import make_openai_reply
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


def test_manifests_with_the_same_name_resolve_per_suite(server):
    for team, failing in (("a", 1), ("b", 0)):
        Path(team).mkdir()
        Path(team, "cases.json").write_text(json.dumps(make_echo_cases(1, failing)))
        _, _, suite = Path(
            write_evalsuite(server.url, [], name=team, casesFromManifest="cases.json")
        ).read_text().split("---\n")  # fmt: skip
        Path(team, "suite.yaml").write_text(suite)
    flags = "--endpoint", server.url, "--api", "OpenAI", "--route", "main", "--json"
    result = cli("run", "a/suite.yaml", "a/cases.json", "b/suite.yaml", "b/cases.json", *flags)
    assert [line["verdict"] for line in result.lines] == ["failed", "passed"]
    assert cli("run", "b/cases.json", "--manifest", "a/cases.json", *flags).code == 2
    Path("more.yaml").write_text("- {name: a, input: b}")
    assert cli("run", "b/suite.yaml", "more.yaml", *flags).code == 2


@pytest.mark.parametrize("flag", ["--endpoint", "--manifest", "--route", "--system-config"])
def test_empty_flag_exits_2_instead_of_using_the_file_value(server, flag):
    result = cli("run", write_evalsuite(server.url, make_echo_cases(1)), flag, "")
    assert (result.code, server.requests) == (2, []) and f"{flag} is empty" in result.err


def test_resuming_without_files_neither_repeats_a_pass_nor_ignores_flags(server):
    id = evaluate(write_evalsuite(server.url, make_echo_cases(1))).evaluation
    assert cli("run", "--resume", "last").code == 2
    assert "also give the file" in cli("run", "--resume", id, "--endpoint", server.url).err


def test_rescoring_an_offline_table_reads_its_current_responses():
    Path("a.csv").write_text("input,expected,response\nCapital?,Paris,Paris\n")
    first = evaluate("a.csv")
    Path("a.csv").write_text("input,expected,response\nCapital?,Paris,Rome\n")
    assert first and rescore(first.evaluation, "a.csv").verdict == "failed"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import sys; sys.exit(0)", 2),
        ("import os; os._exit(0)", 3),
        ("import threading; threading.Timer(9999, print).start()", 1),
        ("import atexit, os; atexit.register(os._exit, 0); os.system('echo noise')", 1),
    ],
)
def test_plugin_cannot_change_the_exit_code_or_standard_output(server, code, expected):
    Path("plugin.py").write_text(code)
    suite = write_evalsuite(server.url, make_echo_cases(1, failing=1))
    with start_cli("run", suite, "--plugin", "plugin.py", "--json") as process:
        out, _ = process.communicate()
    assert process.returncode == expected and "noise" not in out


def test_killed_run_leaves_no_earlier_pass_in_the_output_directory(server):
    suite = write_evalsuite(server.url, make_echo_cases(1))
    assert cli("run", suite, "--output-dir", "out").code == 0
    server.handler = lambda request: asyncio.sleep(120)
    with start_cli("run", suite, "--output-dir", "out") as process:
        wait_until(lambda: len(server.requests) == 2)
        process.kill()
    assert sorted(os.listdir("out")) == [".eval-pipeline-reports.json", "score.json"]
    assert json.loads(Path("out/score.json").read_text())["passed"] is False


def test_unusable_output_directory_exits_2_before_any_call(server):
    suite = write_evalsuite(server.url, make_echo_cases(1))
    assert (cli("run", suite, "--output-dir", suite).code, server.requests) == (2, [])


def test_json_escaped_key_in_a_reply_is_redacted(server):
    os.environ["EVAL_PIPELINE_API_KEY"] = "abcd/efgh1234ijkl"
    echoed = json.dumps(make_openai_reply("abcd/efgh1234ijkl")).replace("/", "\\/")
    server.handler = lambda request: web.Response(text=echoed)
    assert (
        "efgh" not in evaluate(write_evalsuite(server.url, make_echo_cases(1))).results.response[0]
    )
