"""Seeded workloads, as Lightspeed data from which each tool's own files are derived."""

import random
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    size: int
    metrics: tuple[str, ...]
    turns: int = 1
    judges: int = 1
    live: bool = True
    max_in_flight: int = 0  # the server answers 429 beyond this many
    concurrency: int = 128  # what a tuned client is set to


WORKLOADS = {
    "one-case": Workload(1, ("custom:keywords_eval",)),
    "assertions": Workload(2000, ("custom:keywords_eval",)),
    "judged": Workload(500, ("custom:answer_correctness",)),
    "rag-panel": Workload(
        100, ("ragas:faithfulness", "ragas:context_recall", "geval:actionable"), turns=2, judges=3
    ),
    "offline": Workload(10_000, ("custom:keywords_eval", "nlp:rouge", "nlp:bleu"), live=False),
    "rate-limited": Workload(500, ("custom:answer_correctness",), max_in_flight=16, concurrency=64),
}
METRIC_SETTINGS: dict[str, Json] = {
    "custom:keywords_eval": {"description": "Every expected keyword appears"},
    "custom:answer_correctness": {"threshold": 0.75},
    "ragas:faithfulness": {"threshold": 0.6},
    "ragas:context_recall": {"threshold": 0.6},
    "nlp:rouge": {"threshold": 0.5, "rouge_type": "rougeL"},
    "nlp:bleu": {"threshold": 0.4},
    "geval:actionable": {
        "threshold": 0.7,
        "criteria": "An operator could act on the answer without asking again.",
        "evaluation_params": ["query", "response", "expected_response"],
        "evaluation_steps": ["List the actions proposed.", "Compare them with the reference."],
    },
}
VERBS = ["scale", "restart", "debug", "upgrade", "secure", "monitor"]
NOUNS = ["deployment", "ingress", "database", "operator", "registry", "gateway"]
STEPS = [
    "Watch the rollout until every replica reports that it is ready.",
    "Read the recent events to find the resource that is failing.",
    "Compare the requested memory with the quota on the namespace.",
    "Correct the configuration and then apply the manifest again.",
    "Confirm that the readiness probe passes before sending traffic.",
    "Keep the previous revision so that the change can be undone.",
]


def make_turn(workload: Workload, case: int, number: int, rng: random.Random) -> Json:
    verb, noun = rng.choice(VERBS), rng.choice(NOUNS)
    subject = f"{verb} the {noun} app-{number} in namespace team-{case}"

    def make_answer() -> str:
        return f"Here is how to {subject}. " + " ".join(sorted(rng.sample(STEPS, 4)))

    turn: Json = {
        "turn_id": f"turn-{number}",
        "query": f"How do I {subject}?",
        "expected_response": make_answer(),
        "expected_keywords": [[noun, "rollout"]],
        "turn_metrics": list(workload.metrics),
    }
    return turn if workload.live else turn | {"response": make_answer()}


def make_conversations(workload: Workload, size: int, seed: int) -> list[Json]:
    rng = random.Random(seed)
    return [
        {
            "conversation_group_id": f"case-{case}",
            "turns": [make_turn(workload, case, n + 1, rng) for n in range(workload.turns)],
        }
        for case in range(size)
    ]


def make_system(workload: Workload, server_url: str) -> Json:
    judges = {
        f"judge-{n + 1}": {"provider": "openai", "model": f"judge-{n + 1}"}
        for n in range(workload.judges)
    }
    return {
        "core": {"cache_enabled": False},
        "llm_pool": {"models": judges},
        "judge_panel": {"judges": list(judges), "aggregation_strategy": "average"},
        "embedding": {"provider": "openai", "model": "text-embedding-3-small"},
        "agents": {
            "enabled": workload.live,
            "default": {"agent": "stub"},
            "stub": {"type": "http_api", "api_base": server_url, "endpoint_type": "query"},
        },
        "metrics_metadata": {"turn_level": {m: METRIC_SETTINGS[m] for m in workload.metrics}},
        "environment": {"OPENAI_BASE_URL": f"{server_url}/v1"},
    }


def make_evalsuite(conversations: list[Json], server_url: str) -> list[Json]:
    """The same questions and keywords as EvalSuite documents."""
    platform = {"platformRef": {"name": "bench"}}
    cases = [
        {
            "name": conversation["conversation_group_id"],
            "input": conversation["turns"][0]["query"],
            "expectContains": conversation["turns"][0]["expected_keywords"][0],
        }
        for conversation in conversations
    ]
    agent = {"name": "stub", "systemPrompt": "", "modelRoute": "agent"}
    route = {"name": "agent", "api": "OpenAI", "baseURL": f"{server_url}/v1"}
    metadata = {"metadata": {"name": "bench"}}
    return [
        {"kind": "ModelGateway", **metadata, "spec": platform, "status": {"routes": [route]}},
        {"kind": "AgentFleet", **metadata, "spec": {**platform, "agents": [agent]}},
        {
            "apiVersion": "governance.nanohype.dev/v1alpha1",
            "kind": "EvalSuite",
            **metadata,
            "spec": {**platform, "agentFleetRef": {"name": "bench"}, "cases": cases},
        },
    ]
