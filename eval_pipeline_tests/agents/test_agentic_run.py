"""The AgenticRun driver against a real API server, with the test as the operator."""

import asyncio
import contextlib
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from kubernetes.client import CustomObjectsApi
from urllib3.exceptions import ProtocolError

from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.model import Agent, InputError, Turn
from eval_pipeline_tests.agents.conversations import ANSWERED, run_conversation, start_evaluation
from eval_pipeline_tests.support.cli import start_cli, wait_until
from eval_pipeline_tests.support.kubernetes import Kubernetes

GROUP = "agentic.openshift.io"
API = f"{GROUP}/v1alpha1"
STEPS = "Analysis", "Execution", "Verification", "Escalation"
ANY_OBJECT_SCHEMA = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
RUN_SPEC = {
    "type": "object",
    "properties": {"request": {"type": "string"}}
    | {step.lower(): ANY_OBJECT_SCHEMA for step in STEPS[:3]},
}
OPTION = {
    "title": "Raise the limit",
    "diagnosis": {"summary": "Cart is OOMKilled", "confidence": "High", "rootCause": "A low limit"},
    "remediationPlan": {
        "actions": [{"type": "patch", "description": "Set 1Gi"}],
        "risk": "Low",
        "reversible": False,
        "estimatedImpact": "One restart",
    },
}
RESULTS = {
    "analysis": {"options": [OPTION]},
    "execution": {
        "actionsTaken": [{"type": "patch", "outcome": "Succeeded", "output": "done\n## Outcome"}],
        "verification": {"conditionOutcome": "Improved"},
    },
    "verification": {
        "failureReason": "Slow",
        "checks": [{"name": "ready", "source": "oc", "value": 0, "result": "Passed"}],
        "summary": "Healthy",
    },
}
SUMMARY = """\
## Request

Fix the cart

## Analysis

Options proposed: 1

### Option 0 (approved): Raise the limit

- Diagnosis: Cart is OOMKilled
- Confidence: High
- Root cause: A low limit
- Proposed action: patch
  - Description: Set 1Gi
- Risk: Low
- Reversible: False
- Impact: One restart

## Execution

- Action: patch
  - Outcome: Succeeded
  - Output: done
    ## Outcome
- Condition afterwards: Improved

## Verification

- Failure: Slow
- Check: ready
  - Source: oc
  - Value: 0
  - Result: Passed
- Summary: Healthy

## Outcome

Analyzed True; Executed True; Verified True"""


