"""Keys from the environment reach no output, whichever provider they belong to."""

import os
from pathlib import Path

import pytest

from eval_pipeline import driver
from eval_pipeline.model import Agent, Panel, Reply
from eval_pipeline.model.transcript import CREDENTIAL_MARK, ToolCall
from eval_pipeline.transport.secrets import (
    register_environment_secrets,
    scrub_secrets,
    scrub_struct,
)
from eval_pipeline_tests.judges.harness import evaluate_cases, make_judged_case
from eval_pipeline_tests.support.cli import cli

AGENT = """
import os

os.environ["IMPORTED_API_KEY"] = "imported" + str(10**9)

def answer(query):
    if query == "load":
        os.environ["LOADED_API_KEY"] = "loaded" + str(10**9)
        return os.environ["IMPORTED_API_KEY"] + os.environ["LOADED_API_KEY"]
    if query == "raise":
        raise RuntimeError("x" * 270 + os.environ["GROQ_API_KEY"])
    return f"the key is {os.environ['MISTRAL_API_KEY']}"
"""


def test_echoed_and_raised_keys_reach_no_file_or_terminal():
    os.environ.update(GROQ_API_KEY="gsk_raised0123456789" * 3, MISTRAL_API_KEY="echoed0123456789")
    Path("echoing.py").write_text(AGENT)
    Path("cases.csv").write_text("input,expected\nraise,a\necho,b\nload,z\n")
    result = cli("run", "cases.csv", "--agent", "echoing.py:answer", "--output-dir", "reports")
    contents = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    output = b"".join([result.out.encode(), result.err.encode(), *contents])
    assert CREDENTIAL_MARK.encode() in output
    assert b"gsk_raised" not in output and b"echoed0123" not in output
    assert b"imported1000" not in output and b"loaded1000" not in output


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("ANTHROPIC_API_KEY", "sk-ant-some-secret-value", True),
        ("OPENAI_API_KEY_2", "sk-proj-second-0123", True),
        ("WATSONX_APIKEY", "wx0123456789abc", True),
        ("HF_TOKEN", "hf_aBcDeFgHiJkLmNoP", True),
        ("AWS_SECRET_ACCESS_KEY", "/abc/DEF+0123456789", True),
        ("AWS_BEARER_TOKEN_BEDROCK", "ABSK0123456789==", True),
        ("FAL_KEY", "0123456789abcdef:0123456789", True),
        ("OPENAI_API_KEY", "EMPTY", False),
        ("OPENAI_API_KEY", "sk-no-key-required", False),
        ("OPENAI_API_KEY", "your-api-key-here", False),
        ("OPENAI_API_KEY", "unauthenticated", False),
        ("SORT_KEY", "customer_id_2024", False),
        ("TOKEN_URL", "https://example.com/oauth2", False),
        ("TOKENIZER", "bert-base-uncased-2", False),
    ],
)
def test_only_credentials_are_removed(name, value, is_secret):
    os.environ[name] = value
    assert scrub_secrets(f"a {value} b") == f"a {CREDENTIAL_MARK if is_secret else value} b"


def test_every_field_of_a_reply_is_scrubbed():
    def make_reply(text):
        return Reply(text, (text,), ((ToolCall("t", {"key": text}),),), details={"raw": [text]})

    os.environ["COHERE_API_KEY"] = key = 'co/"0123456789abc'
    register_environment_secrets()
    assert scrub_struct(make_reply(key)) == make_reply(CREDENTIAL_MARK)


def test_key_from_a_plugin_driver_is_not_stored():
    os.environ["XAI_API_KEY"] = key = "xai-0123456789abcdef"

    @driver("key_echo")
    async def echo_key(request):
        return Reply(f"the key is {key}")

    record = evaluate_cases(
        [make_judged_case("assert:answered")], Panel(), agents=(Agent("a", "key_echo"),)
    )
    [transcript] = record.get_chunk(0).work_log.iter_transcripts()
    assert transcript.replies[0].text == f"the key is {CREDENTIAL_MARK}"
