"""Translating a cluster's EvalSuite, and the limits on what a tenant's suite can access."""

import os
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import InputError
from eval_pipeline.cluster import bucket
from eval_pipeline.cluster.api import (
    FLEETS,
    GATEWAYS,
    PLATFORMS,
    ClusterError,
    KubernetesApi,
    ResourceKind,
)
from eval_pipeline.cluster.discovery import ClusterSnapshot
from eval_pipeline.cluster.resolution import Candidate, PendingError, resolve_suite
from eval_pipeline.cluster.settings import DEFAULT_GATEWAY_PATTERN, OperatorConfig
from eval_pipeline.cluster.target import Target
from eval_pipeline.cluster.url_allow_list import is_url_allowed
from eval_pipeline_tests.cluster.tenants import Tenant
from eval_pipeline_tests.support.suites import make_echo_cases


def resolve_tenant_suite(tenant, candidate=None):
    target = Target.read(KubernetesApi(), tenant.namespace, "smoke")
    return resolve_suite(target, OperatorConfig.from_environment(), candidate)


def get_validation_error(tenant, candidate=None):
    with pytest.raises(InputError) as raised:
        resolve_tenant_suite(tenant, candidate)
    assert not isinstance(raised.value, PendingError)
    return str(raised.value)


def make_agent(name="helper", route="main", **fields):
    return {
        "name": name,
        "systemPrompt": "Be helpful.",
        "modelRoute": route,
        "image": "agent:1",
        **fields,
    }


PENDING_CAUSES = {
    "no Platform": lambda t: t.delete(PLATFORMS, t.platform),
    "no AgentFleet": lambda t: t.delete(FLEETS, "fleet"),
    "no ModelGateway": lambda t: t.delete(GATEWAYS, "gateway"),
    "is Suspended": lambda t: t.patch(PLATFORMS, t.platform, status={"phase": "Suspended"}),
    "is ScaledToZero": lambda t: t.patch(FLEETS, "fleet", status={"phase": "ScaledToZero"}),
    "no route yet": lambda t: t.patch(GATEWAYS, "gateway", status={"routes": []}),
    "latest change": lambda t: t.patch(GATEWAYS, "gateway", status={"observedGeneration": 1}),
    "no reports bucket": lambda t: os.environ.pop("EVAL_PIPELINE_REPORTS_BUCKET"),
    "being deleted": lambda t: (
        t.patch(PLATFORMS, t.platform, metadata={"finalizers": ["example.com/keep"]}),
        t.delete(PLATFORMS, t.platform),
    ),
}


@pytest.mark.parametrize("cause", PENDING_CAUSES)
def test_missing_or_unready_dependency_is_pending(code_server_environment, tenant, cause):
    tenant.add_suite()
    PENDING_CAUSES[cause](tenant)
    with pytest.raises(PendingError, match=cause):
        resolve_tenant_suite(tenant)


def test_second_gateway_and_unserved_route_are_rejected(code_server_environment, tenant):
    tenant.add_suite()
    tenant.patch(FLEETS, "fleet", spec={"agents": [make_agent(route="other")]})
    assert "serves no route 'other'" in get_validation_error(tenant)
    tenant.create(GATEWAYS, tenant.get(GATEWAYS, "gateway") | {"metadata": {"name": "second"}})
    assert "another ModelGateway" in get_validation_error(tenant)


def test_platforms_with_the_same_name_are_both_rejected(
    code_server_environment, kube, server, tenant
):
    other_tenant = Tenant(kube, server.url, platform=tenant.platform)
    tenant.put_manifest(make_echo_cases(1))
    for owner in tenant, other_tenant:
        owner.add_suite(casesFromManifest="cases.json")
        assert "another namespace also has a Platform" in get_validation_error(owner)
    assert tenant.namespace + "/" not in get_validation_error(other_tenant)


def test_a_suite_cannot_use_the_platform_of_another_namespace(
    code_server_environment, kube, server, tenant
):
    tenant.put_manifest(make_echo_cases(1))
    other = Tenant(kube, server.url, platform=tenant.platform)
    other.delete(PLATFORMS, tenant.platform)
    other.add_suite(casesFromManifest="cases.json")
    with pytest.raises(PendingError, match="no Platform"):
        resolve_tenant_suite(other)


@pytest.mark.parametrize(
    "name", ["../other/manifests/a.json", "s3://b/a.json", "/a.json", "a.json\n"]
)
def test_manifest_name_must_be_a_bare_file_name(code_server_environment, tenant, name):
    tenant.add_suite(casesFromManifest=name)
    assert "must be a bare file name" in get_validation_error(tenant)


@pytest.mark.parametrize(
    "forbidden_fields",
    [
        {"setup_script": "setup.sh"},
        {"agent_config": {"api_base": "http://127.0.0.1:9"}},
        {"turns": [{"turn_id": "1", "query": "q", "verify_script": "../verify.sh"}]},
    ],
)
def test_manifest_rejects_scripts_and_urls(code_server_environment, tenant, forbidden_fields):
    turn = {
        "turn_id": "1",
        "query": "q",
        "expected_keywords": [["q"]],
        "turn_metrics": ["custom:keywords_eval"],
    }
    conversation = {"conversation_group_id": "c", "turns": [turn]}
    tenant.add_suite(casesFromManifest="cases.json")
    tenant.put_manifest([conversation])
    assert resolve_tenant_suite(tenant)[0].get_metric_ids() == ["custom:keywords_eval"]
    tenant.put_manifest([conversation | forbidden_fields])
    assert "not allowed in a manifest" in get_validation_error(tenant)


