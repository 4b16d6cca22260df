"""Keys are masked in everything that a function agent's worker prints or returns."""

import os
import threading
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.agents import worker_output
from eval_pipeline.model.transcript import CREDENTIAL_MARK
from eval_pipeline.transport.secrets import register_secret


@pytest.fixture
def key():
    """A new value for each test, because a registered secret stays registered."""
    return f"sk-1{os.urandom(12).hex()}"


def evaluate_source(source):
    Path("agent.py").write_text(f"import os, sys, threading, time\n{source}\n")
    Path("cases.csv").write_text("input,contains\nq,ok\n")
    return evaluate("cases.csv", agent="agent.py:answer")


@pytest.mark.parametrize(
    "statement",
    [
        "print(KEY)",
        "sys.stderr.write(KEY[:9]); time.sleep(0.05); sys.stderr.write(KEY[9:])",
        "os.system('echo $GROQ_API_KEY')",
        "t = threading.Thread(target=int, args=[KEY]); t.start(); t.join()",
        "print(KEY); os._exit(1)",
        "os.write(1, b'\\xff' + KEY.encode())",
    ],
)
def test_printed_key_is_masked(statement, key, monkeypatch, capfdbinary):
    monkeypatch.setenv("GROQ_API_KEY", key)
    evaluate_source(f"KEY = os.environ['GROQ_API_KEY']\ndef answer(q):\n {statement}\n return 'ok'")
    output = capfdbinary.readouterr().err.decode(errors="replace")
    assert key[9:] not in output and CREDENTIAL_MARK in output


@pytest.mark.parametrize(
    ("file_name", "statement"),
    [(".env", "pass"), ("value", "os.environ['GROQ_API_KEY'] = value")],
)
def test_key_that_the_agent_loads_is_masked(file_name, statement, key, monkeypatch, capfd):
    monkeypatch.setenv("GROQ_API_KEY", "placeholder")
    Path(file_name).write_text(f'export GROQ_API_KEY="{key}"\n')
    evaluated = evaluate_source(
        f"def answer(q):\n value = open({file_name!r}).read().split('\"')[1]\n"
        f" print('key:', end=' '); {statement}; print(value)\n return value"
    )
    assert capfd.readouterr().err == f"key: {CREDENTIAL_MARK}\n"
    assert evaluated.results.response[0] == CREDENTIAL_MARK


def test_key_in_a_line_longer_than_the_buffer_is_masked(key, capfd):
    register_secret(key)
    repeat_count = 3 * worker_output.MAX_PENDING_BYTES // len(key)
    read_end, write_end = os.pipe()
    relay = threading.Thread(target=worker_output.relay_output, args=[os.fdopen(read_end, "rb", 0)])
    relay.start()
    with os.fdopen(write_end, "w") as pipe:
        pipe.write(key * repeat_count)
    relay.join()
    output = capfd.readouterr().err
    assert (output.count(CREDENTIAL_MARK), output.count("sk-")) == (repeat_count, 0)
