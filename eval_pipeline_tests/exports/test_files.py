import json
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pandas
import pytest
import yaml

import eval_pipeline
from eval_pipeline.cli import lightspeed_eval
from eval_pipeline.formats.lightspeed.storage import Column
from eval_pipeline.formats.lightspeed.system import Graph
from eval_pipeline_tests.exports.helpers import (
    SQLITE,
    STORED_TEXTS,
    STORED_TEXTS_WITHOUT_NUL,
    find_files_containing,
    find_single_file,
    handle_agent_request,
    make_conversations,
    make_hostile_data,
    make_live_config,
    query_sqlite,
    read_csv,
    read_json,
    run_lightspeed,
)
from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    build_lightspeed_flags,
    make_conversation,
    make_http_agent,
    make_turn,
    write_lightspeed_files,
)
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

ROUGE, JUDGED = "nlp:rouge", "custom:answer_correctness"
TWO_METRICS = {"turn_metrics": [KEYWORDS, ROUGE], "expected_response": "hello"}
SCORED = [
    make_conversation(
        "b",
        make_turn(
            "1", **TWO_METRICS, api_input_tokens=100, api_output_tokens=10, agent_latency=1.0
        ),
        make_turn("2", **TWO_METRICS, response="bye", api_input_tokens=300, agent_latency=3.0),
        tag=["smoke", "core"],
    ),
    make_conversation("a", make_turn(time_to_first_token=0.25), tag="core"),
]
DECLARED = {KEYWORDS: {"description": "d"}, ROUGE: {"threshold": 0.7}, "nlp:bleu": {}}


def list_file_names(directory="eval_output"):
    paths = (str(p.relative_to(directory)) for p in Path(directory).rglob("*") if p.is_file())
    return sorted(re.sub(r"\d{8}_\d{6}", "TS", path) for path in paths)


def test_offline_run_writes_three_files_in_lightspeed_format():
    assert run_lightspeed({"metrics_metadata": {"turn_level": DECLARED}}, SCORED).code == 1
    assert list_file_names() == [
        f"evaluation_TS_{n}" for n in ("detailed.csv", "summary.json", "summary.txt")
    ]

    rows = read_csv(find_single_file("*.csv"))
    assert list(rows[0]) == list(get_args(Column))
    assert [(r["conversation_group_id"], r["turn_id"], r["result"]) for r in rows] == [
        *[("b", "1", "PASS")] * 2,
        *[("b", "2", "FAIL")] * 2,
        ("a", "t", "PASS"),
    ]
    assert (
        rows[0].items()
        >= {
            "tag": '["core", "smoke"]',
            "metric_metadata": '{"description": "d"}',
            "expected_keywords": '[["hello"]]',
            "expected_response": "hello",
            "api_input_tokens": "100",
            "agent_latency": "1.0",
            "threshold": "",
            "tool_calls": "",
        }.items()
    )
    assert float(rows[1]["execution_time"]) == 1 + float(rows[1]["evaluation_latency"])

    summary = read_json("*summary.json")
    stats = summary["summary_stats"]
    assert summary["total_evaluations"] == len(summary["results"]) == 5
    assert list(summary["configuration"]) == ["llm", "embedding", "api"]
    assert summary["results"][0]["tag"] == ["core", "smoke"]
    totals = {"TOTAL": 5, "PASS": 3, "pass_rate": 60, "total_api_input_tokens": 400}
    assert stats["overall"].items() >= (totals | {"total_tokens": 410}).items()
    assert list(stats["by_conversation"]) == ["a", "b"]
    assert [stats["by_tag"][tag]["pass"] for tag in ("core", "smoke")] == [3, 2]
    assert stats["by_metric"][ROUGE]["score_statistics"] == {
        "count": 2,
        "mean": 0.5,
        "median": 0.5,
        "min": 0,
        "max": 1,
        "std": pytest.approx(0.5**0.5),
        "confidence_interval": {"low": 0, "mean": 0.5, "high": 1, "confidence_level": 95},
    }
    assert stats["agent_latency_stats"]["p95"] == pytest.approx(2.9)
    assert stats["streaming_performance"]["streaming_duration"] == {"count": 0}
    assert "Pass: 3 (60.0%)\nFail: 2 (40.0%)" in find_single_file("*.txt").read_text()