def test_missing_or_oversized_manifest_is_an_input_error(
    code_server_environment, tenant, monkeypatch
):
    tenant.add_suite(casesFromManifest="cases.json")
    assert f"{tenant.platform}/manifests/cases.json is missing" in get_validation_error(tenant)
    tenant.put_manifest(make_echo_cases(1))
    monkeypatch.setattr(bucket, "MAX_MANIFEST_BYTES", 10)
    assert "larger than the limit" in get_validation_error(tenant)


def test_only_allowed_urls_are_called_and_without_the_operators_key(
    code_server_environment, tenant
):
    tenant.add_suite()
    os.environ["EVAL_PIPELINE_API_KEY"] = "the-operators-own-key"
    assert resolve_tenant_suite(tenant)[0].agents[0].endpoint.credentials == ()
    assert "candidates that the operator allows: none" in get_validation_error(
        tenant, Candidate("http://127.0.0.1:9")
    )
    del os.environ["EVAL_PIPELINE_GATEWAYS"]
    assert "not among the gateways" in get_validation_error(tenant)


GATEWAY = "http://shop-gateway.tenants-shop.svc.cluster.local:8080"


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        (f"{GATEWAY}/anthropic", True),
        (f"{GATEWAY}/v1/", True),
        ("http://a-canary.tenants-shop.svc:80", True),
        (GATEWAY.replace("shop", "bank"), False),
        (f"{GATEWAY}0", False),
        (f"{GATEWAY}@example.com", False),
        (f"{GATEWAY}/../x", False),
        (f"{GATEWAY}/v1?x", False),
        (f"{GATEWAY}\n", False),
        ("http://a.b-canary.tenants-shop.svc:80", False),
        ("http://example.com/-canary.tenants-shop.svc:80", False),
    ],
)
def test_url_patterns(url, allowed):
    patterns = DEFAULT_GATEWAY_PATTERN, "http://*-canary.tenants-{platform}.svc:*"
    assert is_url_allowed(url, patterns, "ns", "shop") == allowed


_LABELS = st.text("a0-", min_size=1, max_size=8)
_PATHS = st.lists(_LABELS.map("/{}".format), max_size=2).map("".join)


@given(_LABELS, st.integers(1, 9999), _PATHS)
def test_no_inserted_delimiter_changes_the_domain_of_an_allowed_url(label, port, path):
    patterns, url = ["http://*.{platform}.svc:*"], f"http://{label}.shop.svc:{port}{path}"
    assert is_url_allowed(url, patterns, "ns", "shop")
    variants = [
        url[:index] + delimiter + url[index:]
        for index in range(len(url) + 1)
        for delimiter in ["", *"./:@#?\\%", "@other.test", ".other.test"]
    ]
    domains = {
        urlsplit(variant).hostname.partition(".")[2]
        for variant in variants
        if is_url_allowed(variant, patterns, "ns", "shop")
    }
    assert domains == {"shop.svc"}


def test_suites_with_linked_routes_share_a_route_group(code_server_environment, tenant):
    fleet = tenant.get(FLEETS, "fleet")
    for name, routes in {"a": "x", "b": "xy", "c": "y", "d": "z"}.items():
        spec = fleet["spec"] | {"agents": [make_agent(route, route) for route in routes]}
        tenant.create(FLEETS, fleet | {"metadata": {"name": name}, "spec": spec})
        tenant.add_suite(name=name, agentFleetRef={"name": name})
    snapshot = ClusterSnapshot(KubernetesApi(), OperatorConfig.from_environment().variables)
    a, b, c, d = (snapshot.compute_route_group(target) for target in snapshot.targets.values())
    assert a == b == c != d


def test_missing_crd_raises_instead_of_returning_none(code_server_environment, kube):
    os.environ["KUBECONFIG"] = str(kube.kubeconfig)
    assert KubernetesApi().get(FLEETS, "default", "absent") is None
    with pytest.raises(ClusterError, match="is its CRD installed"):
        KubernetesApi().get(ResourceKind("example.com", "things"), "default", "absent")


def test_all_invalid_variables_are_reported():
    os.environ.update(EVAL_PIPELINE_GATEWAYS="*", EVAL_PIPELINE_RUN_DEADLINE="1d")
    with pytest.raises(InputError, match=r"(?s)EVAL_PIPELINE_GATEWAYS.*EVAL_PIPELINE_RUN_DEADLINE"):
        OperatorConfig.from_environment()


def test_invalid_export_fails_when_the_operator_config_loads(tmp_path):
    (tmp_path / "system.yaml").write_text("storage: [{type: nowhere}]")
    os.environ["EVAL_PIPELINE_SYSTEM_CONFIG"] = str(tmp_path / "system.yaml")
    with pytest.raises(InputError, match="storage"):
        OperatorConfig.from_environment()


def test_the_store_may_not_be_in_the_tenants_bucket():
    os.environ.update(EVAL_PIPELINE_REPORTS_BUCKET="b", EVAL_PIPELINE_STORE="s3://b/store")
    with pytest.raises(InputError, match="must not be in the reports bucket"):
        OperatorConfig.from_environment()
