import json
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed import attach_tenant_dataset, list_tenant_metrics
from eval_pipeline.model import InputError, Suite
from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    dump_yaml,
    make_conversation,
    make_http_agent,
    make_turn,
)
from eval_pipeline_tests.support.judge import is_judge_request, make_judge_handler
from eval_pipeline_tests.support.suites import write_evalsuite

DECLARED_METRICS = {
    KEYWORDS: {},
    "geval:tone": {"criteria": "Polite.", "threshold": 0.7, "default": True},
    "script:action_eval": {},
    "nlp:mrr": {},
}
SYSTEM = {"llm": {}, "metrics_metadata": {"turn_level": DECLARED_METRICS}}


def make_tenant_turn(id="t", **fields):
    return make_turn(id, **{"response": None} | fields)


def load_manifest(data, system=SYSTEM):
    documents = Document("manifest.json", data), system and Document("system.yaml", system)
    return attach_tenant_dataset(Suite("s", (), ()), *documents)


def get_manifest_error(data, system=SYSTEM):
    with pytest.raises(InputError) as raised:
        load_manifest(data, system)
    return str(raised.value)


def test_operator_panel_scores_fleet_agent(server):
    server.handler = make_judge_handler(0.8, fallback=lambda seen: seen.query)
    models = {id: {"provider": "openai", "api_base": server.url} for id in "ab"}
    system = {
        "llm_pool": {"models": models},
        "judge_panel": {"judges": ["a", "b"]},
        "metrics_metadata": SYSTEM["metrics_metadata"],
        "environment": {"OPENAI_API_KEY": "dummy-key"},
        "agents": {"other": make_http_agent()},
    }
    Path("system.yaml").write_text(dump_yaml(system))
    data = [
        make_conversation(
            "c", make_tenant_turn("1"), make_tenant_turn("2", query="bye", turn_metrics=None)
        )
    ]
    Path("cases.json").write_text(json.dumps({"conversations": data}))
    suite = write_evalsuite(server.url, [], casesFromManifest="cases.json")

    evaluated = evaluate(suite, system_config="system.yaml")

    assert evaluated.passed
    rule, judged = evaluated.record.get_chunk(0).results
    assert (rule.metric, judged.threshold, len(judged.judgements)) == (KEYWORDS, 0.7, 2)
    last = [seen for seen in server.requests if not is_judge_request(seen)][-1]
    assert [m["content"] for m in last.body["messages"]] == ["Be helpful.", "hello", "hello", "bye"]


@pytest.mark.parametrize(
    "fields",
    [
        {"setup_script": "up.sh"},
        {"cleanup_script": "down.sh", "skip": True},
        {"agent": "other"},
        {"agent_config": {"api_base": "http://elsewhere.test"}},
    ],
)
def test_conversation_cannot_set_scripts_or_agents(fields):
    key = next(iter(fields))
    assert f"{key}: is not allowed" in get_manifest_error(
        [make_conversation("c", make_tenant_turn(), **fields)]
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"verify_script": "check.sh"},
        {"extra_request_params": {"model": "expensive"}},
        {"attachments": ["a"]},
        {"proposal_spec": {"request": "r"}},
        {"openshift_agentic_run_spec": {"request": "r"}},
        {"response": "hello"},
        {"tool_calls": [[{"tool_name": "get"}]]},
        {"proposal_status": {"phase": "Completed"}},
        {"conversation_id": "someone-elses"},
        {"agent_latency": 0.1},
    ],
)
def test_turn_cannot_set_request_parameters_or_recorded_output(fields):
    [key] = fields
    assert f"{key}: is not allowed" in get_manifest_error(
        [make_conversation("c", make_tenant_turn(**fields))]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"embedding_model": "/etc/model"},
        {"path": "a file"},
        {"rubrics": [{"expected_outcome": {"$secret": "system.yaml: llm.api_key"}}]},
    ],
)
def test_only_plain_options_may_be_set(options):
    overrides = {"geval:tone": options}
    assert "not an option" in get_manifest_error(
        [make_conversation("c", make_tenant_turn(turn_metrics_metadata=overrides))]
    )
    data = [make_conversation("c", make_tenant_turn(), conversation_metrics_metadata=overrides)]
    assert "not an option" in get_manifest_error(data)


def test_only_declared_supported_metrics_are_allowed():
    allowed_ids = list_tenant_metrics(Document("system.yaml", SYSTEM))
    assert [id for id in allowed_ids if not id.startswith("assert:")] == [KEYWORDS, "geval:tone"]
    for id in "script:action_eval", "nlp:mrr", "nlp:rouge", "geval:own":
        assert f"cannot use {id}" in get_manifest_error(
            [make_conversation("c", make_tenant_turn(turn_metrics=[id]))]
        )
    scripted = {"metrics_metadata": {"turn_level": {"script:action_eval": {"default": True}}}}
    assert "not available" in get_manifest_error(
        [make_conversation("c", make_tenant_turn(turn_metrics=None))], scripted
    )


def test_inherited_options_over_size_limit_are_rejected():
    shared = {"geval:tone": {"criteria": "x" * 2**20}}
    turns = [make_tenant_turn(str(n), turn_metrics=None) for n in range(65)]
    assert "64 MiB" in get_manifest_error(
        [make_conversation("c", *turns, conversation_metrics_metadata=shared)]
    )


def test_judged_metrics_require_configured_judge():
    assert {"assert:contains", KEYWORDS, "nlp:rouge"} <= set(list_tenant_metrics(None))
    assert "custom:answer_correctness" not in list_tenant_metrics(None)
    assert "custom:answer_correctness" in list_tenant_metrics(Document("system.yaml", {"llm": {}}))
    assert load_manifest([make_conversation("c", make_tenant_turn())], None).panel.judges == ()


def test_invalid_conversation_rejects_manifest_despite_lenient_config():
    data = [
        make_conversation("a", make_tenant_turn()),
        make_conversation("b", make_tenant_turn(expected_keywords=None)),
    ]
    lenient = {"core": {"fail_on_invalid_data": False}}
    assert "needs expected_keywords" in get_manifest_error(data, lenient)