def make_crd(kind):
    fields = {
        "spec": RUN_SPEC if kind == "AgenticRun" else ANY_OBJECT_SCHEMA,
        "status": ANY_OBJECT_SCHEMA,
    }
    schema = {"openAPIV3Schema": {"type": "object", "properties": fields}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An API server. `driver_kubeconfig` has only the RBAC rules that the manual lists."""
    manual = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
    rules = yaml.safe_load(re.search(r"```yaml\n(rules:.*?)```", manual, re.DOTALL)[1])
    rbac, metadata = (
        {"apiVersion": "rbac.authorization.k8s.io/v1"},
        {"metadata": {"name": "driver"}},
    )
    with Kubernetes(tmp_path_factory.mktemp("k8s")) as kubernetes:
        driver_namespace = kubernetes.create_namespace()
        kubernetes.request(
            "POST", f"/api/v1/namespaces/{driver_namespace}/serviceaccounts", metadata
        )
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "driver"},
            "subjects": [
                {"kind": "ServiceAccount", "name": "driver", "namespace": driver_namespace}
            ],
        }
        kubernetes.install_crds(
            rbac | metadata | rules | {"kind": "ClusterRole"},
            rbac | metadata | binding | {"kind": "ClusterRoleBinding"},
            *map(make_crd, ["AgenticRun", "AgenticRunApproval", *(f"{s}Result" for s in STEPS)]),
        )
        kubernetes.driver_kubeconfig = kubernetes.create_kubeconfig(driver_namespace, "driver")
        yield kubernetes


class FakeOperator:
    def __init__(self, cluster):
        self._cluster, self.namespace = cluster, cluster.create_namespace()

    def make_agent(self, **settings):
        defaults = {"namespace": self.namespace, "poll_interval": 0.02, "timeout": 60}
        return Agent("agent", "agentic_run", settings=defaults | settings)

    def request(self, method, path, body=None):
        return self._cluster.request(
            method, f"/apis/{API}/namespaces/{self.namespace}/{path}", body
        )

    def list_resources(self, plural="agenticruns"):
        return self.request("GET", plural)["items"]

    def wait_for_resource(self, plural="agenticruns"):
        [resource] = wait_until(lambda: self.list_resources(plural), plural)
        return resource

    def create_resource(self, kind, name, **fields):
        body = {"apiVersion": API, "kind": kind, "metadata": {"name": name}, **fields}
        self.request("POST", f"{kind.lower()}s", body)

    def set_status(self, steps=None, **states):
        conditions = [{"type": k, "status": v, "message": f"{k} {v}"} for k, v in states.items()]
        status = {"conditions": conditions, "steps": steps or {}}
        self.request(
            "PATCH",
            f"agenticruns/{self.wait_for_resource()['metadata']['name']}",
            {"status": status},
        )

    @contextlib.contextmanager
    def start_conversation(self, *turns, **settings):
        """Run the conversation on another thread, and yield a future of its transcript."""
        with ThreadPoolExecutor(1) as thread:
            yield thread.submit(run_conversation, self.make_agent(**settings), *turns)


@pytest.fixture
def operator(cluster):
    os.environ["KUBECONFIG"] = str(cluster.driver_kubeconfig)
    return FakeOperator(cluster)


def wrap_api_call(monkeypatch, verb, wrapper):
    """Route the driver's `verb` calls through `wrapper(send, plural)`."""
    name = f"{verb}_namespaced_custom_object"
    original = getattr(CustomObjectsApi, name)
    monkeypatch.setattr(
        CustomObjectsApi, name, lambda *a, **k: wrapper(lambda: original(*a, **k), a[4])
    )


def test_a_run_is_created_approved_read_and_deleted(operator, caplog):
    spec = {"analysis": {"agent": "smart"}, "execution": None, "verification": {}}
    with operator.start_conversation(
        Turn("t", "Fix the cart", ANSWERED, proposal_spec=spec)
    ) as transcript:
        approval, run = (
            operator.wait_for_resource("agenticrunapprovals"),
            operator.wait_for_resource(),
        )
        for step, status in RESULTS.items():
            operator.create_resource(f"{step.title()}Result", step, status=status)
        operator.set_status(Analyzed="True", Executed="True")
        steps = {step: {"results": [{"name": step}]} for step in [*RESULTS, "escalation"]}
        operator.set_status(steps, Analyzed="True", Executed="True", Verified="True")
    assert re.fullmatch("eval-[0-9a-f]{8}", run["metadata"]["name"])
    assert run["spec"] == spec | {"request": "Fix the cart", "execution": {}}
    assert approval["metadata"]["name"] == run["metadata"]["name"]
    assert approval["spec"]["stages"] == [
        {"type": "Analysis", "decision": "Approved", "analysis": {"agent": "smart"}},
        {"type": "Execution", "decision": "Approved", "execution": {"option": 0}},
        {"type": "Verification", "decision": "Approved", "verification": {"agent": "default"}},
    ]
    [reply] = transcript.result().replies
    assert reply.text == SUMMARY
    assert reply.details["proposal_results"] == {step: [r] for step, r in RESULTS.items()}
    assert reply.details["proposal_phases"] == list(RESULTS)
    assert reply.latency > 0
    assert "the escalation result escalation is left out" in caplog.text
    assert operator.list_resources() == []


def test_approval_and_cleanup_can_be_off_and_a_denial_is_a_reply(operator):
    with operator.start_conversation(
        "q", auto_approve=False, cleanup=False, agent_ref="mine"
    ) as transcript:
        operator.set_status(Denied="True")
    assert transcript.result().replies[0].text.endswith("Denied True")
    assert operator.wait_for_resource()["spec"] == {"request": "q", "analysis": {"agent": "mine"}}
    assert operator.list_resources("agenticrunapprovals") == []


def test_existing_approval_is_patched(operator, monkeypatch):
    def create_approval_first(send, plural):
        if plural == "agenticrunapprovals":
            operator.create_resource(
                "AgenticRunApproval", operator.wait_for_resource()["metadata"]["name"], spec={}
            )
            operator.set_status(Analyzed="True")
        return send()

    wrap_api_call(monkeypatch, "create", create_approval_first)
    assert run_conversation(operator.make_agent(), "q").failure is None
    assert len(operator.wait_for_resource("agenticrunapprovals")["spec"]["stages"]) == 1


def test_timeout_reports_the_last_status_and_deletes_the_run(operator, monkeypatch):
    wrap_api_call(
        monkeypatch, "get", lambda send, _: operator.set_status(Analyzed="Unknown") or send()
    )
    failure = run_conversation(operator.make_agent(timeout=0.1), "q").failure
    assert "did not finish in 0.1 s; last status: Analyzed Unknown" in failure.message
    assert (failure.unusable, operator.list_resources()) == (False, [])


@pytest.mark.parametrize("verb", ["create", "get", "delete"])
def test_api_call_is_retried_after_a_dropped_reply(operator, monkeypatch, caplog, verb):
    dropped = []

    def drop_first_reply(send, plural):
        reply = send()
        if not dropped:
            dropped.append(reply.data)
            raise ProtocolError("Connection aborted")
        return reply

    wrap_api_call(monkeypatch, verb, drop_first_reply)
    with operator.start_conversation("q") as transcript:
        operator.set_status(Analyzed="True")
    assert (len(dropped), transcript.result().failure, operator.list_resources()) == (1, None, [])
    assert "may be left" not in caplog.text


def test_externally_deleted_run_fails_immediately(operator):
    with operator.start_conversation("q") as transcript:
        operator.request(
            "DELETE", f"agenticruns/{operator.wait_for_resource()['metadata']['name']}"
        )
    assert "was deleted" in transcript.result().failure.message


@pytest.mark.parametrize(
    ("settings", "spec", "cause"),
    [
        ({"namespace": "nowhere"}, None, 'namespaces "nowhere" not found'),
        ({}, {"verfication": {}}, 'unknown field "spec.verfication"'),
    ],
)
def test_rejected_run_reports_the_cause_and_is_not_an_unusable_reply(
    operator, settings, spec, cause
):
    turn = Turn("t", "q", ANSWERED, proposal_spec=spec)
    failure = run_conversation(operator.make_agent(**settings), turn).failure
    assert cause in failure.message
    assert not failure.unusable


def test_cancellation_during_creation_deletes_the_run(operator, monkeypatch):
    sending, cancelled, created = threading.Event(), threading.Event(), []

    def send_after_cancellation(send, plural):
        sending.set()
        cancelled.wait(60)
        created.append(send())
        return created[0]

    async def cancel_during_creation():
        task = asyncio.create_task(run_evaluation(start_evaluation(operator.make_agent(), "q")))
        await asyncio.to_thread(sending.wait, 60)
        task.cancel()
        asyncio.get_running_loop().call_later(0.1, cancelled.set)
        await task

    wrap_api_call(monkeypatch, "create", send_after_cancellation)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_during_creation())
    assert (len(created), operator.list_resources()) == (1, [])


