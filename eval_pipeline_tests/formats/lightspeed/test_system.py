import logging
import os
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest

from eval_pipeline.agents import driver
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed import read_panel
from eval_pipeline.model import Agent, Controls, Credential, Endpoint, Judge, Reply
from eval_pipeline.transport.secrets import reveal
from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    get_lightspeed_error,
    load_lightspeed_suite,
    make_conversation,
    make_http_agent,
    make_turn,
)

JUDGED = [
    make_conversation("c", make_turn(turn_metrics=["custom:intent_eval"], expected_intent="greet"))
]
PROPOSAL = {"type": "proposal", "namespace": "ns"}
TWO_MODELS = {"models": {"a": {"provider": "openai"}, "b": {"provider": "openai"}}}


@pytest.fixture(autouse=True)
def no_agent_key(monkeypatch):
    monkeypatch.delenv("API_KEY", raising=False)


@pytest.mark.parametrize(
    "system",
    [
        None,
        "core:\napi:\nagents:\nstorage:",
        {"api": {"enabled": False}},
        {"api": {}, "agents": {"enabled": False, "default": {"repeat": 3}, "a": make_http_agent()}},
    ],
)
def test_run_without_agent_is_offline(system):
    suite = load_lightspeed_suite(system, [make_conversation(agent="a")])
    assert (suite.agents, suite.repeats) == ((Agent("recorded", "recorded"),), 1)
    assert len(list(suite.get_trials())) == 1 and suite.outputs["live"] is False


def test_legacy_api_section_defines_one_agent():
    api = {"provider": "p", "model": "m", "no_tools": True, "api_base": "https://agent.test/"}
    api["extra_request_params"] = {"no_tools": False, "mode": "ask"}
    [agent] = load_lightspeed_suite(
        {"api": api, "environment": {"API_KEY": "from-the-file"}}
    ).agents
    assert agent == Agent(
        "http_api",
        "streaming",
        Endpoint("https://agent.test", "m", 300, 3, credentials=(Credential(env="API_KEY"),)),
        model="m",
        settings={
            "version": "v1",
            "provider": "p",
            "model": "m",
            "request_params": {"no_tools": True, "mode": "ask"},
            "mcp_headers": {},
        },
    )


def test_agent_definition_overrides_applicable_shared_settings():
    shared = {"timeout": 7, "num_retries": 9, "cleanup_openshift_agentic_runs": False}
    agents = {
        "default": {"agent": [" a.1 ", "p", "p", "q"], "agent_config": shared, "repeat": 2},
        "a.1": make_http_agent(timeout=11),
        "agents": {
            "p": PROPOSAL | {"type": "openshift_agentic_run", "agent_ref": "r"},
            "q": PROPOSAL | {"cleanup_proposals": True},
        },
    }
    suite = load_lightspeed_suite({"agents": agents})
    http, agentic_run, proposal = suite.agents
    assert (http.name, http.endpoint.timeout, http.endpoint.retries) == ("a.1", 11, 9)
    assert (agentic_run.driver, agentic_run.endpoint, suite.repeats) == ("agentic_run", None, 2)
    assert agentic_run.settings == {
        "namespace": "ns",
        "auto_approve": True,
        "cleanup": False,
        "timeout": 7,
        "cli_timeout": 30,
        "poll_interval": 2,
        "agent_ref": "r",
    }
    assert proposal.settings["cleanup"] is True


def test_conversation_selects_agents_and_overrides_settings():
    agents = {name: make_http_agent(system_prompt="base") for name in ("extra", "main", "idle")}
    data = [
        make_conversation("plain"),
        make_conversation(
            "flat", agent_config={"extra_request_params": {"n": 1}, "system_prompt": None}
        ),
        make_conversation("keyed", agent_config={"main": {"system_prompt": "own"}}),
        make_conversation(
            "both", agent=["extra", "main"], agent_config={"extra": {"system_prompt": "x"}}
        ),
    ]
    suite = load_lightspeed_suite({"agents": {"default": {"agent": "main"}, **agents}}, data)
    assert [
        (trial.agent, trial.case, agent.system_prompt, agent.settings["request_params"])
        for trial, agent, _ in suite.get_trials()
    ] == [
        ("main", "plain", "base", {}),
        ("main", "flat", None, {"n": 1}),
        ("main", "keyed", "own", {}),
        ("main", "both", "base", {}),
        ("extra", "both", "x", {}),
    ]


