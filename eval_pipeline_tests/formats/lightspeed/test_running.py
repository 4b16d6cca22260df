import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from eval_pipeline import evaluate, rescore
from eval_pipeline.cli import lightspeed_eval
from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    build_lightspeed_flags,
    get_result_rows,
    make_conversation,
    make_http_agent,
    make_turn,
    write_lightspeed_files,
    write_script,
)
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.judge import is_judge_request, make_judge_handler

FAILING = {"expected_keywords": [["absent"]]}
VERIFIED = {"turn_metrics": ["script:action_eval"]}
LOG_IDS = "echo $EVAL_PIPELINE_CASE_ID/$EVAL_PIPELINE_CONVERSATION_ID >> log"


def log_event(event):
    with open("log", "a") as log:
        print(event, file=log)


def write_logging_script(event, next_command=""):
    return write_script(f"{event}.sh", f"echo {event} >> log\n{next_command}")


def read_events():
    return Path("log").read_text().split() if Path("log").exists() else []


def handle_query(seen):
    log_event(query := seen.body["query"])
    return 400 if query == "rejected" else {"response": query, "conversation_id": f"after-{query}"}


@pytest.fixture
def live_config(server):
    """A system config for an agent that echoes, and a judge that gives 0.8."""
    server.handler = make_judge_handler(0.8, fallback=handle_query)
    environment = {"OPENAI_API_KEY": "dummy-key", "OPENAI_API_BASE": server.url}
    return {"agents": {"echo": make_http_agent(server.url)}, "environment": environment}


def test_scripts_and_turns_run_in_order(live_config, server):
    turns = [
        make_turn(
            "1", query="one", verify_script=write_logging_script("good", LOG_IDS), **VERIFIED
        ),
        make_turn("2", query="two", turn_metrics=[], verify_script=write_logging_script("unasked")),
        make_turn(
            "3", query="three", verify_script=write_logging_script("bad", "exit 1"), **VERIFIED
        ),
    ]
    scripts = {
        "setup_script": write_logging_script("up"),
        "cleanup_script": write_logging_script("down", "exit 1"),
    }
    idle = make_conversation("idle", make_turn(turn_metrics=[]), **scripts)

    evaluated = evaluate(
        **write_lightspeed_files(live_config, [make_conversation("c", *turns, **scripts), idle])
    )

    assert read_events() == ["up", "one", "good", "c/after-one", "two", "three", "bad", "down"]
    assert get_result_rows(evaluated) == [("c", "1", "PASS"), ("c", "3", "FAIL")]
    ids = [seen.body.get("conversation_id") for seen in server.requests]
    assert ids == [None, "after-one", "after-two"]


def test_failed_setup_skips_agent_and_runs_cleanup(live_config):
    scripts = {
        "setup_script": write_logging_script("up", "exit 3"),
        "cleanup_script": write_logging_script("down"),
    }
    evaluated = evaluate(**write_lightspeed_files(live_config, [make_conversation(**scripts)]))
    assert read_events() == ["up", "down"]
    assert (get_result_rows(evaluated), evaluated.verdict) == (
        [("c", "t", "ERROR")],
        "inconclusive",
    )


def test_offline_run_executes_no_script():
    scripted = make_turn(verify_script=write_logging_script("check"), **VERIFIED)
    unscripted = make_turn("u", **VERIFIED)
    data = [make_conversation("c", scripted, unscripted, setup_script=write_logging_script("up"))]
    assert get_result_rows(evaluate(**write_lightspeed_files(None, data))) == [
        ("c", "t", "SKIPPED"),
        ("c", "u", "SKIPPED"),
    ]
    assert read_events() == []


def make_judged_conversation(*turns, **fields):
    options = {"geval:flow": {"criteria": "It flows.", "evaluation_steps": ["Read it."]}}
    judged = {"conversation_metrics": ["geval:flow"], "conversation_metrics_metadata": options}
    return make_conversation("c", *turns, **judged, **fields)


def test_conversation_with_missing_response_is_not_judged():
    evaluated = evaluate(
        **write_lightspeed_files(
            None,
            [
                make_judged_conversation(
                    make_turn("1"), make_turn("2", response=None, turn_metrics=[])
                )
            ],
        )
    )
    assert get_result_rows(evaluated) == [("c", "1", "PASS"), ("c", None, "ERROR")]


def test_agent_failure_marks_current_and_later_turns_as_error(live_config):
    data = [
        make_judged_conversation(make_turn("1"), make_turn("2", query="rejected"), make_turn("3"))
    ]
    evaluated = evaluate(**write_lightspeed_files(live_config, data))
    assert [status for *_, status in get_result_rows(evaluated)] == [
        "PASS",
        "ERROR",
        "ERROR",
        "ERROR",
    ]
    assert (read_events(), evaluated.verdict) == (["hello", "rejected"], "failed")


@pytest.mark.parametrize(
    ("skip_on_failure", "statuses", "calls"),
    [
        (None, ["FAIL", "PASS", "SKIPPED", "SKIPPED"], 1),
        (False, ["FAIL", "PASS", "PASS", "PASS"], 2),
    ],
)
def test_skip_on_failure(live_config, skip_on_failure, statuses, calls):
    first = make_turn("1", turn_metrics=[KEYWORDS, "assert:answered"], **FAILING)
    data = [make_judged_conversation(first, make_turn("2"), skip_on_failure=skip_on_failure)]
    evaluated = evaluate(
        **write_lightspeed_files(live_config | {"core": {"skip_on_failure": True}}, data)
    )
    assert [status for *_, status in get_result_rows(evaluated)] == statuses
    assert len(read_events()) == calls


