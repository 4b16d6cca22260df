"""The operator's scoring configuration in the gate, and namespaces with several tenants."""

import os
from pathlib import Path

import pytest
import yaml

from eval_pipeline.cluster.api import PLATFORMS, VERSION
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline_tests.support.cli import cli

JUDGE = {"provider": "openai", "model": "gpt-4o-mini"}


def write_system_config(**sections):
    Path("system.yaml").write_text(yaml.safe_dump({"llm": JUDGE} | sections))
    os.environ["EVAL_PIPELINE_SYSTEM_CONFIG"] = os.path.abspath("system.yaml")


def get_digest():
    return OperatorConfig.from_environment().scoring_digest


@pytest.mark.parametrize(
    ("sections", "is_changed"),
    [
        ({"llm": JUDGE | {"model": "gpt-4o"}}, True),
        ({"llm": JUDGE | {"temperature": 0.5}}, True),
        ({"eval_pipeline": {"max_tokens": 5}}, True),
        ({"eval_pipeline": {"prices": {"m": {"input": 1, "output": 2}}}}, True),
        ({"metrics_metadata": {"turn_level": {"nlp:bleu": {"threshold": 0.1}}}}, True),
        ({"environment": {"OPENAI_BASE_URL": "http://127.0.0.1:1"}}, True),
        ({"llm": JUDGE | {"timeout": 5}}, False),
        ({"eval_pipeline": {"max_cost": "5", "concurrency": 2}}, False),
        ({"logging": {"source_level": "DEBUG"}}, False),
    ],
)
def test_digest_covers_only_settings_that_decide_a_score(sections, is_changed):
    write_system_config()
    original = get_digest()
    write_system_config(**sections)
    assert (get_digest() != original) == is_changed


def test_digest_covers_plugin_source_and_judge_url():
    write_system_config()
    os.environ["EVAL_PIPELINE_PLUGINS"] = "plugin.py"
    digests = set()
    for source, url in ("a = 1", ""), ("a = 2", ""), ("a = 2", "http://127.0.0.1:1"):
        Path("plugin.py").write_text(source)
        os.environ["OPENAI_BASE_URL"] = url
        digests.add(get_digest())
    assert len(digests) == 3


def test_changed_judge_closes_the_gate_until_a_new_pass(location, tenant):
    def deploy_judge(model):
        write_system_config(llm=JUDGE | {"model": model})
        location.load_definitions()
        location.discover_suites()

    tenant.add_suite()
    deploy_judge("first")
    location.evaluate_suite()
    assert cli("gate", tenant.title).code == 0
    deploy_judge("second")
    result = cli("gate", tenant.title)
    assert result.code == 3 and "the operator's judges" in result.out
    assert tenant.get_status()["phase"] == "Provisioning"

    location.run_job()
    deploy_judge("third")  # before that run is published
    location.publish_results()
    assert cli("gate", tenant.title).code == 3
    location.evaluate_suite()
    assert cli("gate", tenant.title).code == 0 and tenant.get_status()["phase"] == "Passed"


def test_multi_tenant_namespace_requires_shared_namespaces(location, tenant, server):
    def get_reason():
        location.discover_suites()
        return tenant.get_condition("EvalRunnable")["reason"]

    tenant.add_suite()
    assert get_reason() == "Untested"
    kind = {"apiVersion": f"{PLATFORMS.group}/{VERSION}", "kind": "Platform"}
    other = f"{tenant.platform}-other"
    tenant.create(PLATFORMS, kind | {"metadata": {"name": other}, "spec": {"tenant": "blue"}})
    assert get_reason() == "Invalid"
    assert "sharedNamespaces" in tenant.get_condition("EvalRunnable")["message"]
    assert not location.run_job().success and not server.requests

    tenant.patch(PLATFORMS, tenant.platform, spec={"tenant": "blue"})
    assert get_reason() == "Untested"
    tenant.patch(PLATFORMS, tenant.platform, spec={"tenant": "red"})
    assert get_reason() == "Invalid"
    os.environ["EVAL_PIPELINE_SHARED_NAMESPACES"] = tenant.namespace
    location.load_definitions()
    assert get_reason() == "Untested"
