"""Resuming and rescoring a function agent's evaluation: data files, the cost cap and the lock."""

import threading
from pathlib import Path

import pytest

from eval_pipeline import InputError, evaluate, rescore

AGENT = "agent.py:answer"


def start_evaluation(at_import="pass", in_call="pass", **options):
    """Evaluate five cases. The last stays unknown until the file `ready` exists."""
    Path("agent.py").write_text(
        f"import os, pathlib\n{at_import}\n"
        f"def answer(q):\n {in_call}\n"
        " assert q != '4' or os.path.exists('ready')\n"
        " return {'text': 'ok', 'input_tokens': 300_000, 'output_tokens': 0}\n"
    )
    Path("cases.csv").write_text("input,contains\n" + "".join(f"{n},ok\n" for n in range(5)))
    evaluated = evaluate("cases.csv", agent=AGENT, concurrency=1, **options)
    assert evaluated.verdict == "inconclusive"
    Path("ready").touch()
    return evaluated


def resume_evaluation(**options):
    return evaluate("cases.csv", agent=AGENT, resume=True, **options)


@pytest.mark.parametrize("phase", ["at_import", "in_call"])
@pytest.mark.parametrize("name", ["prompt.txt", "prompts/log_analysis.md"])
def test_changed_data_file_blocks_a_resume_until_it_is_restored(phase, name):
    Path("prompts").mkdir()
    Path(name).write_text("one")
    start_evaluation(**{phase: f"pathlib.Path({name!r}).read_text()"})
    Path(name).write_text("two")
    with pytest.raises(InputError, match=f"{name} changed"):
        resume_evaluation()
    Path(name).write_text("one")
    assert resume_evaluation().score == 1


@pytest.mark.parametrize(
    ("name", "in_call"),
    [
        ("memory.json", "open('memory.json', 'a').write(q)"),
        ("memory.json", "open('new', 'w').write(q); os.replace('new', 'memory.json')"),
        ("status.txt", "os.system('echo >> status.txt'); open('status.txt').read()"),
        *((name, "pass") for name in (".env", "app.log", "app.db", "token.json", "llm_cache.json")),
    ],
)
def test_state_or_credential_file_does_not_block_a_resume(name, in_call):
    Path(name).write_text("one")
    start_evaluation(f"open({name!r}).read()", in_call)
    Path(name).write_text("two")
    assert resume_evaluation().score == 1


def test_rescore_warns_only_if_the_agent_has_changed(caplog):
    start_evaluation()
    rescore("last", "cases.csv", agent=AGENT)
    assert "agent has changed" not in caplog.text
    Path("other.py").write_text("def answer(q): return 'wrong'")
    rescore("last", "cases.csv", agent="other.py:answer")
    Path("agent.py").write_text("def answer(q): return 'wrong'")
    rescore("last")
    assert caplog.text.count("agent has changed") == 2


@pytest.mark.parametrize(("first_cap", "rescore_count"), [(1, 1), (1, 2), (None, 0)])
def test_resume_counts_earlier_spending_of_an_agent_priced_by_name(first_cap, rescore_count):
    Path("system.yaml").write_text("eval_pipeline: {prices: {answer: {input: 1, output: 1}}}")
    first = start_evaluation(system_config="system.yaml", max_cost=first_cap)
    for _ in range(rescore_count):
        rescore("last")
    resumed = resume_evaluation(system_config="system.yaml", max_cost=1)
    assert resumed.cases.passed == first.cases.passed < 5


def test_resume_waits_for_a_lock_that_is_about_to_be_released():
    lock = start_evaluation().record.lock
    assert lock.try_acquire() == "acquired"
    threading.Timer(0.5, lock.release).start()
    assert resume_evaluation().score == 1