def test_live_run_ignores_recorded_response(live_config):
    data = [make_conversation("c", make_turn(query="other"))]
    assert get_result_rows(evaluate(**write_lightspeed_files(live_config, data))) == [
        ("c", "t", "FAIL")
    ]


def test_all_agents_and_repeats_run_and_lowest_score_decides(live_config, server):
    server.handler = lambda seen: {"response": seen.body["model"], "conversation_id": "id"}
    agents = {name: make_http_agent(server.url, model=name) for name in ("hello", "mute")}
    default = {"agent": list(agents), "repeat": 3}
    evaluated = evaluate(**write_lightspeed_files({"agents": {"default": default, **agents}}))
    assert len(server.requests) == 6
    assert evaluated.summary()["agents"] == {"hello": 1, "mute": 0}
    assert (evaluated.verdict, evaluated.score) == ("failed", 0)


def test_repeats_of_a_scripted_conversation_never_overlap(live_config):
    live_config["agents"]["default"] = {"repeat": 3}
    data = [
        make_conversation(
            setup_script=write_logging_script("up"), cleanup_script=write_logging_script("down")
        )
    ]
    assert evaluate(
        **write_lightspeed_files(live_config | {"core": {"max_threads": 8}}, data)
    ).passed
    assert read_events() == ["up", "hello", "down"] * 3


@pytest.mark.parametrize(
    ("kind", "header"), [("openai", "authorization"), ("anthropic", "x-api-key")]
)
def test_chat_agents_are_sent_the_history(server, monkeypatch, kind, header):
    monkeypatch.setenv("CUSTOM_KEY", "a-key-for-this-test")
    api = {"api_base": server.url, "endpoint_type": kind, "model": "m", "api_key_env": "CUSTOM_KEY"}
    assert evaluate(
        **write_lightspeed_files(
            {"api": api}, [make_conversation("c", make_turn("1"), make_turn("2"))]
        )
    ).passed
    assert [len(seen.body["messages"]) for seen in server.requests] == [1, 3]
    assert server.requests[0].headers[header].endswith("a-key-for-this-test")


def test_rescoring_applies_new_metrics_without_the_agent(live_config, server):
    first = evaluate(
        **write_lightspeed_files(live_config, [make_conversation("c", make_turn(**FAILING))])
    )
    judged = make_turn(turn_metrics=["custom:answer_correctness"], expected_response="hi")
    rescored = rescore(
        first.evaluation, **write_lightspeed_files(live_config, [make_conversation("c", judged)])
    )
    assert (first.verdict, rescored.verdict, read_events()) == ("failed", "passed", ["hello"])
    assert rescored.record.get_chunk(0).results[0].score == 0.8


@pytest.mark.parametrize(
    ("core", "options", "calls"),
    [({}, {}, 1), ({"cache_enabled": False}, {}, 2), ({}, {"cache_warmup": True}, 2)],
)
def test_rerun_calls_agent_again_but_reuses_judgements(live_config, server, core, options, calls):
    judged = make_turn(turn_metrics=["custom:answer_correctness"], expected_response="hi")
    files = write_lightspeed_files(live_config | {"core": core}, [make_conversation("c", judged)])
    assert evaluate(**files).passed and evaluate(**files, **options).passed
    assert (len(read_events()), sum(map(is_judge_request, server.requests))) == (2, calls)


def test_missing_judge_key_exits_before_any_call(live_config, server):
    del live_config["environment"]
    judged = make_turn(turn_metrics=["custom:answer_correctness"], expected_response="hi")
    result = cli("run", *build_lightspeed_flags(live_config, [make_conversation("c", judged)]))
    assert (result.code, server.requests) == (2, []) and "OPENAI_API_KEY" in result.err


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_cleanup_runs_on_interrupt(live_config, server, interrupt):
    server.handler = lambda seen: asyncio.sleep(600)
    data = [
        make_conversation(
            setup_script=write_logging_script("up"), cleanup_script=write_logging_script("down")
        )
    ]
    process = start_cli("run", *build_lightspeed_flags(live_config, data))
    try:
        wait_until(lambda: server.requests, "the agent's call")
        process.send_signal(interrupt)
        process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, read_events()) == (3, ["up", "down"])


def test_lightspeed_eval_uses_default_paths_and_exits_zero_on_failure():
    write_lightspeed_files(
        {"core": {}}, [make_conversation("a", make_turn(**FAILING)), make_conversation("b")]
    )
    Path("config").mkdir()
    Path("system.yaml").rename("config/system.yaml")
    Path("data.yaml").rename("config/evaluation_data.yaml")
    command = [sys.executable, "-c", f"from {lightspeed_eval.__name__} import main; main()"]
    result = subprocess.run(command, capture_output=True, text=True)
    *_, counts, reports = result.stdout.splitlines()
    assert (result.returncode, counts) == (0, "Results: 1 PASS, 1 FAIL, 0 ERROR, 0 SKIPPED")
    assert any(Path(reports.removeprefix("Reports: ")).iterdir())


def test_lightspeed_eval_exits_2_on_invalid_input(capsys):
    arguments = build_lightspeed_flags({"core": {}})
    assert lightspeed_eval.run_command([*arguments, "--tag", "none"]) == 2
    assert lightspeed_eval.run_command(["--eval-data", "data.yaml"]) == 2
    assert "config/system.yaml: No such file" in capsys.readouterr().err
    assert lightspeed_eval.run_command([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "passed"
