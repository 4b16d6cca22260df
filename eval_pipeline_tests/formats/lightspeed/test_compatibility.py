"""Files that Lightspeed accepts also load here, unless a typo could cause a false pass."""

import os

import pytest

from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    get_lightspeed_error,
    load_lightspeed_suite,
    make_conversation,
    make_http_agent,
    make_turn,
)

GEVAL = {"criteria": "It is accurate."}
POOL = {"models": {"a": {"provider": "openai"}, "b": {"provider": "openai", "api_base": "TODO"}}}


def make_system_config(metrics):
    return {"metrics_metadata": {"turn_level": metrics}}


@pytest.mark.parametrize(
    "system",
    [
        {"api": {"enabled": False, "api_base": "${API_BASE}"}},
        {
            "agents": {
                "default": {"agent": "a"},
                "a": make_http_agent(),
                "b": make_http_agent("<your-url>"),
            }
        },
        {"llm_pool": POOL, "judge_panel": {"judges": ["a"]}},
        {"llm_pool": POOL, "judge_panel": {"judges": ["a"], "enabled_metrics": ["custom:x_eval"]}},
        {"storage": [], "storage_old": [], "x-storage": {}},
        {"logging": {"package_overrides": {"httpx": "WARN", "ragas": "notset"}}},
        {"embedding": {"provider": "ollama", "model": "nomic-embed-text"}},
        make_system_config({KEYWORDS: {"name": "Keywords", "owner": "platform"}}),
    ],
    ids=lambda system: "+".join(system),
)
def test_compatible_system_config_loads(system):
    assert load_lightspeed_suite(system).get_metric_ids() == [KEYWORDS]


@pytest.mark.parametrize(
    "fields",
    [
        {"expected_tool_calls": [[{"tool_name": "get", "result_type": "json"}]]},
        {"tool_calls": [[{"tool_name": "", "arguments": {}}]]},
        {"turn_metrics_metadata": {"custom:response_eval": {"threshold": 0.9}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_compatible_turn_loads(fields):
    assert load_lightspeed_suite(
        data=[make_conversation("c", make_turn(**fields))]
    ).get_metric_ids() == [KEYWORDS]


def test_api_base_is_validated_only_if_used():
    data = [
        make_conversation(
            "c", make_turn(turn_metrics=["custom:intent_eval"], expected_intent="greet")
        )
    ]
    error = get_lightspeed_error({"llm_pool": POOL, "judge_panel": {"judges": ["b"]}}, data)
    assert "llm_pool.models.b.api_base" in error and "must be an http" in error


def test_null_variable_keeps_process_value():
    os.environ["REGION"] = "north"
    assert load_lightspeed_suite({"environment": {"REGION": None}}).environment == {}
    assert os.environ["REGION"] == "north"


def test_duplicate_judge_votes_twice():
    panel = load_lightspeed_suite({"llm_pool": POOL, "judge_panel": {"judges": ["a", "a"]}}).panel
    assert [(judge.id, judge.model) for judge in panel.judges] == [("a", "a"), ("a #2", "a")]


def test_tag_similar_to_another_selected_tag_only_warns():
    suite = load_lightspeed_suite(data=[make_conversation(tag="tier1")], tags=["tier1", "tier2"])
    assert "has the tag 'tier2'" in suite.warnings[0]


@pytest.mark.parametrize(
    ("overrides", "suggestion"),
    [
        ({"geval:acuracy": {"threshold": 0.9}}, "geval:accuracy"),
        ({"geval:accuracy": {"rubric": []}}, "rubrics"),
        ({"geval:accuracy": {"evaluation_parameters": []}}, "evaluation_params"),
    ],
)
def test_misspelled_metric_or_option_is_rejected(overrides, suggestion):
    judged = make_turn(turn_metrics=["geval:accuracy"], turn_metrics_metadata=overrides)
    error = get_lightspeed_error(
        make_system_config({"geval:accuracy": GEVAL}), [make_conversation("c", judged)]
    )
    assert f"did you mean {suggestion!r}?" in error


def test_configured_but_unlisted_assertion_is_rejected():
    assertion_options = {"turn_metrics_metadata": {"assert:not_contains": {"values": ["hello"]}}}
    error = get_lightspeed_error(None, [make_conversation("c", make_turn(**assertion_options))])
    assert "assert:not_contains: would not be checked; list it under turn_metrics" in error
    listed = make_turn(turn_metrics=[KEYWORDS, "assert:not_contains"], **assertion_options)
    assert not load_lightspeed_suite(
        data=[make_conversation("c", listed)], metrics=[KEYWORDS]
    ).warnings
