"""The command, with a live agent and every family of metric in use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import eval_pipeline_tests
from eval_pipeline_tests.judges.harness import (
    CONVERSATION_METRICS,
    GEVAL_OPTIONS,
    JUDGED_METRICS,
    KEY,
)
from eval_pipeline_tests.judges.test_litellm_adapter import make_bedrock_reply
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.loopback import restrict_to_loopback
from eval_pipeline_tests.support.server import StubServer

RULE_METRICS = {
    "assert:answered": {},
    "custom:keywords_eval": {},
    "custom:tool_eval": {},
    "nlp:bleu": {},
    "nlp:rouge": {},
    "nlp:semantic_similarity_distance": {},
    "nlp:mrr": {"method": "substring"},
    "script:action_eval": {},
}
TURN_METRICS = {id: {} for id in JUDGED_METRICS if id not in CONVERSATION_METRICS} | RULE_METRICS
ANSWER, CONTEXT = "It is in Paris.", "The Louvre is a museum in Paris."

# The audit hook stays active, so it covers exit handlers; forked children write to the same file.
# The environment is restored before those handlers run, as a host program might do.
AUDITED_SCRIPT = """
import os, sys
from eval_pipeline_tests.support.loopback import restrict_to_loopback
from eval_pipeline.cli.main import run_as_process, run_command

notes = open(sys.argv.pop(1), "a", buffering=1)
watch = restrict_to_loopback(lambda contact: notes.write(f"{contact}\\n"))
watch.__enter__()

def run():
    before = dict(os.environ)
    code = run_command(sys.argv[1:])
    assert "DOTENV_WAS_READ" not in os.environ
    os.environ.clear()
    os.environ.update(before)
    return code

run_as_process(run)
"""


def handle_agent_request(request):
    calls, chunks = [{"name": "search"}], [{"content": CONTEXT}]
    return {"response": ANSWER, "conversation_id": "c", "tool_calls": calls, "rag_chunks": chunks}


def write_files(judge_url, bedrock_url, agent_url):
    models = {
        "first": {"provider": "openai", "model": "gpt-4o-mini"},
        "second": {"provider": "bedrock", "model": "amazon.nova-pro-v1:0", "api_base": bedrock_url},
    }
    system = {
        "llm_pool": {"models": models},
        "judge_panel": {
            "judges": list(models),
            "enabled_metrics": ["custom:answer_correctness"],
            "aggregation_strategy": "majority_vote",
        },
        "metrics_metadata": {
            "turn_level": TURN_METRICS | {"geval:useful": GEVAL_OPTIONS},
            "conversation_level": {id: {} for id in CONVERSATION_METRICS},
        },
        "api": {"enabled": True, "api_base": agent_url, "endpoint_type": "query"},
        "environment": {"OPENAI_BASE_URL": judge_url, "AWS_BEDROCK_RUNTIME_ENDPOINT": bedrock_url},
    }
    turn = {
        "query": "Where is the Louvre?",
        "expected_response": ANSWER,
        "expected_keywords": [["Paris"]],
        "expected_contexts": [CONTEXT],
        "expected_tool_calls": [[{"tool_name": "search", "arguments": {}}]],
        "verify_script": "verify.sh",
        "expected_intent": "explain",
        "expected_outcome": "It is found.",
        "turn_metrics": list(TURN_METRICS),
    }
    turns = [turn | {"turn_id": id} for id in ("t1", "t2")]
    data = [
        {"conversation_group_id": "c", "conversation_metrics": CONVERSATION_METRICS, "turns": turns}
    ]
    Path("verify.sh").write_text("#!/bin/sh\n")
    Path("verify.sh").chmod(0o755)
    Path("system.yaml").write_text(json.dumps(system))
    Path("data.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(data))))


def test_run_contacts_only_configured_endpoints_and_writes_no_extra_files(server, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    opt_out_prefixes = ("DEEPEVAL_", "RAGAS_", "LITELLM_", "DO_NOT_TRACK", "XDG_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(opt_out_prefixes)}
    root = Path(eval_pipeline_tests.__file__).parents[1]
    environment |= {"HOME": str(home), "OPENAI_API_KEY": KEY, "PYTHONPATH": str(root)}
    Path(".env").write_text("DOTENV_WAS_READ=1\n")
    contacts_path = tmp_path_factory.mktemp("notes") / "contacts"
    with StubServer() as bedrock, StubServer() as service, StubServer() as tracing:
        server.handler, service.handler = make_judge_handler(), handle_agent_request
        bedrock.handler = lambda request: make_bedrock_reply('{"reason": "Fine.", "score": 1}')
        # These variables must not make the libraries upload the judged text.
        environment |= {"CONFIDENT_API_KEY": "dummy", "CONFIDENT_BASE_URL": tracing.url}
        environment |= {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": tracing.url}
        write_files(server.url, bedrock.url, service.url)
        arguments = ["run", "--system-config", "system.yaml", "--eval-data", "data.yaml", "--json"]
        command = [sys.executable, "-c", AUDITED_SCRIPT, contacts_path, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["verdict"] == "passed"
    assert set(contacts_path.read_text().split()) == {
        str(s.port) for s in (server, bedrock, service)
    }
    assert "Warning" not in result.stderr and "Traceback" not in result.stderr
    expected_files = {
        ".env",
        "system.yaml",
        "data.yaml",
        "verify.sh",
        ".eval-pipeline",
        "eval_output",
    }
    assert set(os.listdir()) <= expected_files
    assert not [path for path in home.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "event",
    [
        ("socket.getaddrinfo", "elsewhere.invalid", 443, 0, 0, 0),
        ("socket.gethostbyname", "elsewhere.invalid"),
        ("socket.connect", None, ("elsewhere.invalid", 443)),
        ("socket.sendto", None, ("elsewhere.invalid", 53)),
    ],
    ids=lambda event: event[0],
)
def test_audit_hook_blocks_and_records_other_hosts(event):
    contacts = []
    with restrict_to_loopback(contacts.append), pytest.raises(OSError, match="refuses"):
        sys.audit(*event)
    assert contacts == ["elsewhere.invalid"]