def test_quality_score_weights_metrics_by_count():
    quality = {"metrics": [KEYWORDS, ROUGE, "nlp:bleu"]}
    run_lightspeed({"metrics_metadata": {"turn_level": DECLARED}, "quality_score": quality}, SCORED)
    report = read_json("*quality_report.json")
    assert report["quality_score"] == pytest.approx(3 / 5)
    assert report["quality_metrics"][ROUGE] == {"mean": 0.5, "count": 2, "weight": 0.4}
    assert report["agent_token_stats"]["input"] == {"50%": 200, "95%": 290, "99%": 298}
    assert ["nlp:bleu" in warning for warning in report["warnings"]] == [True]


def test_compare_reads_two_summaries():
    run_lightspeed(None, [make_conversation(str(n)) for n in range(20)], "--output-dir", "before")
    worse = [make_conversation(str(n), make_turn(response="bye")) for n in range(20)]
    run_lightspeed(None, worse, "--output-dir", "after")
    compared = cli(
        "compare",
        *(find_single_file("*summary.json", directory) for directory in ("before", "after")),
    )
    assert compared.code == 1 and "worse" in compared.out


def test_files_contain_votes_and_conversation_rows_but_no_secrets(server):
    secret = "sk-judge-0123456789"
    server.handler = make_judge_handler(0.8, fallback=handle_agent_request)
    model = {"provider": "openai", "model": "m", "api_base": f"{server.url}/v1"}
    conversation_metric = "geval:polite"
    sections = ["llm_pool", "quality_score", "agents", "storage", "no_such"]
    system = make_live_config(
        server,
        {"type": "file", "summary_config_sections": sections},
        llm_pool={"models": {"one": model, "two": model | {"parameters": {"x_token": secret}}}},
        judge_panel={"judges": ["one", "two"]},
        environment={"OPENAI_API_KEY": secret},
    )
    system["agents"]["main"]["extra_request_params"] = {"api_key": secret}
    judged = {"turn_metrics": [JUDGED], "expected_response": ["x", "y"]}
    data = make_conversation(
        "c",
        make_turn("1", **judged, extra_request_params={"password": secret}),
        make_turn("2", turn_metrics_metadata={KEYWORDS: {"notes": {"service_token": secret}}}),
        conversation_metrics=[conversation_metric],
        conversation_metrics_metadata={
            conversation_metric: {"criteria": "Polite", "evaluation_steps": ["Read"]}
        },
    )
    cli_result = run_lightspeed(system, [data])
    assert cli_result.code == 0, cli_result
    first, _, last = read_csv(find_single_file("*.csv"))
    votes = json.loads(first["judge_scores"])
    assert [(v["judge_id"], v["judge_input_tokens"]) for v in votes] == [("one", 100), ("two", 100)]
    assert (first["judge_llm_input_tokens"], first["expected_response"]) == ("200", '["x", "y"]')
    assert (last["turn_id"], last["query"], last["api_input_tokens"]) == ("", "", "200")
    summary = read_json("*summary.json")
    assert summary["results"][0]["judge_scores"] == votes
    assert summary["configuration"]["quality_score"] is None
    assert not find_files_containing(secret)
    assert not [path for path in find_files_containing("$secret") if "eval_output" in path.parts]


def test_each_run_has_a_directory_and_single_run_is_copied_to_root(agent):
    run_files = ["data_amended_TS.yaml", "evaluation_TS_detailed.csv"]
    system = make_live_config(agent, {"type": "file", "enabled_outputs": ["csv"]})
    run_lightspeed(system, None)
    assert list_file_names() == sorted(
        [*run_files, *(f"eval_TS/main/run_1/{name}" for name in run_files)]
    )

    system["agents"] |= {"../up": make_http_agent(agent.url)}
    system["agents"]["default"] = {"agent": ["main", "../up"], "repeat": 2}
    run_lightspeed(system | {"storage": [{**system["storage"][0], "output_dir": "many"}]}, None)
    directories = [f"eval_TS/{name}/run_{n}" for name in ("%2E.%2Fup", "main") for n in (1, 2)]
    assert list_file_names("many") == [
        f"{directory}/{name}" for directory in directories for name in run_files
    ]


def test_output_dir_overrides_entries_without_overwriting_files(capsys):
    entry = {"type": "file", "output_dir": "unused", "enabled_outputs": ["csv"]}
    system = {"storage": [entry | {"csv_columns": ["result"]}, entry | {"base_filename": "all"}]}
    for response in ("hello", "bye", "hello again"):  # identical content would reuse a file
        arguments = build_lightspeed_flags(
            system, [make_conversation("c", make_turn(response=response))]
        )
        assert lightspeed_eval.run_command([*arguments, "--output-dir", "out"]) == 0
    assert not Path("unused").exists() and len(list(Path("out").glob("all_*.csv"))) == 3
    results = {path.read_bytes() for path in Path("out").glob("evaluation_*.csv")}
    assert results == {b"result\r\nPASS\r\n", b"result\r\nFAIL\r\n"}
    lightspeed_eval.run_command(arguments)
    assert capsys.readouterr().out.endswith("Reports: unused\n")