def test_unknown_agent_type_uses_custom_driver():
    @driver("parrot")
    async def echo_query(request):
        return Reply(request.turn.query)

    system = "agents:\n  a: {type: parrot, volume: 3, token: squawk-squawk, api_base: 'http://x'}"
    [agent] = load_lightspeed_suite(system).agents
    assert (agent.driver, agent.endpoint.url) == ("parrot", "http://x")
    assert reveal(agent.settings) == {"api_base": "http://x", "volume": 3, "token": "squawk-squawk"}
    assert agent.settings["token"] != "squawk-squawk"


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ("- a", "a system config is a mapping"),
        ({"metric_metadata": {}}, "did you mean 'metrics_metadata'?"),
        ({"eval_pipline": {}}, "did you mean 'eval_pipeline'?"),
        ({"core": {"max_threads": 0}}, "core.max_threads"),
        ({"llm": {"temperature": 3}}, "llm.temperature"),
        ({"llm": {"ssl_cert_file": "gone.pem"}}, "gone.pem does not exist"),
        ({"llm_pool": TWO_MODELS}, "has several models (a, b)"),
        ({"llm_pool": {"defaults": {"parameters": {"n": 2}}}}, "n cannot be set"),
        ({"llm_pool": {"defaults": {"parameters": {"temperature": "hot"}}}}, "from 0 to 2"),
        ({"judge_panel": {"judges": ["a"]}}, "'a' is not in llm_pool"),
        (
            {
                "llm_pool": TWO_MODELS,
                "judge_panel": {"judges": ["a"], "enabled_metrics": ["custom:intent_evl"]},
            },
            "did you mean 'custom:intent_eval'?",
        ),
        ({"quality_score": {"metrics": [KEYWORDS]}}, "is not in metrics_metadata"),
        ({"logging": {"log_format": "%(nothing)s"}}, "logging.log_format"),
        ({"environment": {"A=B": "c"}}, "cannot be set"),
        ({"storage": [{"type": "postgres", "database": "d"}]}, "storage[0].host: is required"),
        ({"output": {"csv_columns": ["scor"]}}, "output.csv_columns[0]"),
        ({"api": {"api_base": "localhost:8080"}}, "must be an http:// or https:// URL"),
        ({"api": {"endpoint_type": "openai"}}, "openai needs a `model`"),
        ({"agents": {"enabled": True}}, "no agent is defined"),
        ({"agents": {"enabld": False}}, "did you mean 'enabled'?"),
        ({"agents": {"a": {"type": "http_apy"}}}, "did you mean 'http_api'?"),
        ({"agents": {"a": {"type": "openai"}}}, "endpoint_type: openai"),
        ({"agents": {"a": {"type": "proposal"}}}, "agents.a.namespace: is required"),
        ({"agents": {"a": make_http_agent(), "b": make_http_agent()}}, "names no agent"),
        ({"agents": {"default": {"agent": "prd"}, "prod": PROPOSAL}}, "did you mean 'prod'?"),
        ({"agents": {"default": {"agent_config": {"timout": 1}}, "a": PROPOSAL}}, "'timeout'?"),
    ],
)
def test_invalid_system_config_is_rejected(system, message):
    error = get_lightspeed_error(system, JUDGED)
    assert message in error and "system.yaml" in error


def test_unknown_sections_and_unneeded_judges_only_warn():
    warnings = load_lightspeed_suite({"team_notes": {}, "llm_pool": TWO_MODELS}).warnings
    assert [warning.split(": ")[1] for warning in warnings] == ["team_notes", "llm_pool"]


def test_single_judge_comes_from_llm_or_pool():
    endpoint = Endpoint("", "gpt-6-luna", 300, has_default_token_limit=True)
    parameters = {"temperature": 0, "max_completion_tokens": 512}
    assert load_lightspeed_suite().panel.judges == (
        Judge("primary", "openai", "gpt-6-luna", endpoint, parameters),
    )
    pool = {"llm_pool": {"models": {"only": {"provider": "Ollama"}}}}
    assert [(j.provider, j.model) for j in load_lightspeed_suite(pool).panel.judges] == [
        ("ollama", "only")
    ]
    assert [
        j.model for j in load_lightspeed_suite(pool | {"llm": {"model": "m"}}).panel.judges
    ] == ["m"]
    assert read_panel(Document("system.yaml", {"core": {}})).judges == ()


