"""The Helm chart, validated by a real API server."""

import json
import os

import pytest

from eval_pipeline_tests.cluster.chart import install_chart, render_chart, run_helm, validate_pod
from eval_pipeline_tests.support.cli import cli

# A minimal substitute for Argo's CRD, which lets the API server store the template.
ANALYSIS_TEMPLATE_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "clusteranalysistemplates.argoproj.io"},
    "spec": {
        "group": "argoproj.io",
        "scope": "Cluster",
        "names": {"kind": "ClusterAnalysisTemplate", "plural": "clusteranalysistemplates"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


def is_authorized(kube, account, verb, resource, namespace):
    plural, _, group = resource.partition(".")
    plural, _, subresource = plural.partition("/")
    attributes = {"verb": verb, "group": group, "resource": plural, "subresource": subresource}
    spec = {
        "user": f"system:serviceaccount:{account}",
        "resourceAttributes": attributes | {"namespace": namespace},
    }
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return kube.request("POST", path, {"spec": spec})["status"]["allowed"]


def test_every_pod_is_restricted_and_an_upgrade_keeps_the_password(kube, release):
    path = f"/apis/apps/v1/namespaces/{release}"
    deployments = kube.request("GET", f"{path}/deployments")["items"]
    [database] = kube.request("GET", f"{path}/statefulsets")["items"]
    database["spec"]["template"]["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
    kube.request(
        "POST", f"/api/v1/namespaces/{release}/serviceaccounts", {"metadata": {"name": "default"}}
    )
    assert len(deployments) == 3
    for workload in *deployments, database:
        validate_pod(kube, release, workload["spec"]["template"])

    secret = f"/api/v1/namespaces/{release}/secrets/{release}-postgresql"
    original_data = kube.request("GET", secret)["data"]
    assert run_helm(kube, "upgrade", release, "--namespace", release, shadow=True).returncode == 0
    assert kube.request("GET", secret)["data"] == original_data


def test_no_account_can_edit_a_suite_or_read_a_secret(kube, release):
    status = "evalsuites/status.governance.nanohype.dev"
    for role in "run", "code", "dagster":
        account = f"{release}:{release}-{role}"
        assert not is_authorized(
            kube, account, "patch", "evalsuites.governance.nanohype.dev", "default"
        )
        assert not is_authorized(kube, account, "get", "secrets", release)
        assert not is_authorized(kube, account, "create", "jobs.batch", "default")
        assert is_authorized(kube, account, "patch", status, "default") == (role == "code")
        assert is_authorized(kube, account, "create", "jobs.batch", release) == (role == "dagster")


def test_ui_is_not_exposed_by_default(kube):
    objects = render_chart(kube)
    assert not any(kind == "Ingress" for kind, _ in objects)
    assert all("type" not in o["spec"] for (kind, _), o in objects.items() if kind == "Service")
    deny_all = objects["NetworkPolicy", "ep-closed"]["spec"]
    labels = objects["Deployment", "ep-ui"]["spec"]["template"]["metadata"]["labels"]
    assert deny_all["podSelector"]["matchLabels"].items() <= labels.items()
    assert deny_all["policyTypes"] == ["Ingress"] and "ingress" not in deny_all
    assert {name for kind, name in objects if kind == "NetworkPolicy"} == {
        "ep-closed",
        "ep-code",
        "ep-postgresql",
    }


def test_only_code_servers_receive_the_webhook_secret(kube, release):
    peers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    objects = render_chart(kube, alerts={"existingSecret": "slack", "egressTo": peers})
    assert [key for key, o in objects.items() if "slack" in json.dumps(o)] == [
        ("Deployment", "ep-code-all")
    ]
    template = objects["Deployment", "ep-code-all"]["spec"]["template"]
    assert {
        "name": "EVAL_PIPELINE_WEBHOOK_URL",
        "valueFrom": {"secretKeyRef": {"name": "slack", "key": "webhook-url"}},
    } in template["spec"]["containers"][0]["env"]
    policy = objects["NetworkPolicy", "ep-alerts"]
    assert policy["spec"]["egress"] == [{"ports": [{"port": 443}], "to": peers}]
    labels = template["metadata"]["labels"]
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
    path = f"/apis/networking.k8s.io/v1/namespaces/{release}/networkpolicies"
    kube.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", policy)


def test_each_shard_is_a_code_location(kube):
    shards = [{"name": "east", "namespaces": ["a", "b"]}, {"name": "west", "selector": "side=west"}]
    objects = render_chart(kube, shards=shards, ui={"allowFrom": [{"podSelector": {}}]})
    assert objects["ConfigMap", "ep-config"]["data"]["workspace.yaml"].count("host: ep-code-") == 2
    for name, variable, value in ("east", "NAMESPACES", "a b"), ("west", "SELECTOR", "side=west"):
        [container] = objects["Deployment", f"ep-code-{name}"]["spec"]["template"]["spec"][
            "containers"
        ]
        assert {"name": f"EVAL_PIPELINE_{variable}", "value": value} in container["env"]
    assert objects["NetworkPolicy", "ep-ui"]["spec"]["ingress"][0]["from"] == [{"podSelector": {}}]


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"reportsBucket": "store"}, "must not be reportsBucket"),
        ({"gate": {"namespaces": ["a"], "cilium": False}}, "apiServerCIDRs is required"),
        ({"env": {"EVAL_PIPELINE_WEBHOOK_URL": "x"}}, "in alerts.existingSecret"),
        ({"postgresql": {"host": "db"}}, "existingSecret is required"),
    ],
)
def test_unsafe_values_are_rejected(kube, values, expected_error):
    assert (
        expected_error
        in run_helm(kube, "template", "ep", "--kube-version", "1.34.0", **values).stderr
    )