def test_repeated_export_writes_no_duplicates(agent):
    run_lightspeed(make_live_config(agent), make_conversations("hello", "bye"))
    before = list_file_names()
    assert cli("export", "last").code == 0
    assert cli("export", "last", "--output-dir", "elsewhere").code == 0
    assert list_file_names() == list_file_names("elsewhere") == before


def test_unwritable_directory_does_not_affect_other_exports(caplog):
    Path("taken").touch()
    storage = [{"type": "file", "output_dir": "taken"}, {"type": "file"}, SQLITE]
    assert run_lightspeed({"storage": storage}, None, "--exit-zero").code == 3
    assert "the export to file taken failed" in caplog.text
    assert len(read_csv(find_single_file("*.csv"))) == len(query_sqlite()) == 1


def test_open_circuit_produces_error_rows(agent):
    agent.handler = lambda request: 401
    assert (
        run_lightspeed(
            make_live_config(agent), make_conversations(*["hello"] * 40), "--concurrency", 1
        ).code
        == 3
    )
    assert len(agent.requests) < 40
    assert [row["result"] for row in read_csv(find_single_file("*.csv"))] == ["ERROR"] * 40


def test_interrupted_run_writes_files(server, gate):
    arguments = build_lightspeed_flags(
        make_live_config(server), make_conversations("hello", "hello later")
    )
    with start_cli("run", *arguments, "--concurrency", 1) as process:
        wait_until(lambda: len(server.requests) == 2)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert [row["result"] for row in read_csv(find_single_file("*.csv"))] == ["PASS", "ERROR"]


def test_hostile_replies_are_escaped(agent):
    assert run_lightspeed(make_live_config(agent), make_hostile_data()).code == 0
    expected = [f"'{text}" if text[0] == "=" else text for text in STORED_TEXTS_WITHOUT_NUL]
    assert [row["response"] for row in read_csv(find_single_file("*.csv"))] == expected
    assert list(pandas.read_csv(find_single_file("*.csv"))["response"]) == expected
    amended = yaml.safe_load(find_single_file("*amended*").read_bytes())
    assert [item["turns"][0]["response"] for item in amended] == STORED_TEXTS


def test_forbidden_strings_are_masked_everywhere(agent):
    forbidding = {"assert:not_contains": {"values": ["AKIA"]}}
    leak = make_turn(
        query="AKIA123", turn_metrics=list(forbidding), turn_metrics_metadata=forbidding
    )
    assert run_lightspeed(make_live_config(agent, SQLITE), [make_conversation("c", leak)]).code == 1
    assert {path.parts[0] for path in find_files_containing("AKIA")} == {".eval-pipeline"}
    assert cli("run", "--eval-data", find_single_file("*amended*")).code == 1


@pytest.mark.parametrize("name", ["data.yaml", "data.json"])
def test_amended_dataset_reproduces_live_results_offline(agent, name):
    calls = [[[{"tool_name": "get", "arguments": {"n": 3, "v": "1.10", "on": "no"}}]], []]
    tools, mrr = "custom:tool_eval", "nlp:mrr"
    declared = {KEYWORDS: {"default": True}, ROUGE: {"threshold": 0.1}, tools: {}, mrr: {}}
    partial_match = {"turn_metrics": [ROUGE], "expected_response": "hello there"}
    retrieval = {"turn_metrics": [mrr], "contexts": ["doc"], "expected_contexts": ["doc"]}
    conversations = [
        make_conversation(
            "007", make_turn("no", turn_metrics=None), tag="x", metadata={"topic": "t"}
        ),
        make_conversation("tools", make_turn(turn_metrics=[tools], expected_tool_calls=calls)),
        make_conversation("usual", make_turn(**partial_match)),
        make_conversation(
            "strict", make_turn(**partial_match, turn_metrics_metadata={ROUGE: {"threshold": 0.9}})
        ),
        make_conversation("retrieval", make_turn(**retrieval)),
        make_conversation("failed", make_turn(query="refused")),
        make_conversation("unscored", make_turn(turn_metrics=[])),
    ]
    data = {"metadata": {"description": "d"}, "conversations": conversations}
    Path(name).write_text(json.dumps(data))

    def run_and_read_results(data, directory, **system):
        write_lightspeed_files({"metrics_metadata": {"turn_level": declared}, **system}, data=[])
        arguments = "--system-config", "system.yaml", "--eval-data", data, "--output-dir", directory
        assert (cli_result := cli("run", *arguments)).code != 2, cli_result.err
        return [row["result"] for row in read_csv(find_single_file("*.csv", directory))]

    Path(f"my-{name}").write_text(Path(name).read_text())
    first = run_and_read_results(f"my-{name}", "live", **make_live_config(agent))
    assert first == ["PASS", "PASS", "PASS", "FAIL", "ERROR", "ERROR"]
    amended = find_single_file(f"my-data_amended_*{Path(name).suffix}", "live")
    assert run_and_read_results(amended, "offline") == first
    written = yaml.safe_load(amended.read_text())
    assert written["metadata"]["description"] == "d"
    ids = [item["conversation_group_id"] for item in conversations]
    assert [item["conversation_group_id"] for item in written["conversations"]] == ids
    declared[ROUGE] = {"threshold": 0.95}
    assert run_and_read_results(amended, "stricter")[2] == "FAIL"


