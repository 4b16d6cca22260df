"""EvalSuite files for tests."""

from pathlib import Path

import yaml


def make_evalsuite_documents(
    url, cases, *, name="smoke", api="OpenAI", route=None, agents=None, **spec
):
    """Return ModelGateway, AgentFleet and EvalSuite documents.

    `route` is merged into the gateway's route, and `spec` into the suite's spec.
    """
    platform = {"platformRef": {"name": "shop"}}
    agents = agents or {"helper": "Be helpful."}
    annotations = spec.pop("annotations", {})
    gateway = {
        "apiVersion": "agents.nanohype.dev/v1alpha1",
        "kind": "ModelGateway",
        "metadata": {"name": "gateway"},
        "spec": {
            **platform,
            "routes": [{"name": "main", "modelId": "gpt-4o-mini", **(route or {})}],
        },
        "status": {"routes": [{"name": "main", "api": api, "baseURL": url}]},
    }
    fleet = {
        "apiVersion": "agents.nanohype.dev/v1alpha1",
        "kind": "AgentFleet",
        "metadata": {"name": "fleet"},
        "spec": {
            **platform,
            "agents": [
                {"name": agent, "systemPrompt": prompt, "modelRoute": "main", "image": "agent:1"}
                for agent, prompt in agents.items()
            ],
        },
    }
    suite = {
        "apiVersion": "governance.nanohype.dev/v1alpha1",
        "kind": "EvalSuite",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {**platform, "agentFleetRef": {"name": "fleet"}, "cases": cases, **spec},
    }
    return [gateway, fleet, suite]


def write_evalsuite(url, cases, *, path="suite.yaml", **options):
    documents = make_evalsuite_documents(url, cases, **options)
    Path(path).write_text(yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False))
    return str(path)


def make_echo_cases(count, failing=0, **assertions):
    """Return `count` cases. An echoing agent passes all except the first `failing`."""
    return [
        {
            "name": f"case-{n}",
            "input": f"say {n}",
            "expectContains": ["something else" if n < failing else f"say {n}"],
            **assertions,
        }
        for n in range(count)
    ]