def start_agentic_run(operator):
    agent = {"type": "openshift_agentic_run", "namespace": operator.namespace, "poll_interval": 1}
    metrics = {"turn_level": {"custom:openshift_agentic_run_status": {"default": True}}}
    system = {"agents": {"default": {"agent": "a"}, "a": agent}, "metrics_metadata": metrics}
    turn = {
        "turn_id": "t",
        "openshift_agentic_run_spec": {"request": "Fix the cart", "execution": {}},
        "expected_openshift_agentic_run_status": {"phase": "Completed"},
    }
    Path("system.yaml").write_text(json.dumps(system))
    Path("data.yaml").write_text(json.dumps([{"conversation_group_id": "c", "turns": [turn]}]))
    return start_cli("run", "--system-config", "system.yaml", "--eval-data", "data.yaml")


def test_the_command_scores_a_run(operator):
    with start_agentic_run(operator) as process:
        operator.set_status(Analyzed="True", Executed="True")
        _, err = process.communicate()
    assert process.returncode == 0, err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_deletes_the_run(operator, signal_number):
    with start_agentic_run(operator) as process:
        operator.wait_for_resource("agenticrunapprovals")
        process.send_signal(signal_number)
        process.communicate()
    assert (process.returncode != 0, operator.list_resources()) == (True, [])


@pytest.mark.parametrize("content", [None, "", "just text", "users: [token: a-secret", "{a: b}"])
def test_a_missing_or_broken_kubeconfig_stops_the_run_before_any_call(content):
    os.environ["KUBECONFIG"] = "config"
    if content is not None:
        Path("config").write_text(content)
    with pytest.raises(InputError, match="kubeconfig") as raised:
        start_evaluation(Agent("agent", "agentic_run", settings={"namespace": "shop"}), "q")
    assert "a-secret" not in str(raised.value)