@pytest.mark.parametrize(
    ("gate", "expected_kinds"),
    [
        ({}, {"CiliumNetworkPolicy"}),
        ({"apiServerCIDRs": ["10.0.0.1/32"]}, {"NetworkPolicy"}),
        (
            {"apiServerCIDRs": ["10.0.0.1/32"], "cilium": True},
            {"NetworkPolicy", "CiliumNetworkPolicy"},
        ),
    ],
)
def test_gate_policy_rendered_offline(kube, gate, expected_kinds):
    objects = render_chart(kube, gate={"namespaces": ["a"]} | gate)
    assert {
        kind for kind, name in objects if name == "ep-gate" and "Policy" in kind
    } == expected_kinds


def test_gate_policy_follows_the_clusters_network_plugin(kube, tenant):
    gate = {"namespaces": [tenant.namespace]}
    assert "apiServerCIDRs is required" in run_helm(kube, "install", "ep", gate=gate).stderr

    crd_name = "ciliumnetworkpolicies.cilium.io"
    spec = ANALYSIS_TEMPLATE_CRD["spec"] | {
        "group": "cilium.io",
        "scope": "Namespaced",
        "names": {"kind": "CiliumNetworkPolicy", "plural": "ciliumnetworkpolicies"},
        "versions": [ANALYSIS_TEMPLATE_CRD["spec"]["versions"][0] | {"name": "v2"}],
    }
    kube.install_crds(ANALYSIS_TEMPLATE_CRD | {"metadata": {"name": crd_name}, "spec": spec})
    name = install_chart(kube, gate=gate | {"apiServerCIDRs": ["10.0.0.1/32"]})
    path = f"/apis/cilium.io/v2/namespaces/{tenant.namespace}/ciliumnetworkpolicies/{name}-gate"
    policy = kube.request("GET", path)["spec"]
    assert policy["endpointSelector"]["matchLabels"]["app.kubernetes.io/component"] == "gate"
    [rule] = policy["egress"]
    assert rule["toEntities"] == ["kube-apiserver"]
    assert {"port": "443", "protocol": "TCP"} in rule["toPorts"][0]["ports"]


def test_analysis_job_can_create_requests_but_not_write_their_status(kube, tenant):
    kube.install_crds(ANALYSIS_TEMPLATE_CRD)
    namespace = tenant.namespace
    name = install_chart(
        kube,
        gate={
            "analysisTemplate": True,
            "namespaces": [namespace],
            "apiServerCIDRs": ["10.0.0.1/32"],
        },
    )
    template = kube.request(
        "GET", f"/apis/argoproj.io/v1alpha1/clusteranalysistemplates/{name}-gate"
    )
    [metric] = template["spec"]["metrics"]
    text = json.dumps(metric["provider"]["job"]["spec"]).replace("$(OWN_NAMESPACE)", namespace)
    argument_values = {"suite": tenant.title, "timeout": "1s"}
    for argument in template["spec"]["args"]:
        value = argument_values.get(argument["name"], argument.get("value"))
        text = text.replace(f"{{{{args.{argument['name']}}}}}", value)
    job = json.loads(text)

    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    kube.request("PATCH", f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": labels}})
    body = {"metadata": {"name": f"{template['metadata']['uid']}.{metric['name']}.1"}, "spec": job}
    kube.request("POST", f"/apis/batch/v1/namespaces/{namespace}/jobs?fieldValidation=Strict", body)
    validate_pod(kube, namespace, job["template"])
    policy = kube.request(
        "GET", f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies/{name}-gate"
    )
    assert policy["spec"]["podSelector"]["matchLabels"] == job["template"]["metadata"]["labels"]

    pod = job["template"]["spec"]
    os.environ["KUBECONFIG"] = str(kube.create_kubeconfig(namespace, pod["serviceAccountName"]))
    result = cli(*pod["containers"][0]["command"][1:])
    assert result.code == 3 and "nothing has picked it up" in result.out
    [request] = tenant.list_requests()
    assert request["spec"] == {
        "suiteRef": {"namespace": namespace, "name": "smoke"},
        "startWithinSeconds": 1,
    }
    account = f"{namespace}:{name}-gate"
    assert not is_authorized(
        kube, account, "patch", "evalrequests/status.eval-pipeline.internal", namespace
    )
    assert not is_authorized(
        kube, account, "create", "evalrequests.eval-pipeline.internal", "default"
    )