def test_amended_dataset_keeps_agent_config_without_secrets(agent):
    secret = "sk-of-one-conversation"
    config = {"model": "large", "timeout": 9, "extra_request_params": {"api_key": secret}}
    run_lightspeed(
        make_live_config(agent),
        [make_conversation("own", agent_config=config), make_conversation("usual")],
    )
    configured, default = yaml.safe_load(find_single_file("*amended*").read_bytes())
    expected = config | {"extra_request_params": {"api_key": "[credential removed]"}}
    assert (configured["agent_config"], default["agent_config"]) == (expected, None)
    assert not find_files_containing(secret)
    assert cli("run", "--eval-data", find_single_file("*amended*")).code == 0


def test_graphs_have_configured_size(caplog):
    settings = {"enabled_graphs": list(get_args(Graph)), "figsize": [8, 5], "dpi": 50}
    run_lightspeed({"visualization": settings}, [*SCORED, make_conversation("$\\nope{$ 日本 \x01")])
    for graph in get_args(Graph):
        image = find_single_file(f"graphs/evaluation_*_{graph}.png").read_bytes()
        assert struct.unpack(">II", image[16:24]) == (400, 250)
    run_lightspeed({"visualization": settings}, None, "--output-dir", "one")
    assert len(list_file_names("one/graphs")) == 3 and not caplog.text


def test_default_export_imports_no_heavy_library():
    heavy = "{'matplotlib', 'sqlalchemy', 'mlflow', 'langfuse', 'scipy'}"
    code = "import sys; from eval_pipeline.cli.main import run_command; run_command(sys.argv[1:])"
    command = [sys.executable, "-c", f"{code}; assert not {heavy} & set(sys.modules)"]
    subprocess.run([*command, "run", *build_lightspeed_flags()], check=True, capture_output=True)
    assert find_single_file("*.csv")


def test_python_api_writes_only_configured_files():
    assert (
        eval_pipeline.evaluate(**write_lightspeed_files({"storage": [SQLITE]})).export_failures
        == []
    )
    assert len(query_sqlite()) == 1 and not Path("eval_output").exists()
    Path("taken").touch()
    storage = [{"type": "file"}, {"type": "file", "output_dir": "taken"}]
    evaluated = eval_pipeline.evaluate(**write_lightspeed_files({"storage": storage}))
    assert evaluated.passed and len(evaluated.export_failures) == 1 and find_single_file("*.csv")


def test_evalsuites_and_tables_use_system_config_storage(server):
    write_lightspeed_files({"storage": [SQLITE]})
    Path("cases.csv").write_text("input,response,must contain\nhi,hello,hello\n")
    for source in (write_evalsuite(server.url, make_echo_cases(2)), "cases.csv"):
        assert (cli_result := cli("run", source, "--system-config", "system.yaml")).code == 0, (
            cli_result
        )
    joined = "select suite from evaluation_results join evaluation_results_runs using (run_id)"
    assert sorted(row["suite"] for row in query_sqlite(joined)) == [
        "cases-recorded",
        "smoke",
        "smoke",
    ]
    assert not Path("eval_output").exists()


def test_stored_evaluation_can_be_exported_as_files(server):
    cli("run", write_evalsuite(server.url, make_echo_cases(2, failing=1)))
    assert "nowhere to be exported" in cli("export", "last").err
    assert cli("export", "last", "--output-dir", "out").code == 0
    assert [row["result"] for row in read_csv(find_single_file("*.csv", "out"))] == ["FAIL", "PASS"]