def test_panel_inherits_pool_defaults(monkeypatch):
    monkeypatch.setenv("CERTS", str(Path.cwd()))
    Path("ca.pem").touch()
    panel = load_lightspeed_suite("""
        llm_pool:
          defaults: {timeout: 20, num_retries: 1, parameters: {temperature: 0.2, top_p: 0.9}}
          models:
            a: {provider: openai, model: m, api_base: "https://judge.test/v1/", api_key_path: key,
                timeout: 5, ssl_cert_file: $CERTS/ca.pem, parameters: {temperature: null, seed: 1}}
            b: {provider: gemini, ssl_verify: false}
        judge_panel:
          judges: [b, a]
          enabled_metrics: [ragas:context_precision]
          aggregation_strategy: majority_vote
    """).panel
    expected_endpoint = Endpoint(
        "https://judge.test/v1",
        "m",
        5,
        1,
        ca_file=os.path.abspath("ca.pem"),
        credentials=(Credential(file=os.path.abspath("key")),),
    )
    inherited = {"temperature": 0.2, "top_p": 0.9}
    assert panel.judges == (
        Judge("b", "gemini", "b", Endpoint("", "b", 20, 1, verify_tls=False), inherited),
        Judge("a", "openai", "m", expected_endpoint, {"top_p": 0.9, "seed": 1}),
    )
    assert panel.strategy == "majority_vote"
    assert len(panel.get_judges("ragas:context_precision_with_reference")) == 2
    assert len(panel.get_judges("ragas:faithfulness")) == 1


def test_controls_and_prices():
    settings = {"concurrency": 9, "max_cost": 2, "prices": {"m": {"input": 1, "output": 2}}}
    suite = load_lightspeed_suite({"eval_pipeline": settings})
    assert (suite.controls, suite.prices["m"].output) == (Controls(9, Decimal(2)), 2)
    assert (
        load_lightspeed_suite(
            {"eval_pipeline": settings, "core": {"max_threads": 3}}
        ).controls.concurrency
        == 3
    )
    for section in "core", "llm", "embedding":
        controls = load_lightspeed_suite({section: {"cache_enabled": False}}).controls
        assert not controls.reuse_judgements and not controls.keep_judgements
    assert load_lightspeed_suite({"api": {"cache_enabled": False}}).controls.reuse_judgements


def test_environment_and_logging():
    loggers = [logging.getLogger(name) for name in ("eval_pipeline", "httpx", "ragas")]
    levels = {"source_level": "error", "package_overrides": {"httpx": "CRITICAL"}}
    load_lightspeed_suite("environment: {SOME_FLAG: YES, SOME_VERSION: 1.10}")
    assert (os.environ["SOME_FLAG"], os.environ["SOME_VERSION"]) == ("YES", "1.10")
    try:
        load_lightspeed_suite({"logging": levels})
        assert [log.level for log in loggers] == [logging.ERROR, logging.CRITICAL, logging.WARNING]
    finally:
        for log in loggers:
            log.setLevel(logging.NOTSET)


def test_storage_entries_get_defaults():
    server = {"type": "mysql", "database": "d", "host": "h", "user": "u", "password": "pass-word"}
    database, files = reveal(
        load_lightspeed_suite({"storage": [server], "output": {}}).outputs["storage"]
    )
    assert database == server | {"port": 3306, "table_name": "evaluation_results"}
    assert (files["implied"], files["output_dir"], len(files["csv_columns"])) == (
        True,
        "./eval_output",
        29,
    )
    [legacy_entry] = load_lightspeed_suite({"output": {"base_filename": "run"}}).outputs["storage"]
    assert (legacy_entry["type"], legacy_entry["base_filename"], "implied" in legacy_entry) == (
        "file",
        "run",
        False,
    )


def test_serialized_suite_contains_no_secret():
    secret = {"api_key": "hush-hush-hush"}
    system = {
        "llm": {"parameters": secret},
        "llm_pool": {
            "defaults": {"parameters": {"extra_headers": {"Authorization": "hush-hush-hush"}}},
            "models": {"a": {"provider": "openai", "parameters": secret}},
        },
        "judge_panel": {"judges": ["a"]},
        "embedding": {"provider_kwargs": secret},
        "agents": {
            "default": {"agent": "a", "agent_config": {"extra_request_params": secret}},
            "a": make_http_agent(),
            "unused": {"type": "own", **secret},
        },
        "metrics_metadata": {"turn_level": {KEYWORDS: {"notes": secret}}},
        "environment": {"OPENAI_API_KEY": "hush-hush-hush"},
        "storage": [
            {"type": "langfuse", "secret_key": "hush-hush-hush"},
            {"type": "mlflow", "tracking_uri": "https://me:hush-hush-hush@mlflow.test"},
        ],
    }
    secret_turn = make_turn(extra_request_params=secret, proposal_spec=secret)
    extras = {"additional_metadata": secret}
    case = make_conversation(
        "c", secret_turn, agent_config={"extra_request_params": secret}, metadata=extras
    )
    suite = load_lightspeed_suite(system, {"metadata": extras, "conversations": [case]})
    assert b"hush" not in msgspec.json.encode(suite)
    assert reveal(suite.cases[0].turns[0].request_params) == secret
