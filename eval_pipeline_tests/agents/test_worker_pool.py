import ast
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from eval_pipeline import InputError, evaluate
from eval_pipeline.agents import worker
from eval_pipeline.agents.worker_pool import MAX_WORKERS
from eval_pipeline_tests.formats.table.support import get_case_statuses, write_file
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until

AGENT = "agent.py:answer"


def make_cases(*questions, **columns):
    return pandas.DataFrame({"input": questions, "expected": "ok", **columns})


def get_replies(evaluated):
    return [
        reply
        for t in evaluated.record.get_chunk(0).work_log.iter_transcripts()
        for reply in t.replies
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.fixture
def virtual_environment():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    write_file("agent.py", "import sys\ndef answer(q): return sys.prefix")
    write_file("cases.csv", f"input,expected\nq,{Path('env').absolute()}\n")
    return Path("env").absolute()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ctypes.CDLL(None).exit(0)", "exited with code 0"),
        ("os.kill(os.getpid(), 9)", "ended by signal 9"),
        ("ctypes.PyDLL(None).sleep(600)", "no reply in 2 s"),
        ("time.sleep(600)", "no reply in 2 s"),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_crash_or_hang_affects_only_its_own_case(fault, reason, is_async):
    write_file(
        "agent.py",
        f"""
        import asyncio, ctypes, os, time
        open("pids", "a").write(f"{{os.getpid()}} ")

        {"async " * is_async}def answer(question):
            {"await asyncio" if is_async else "time"}.sleep(0.05 if question == "bad" else 0.2)
            if question == "bad":
                {fault}
            return "ok"
        """,
    )
    evaluated = evaluate(make_cases("a", "bad", "b", "c"), agent=AGENT, timeout=2)
    assert get_case_statuses(evaluated) == {"a": "PASS", "bad": "ERROR", "b": "PASS", "c": "PASS"}
    assert reason in evaluated.results["reason"][1]
    assert not any(map(is_running, Path("pids").read_text().split()))


def test_conversation_state_survives_a_crash_in_another_conversation():
    write_file(
        "agent.py",
        """
        import os, time
        questions = {}

        def answer(question, conversation_id):
            time.sleep(0.05 if question == "crash" else 0.1)
            if question == "crash":
                os._exit(1)
            questions[conversation_id] = questions.get(conversation_id, "") + question
            return questions[conversation_id]
        """,
    )
    rows = [
        (f"c{n}", q, e) for n in range(12) for q, e in zip("xyz", ("x", "xy", "xyz"), strict=True)
    ]
    rows += [("bad", "x", "x"), ("bad", "crash", "x")]
    cases = pandas.DataFrame(rows, columns=["conversation", "input", "expected"])
    counts = evaluate(cases, agent=AGENT).cases
    assert (counts.passed, counts.failed, counts.unknown) == (12, 0, 1)


def test_timed_calls_never_share_a_process_and_process_count_is_bounded():
    write_file(
        "agent.py",
        """
        import os, threading, time
        lock = threading.Lock()

        def answer(question):
            assert lock.acquire(blocking=False)
            time.sleep(0.05)
            lock.release()
            return {"text": "ok", "model": str(os.getpid())}
        """,
    )
    cases = make_cases(*map(str, range(30)), max_latency_ms=30_000)
    evaluated = evaluate(cases, agent=AGENT, concurrency=30)
    assert evaluated.score == 1
    assert 1 < len({reply.model for reply in get_replies(evaluated)}) <= MAX_WORKERS


def test_cpu_bound_timed_calls_do_not_overlap_on_two_cpus(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    write_file(
        "agent.py",
        """
        import os, time

        def answer(question):
            os.mkdir("running")
            started = time.process_time()
            while time.process_time() - started < 0.03:
                pass
            os.rmdir("running")
            return "ok"
        """,
    )
    evaluated = evaluate(make_cases(*"abcdef", max_latency_ms=100), agent=AGENT)
    assert len(get_replies(evaluated)) == 6


def test_worker_output_reaches_only_standard_error():
    write_file("cases.csv", "input,expected\nq,ok\n")
    write_file(
        "agent.py",
        """
        import atexit, os, sys
        from eval_pipeline import Reply
        atexit.register(print, "flushed")

        def answer(question):
            os.write(1, b'{"id": 1}\\n\\xc3\\xa9')
            os.system("echo child")
            return Reply("ok" + sys.stdin.read())
        """,
    )
    with start_cli("run", "cases.csv", "--agent", AGENT, "--json") as process:
        out, err = process.communicate()
    assert json.loads(out)["cases"]["passed"] == 1
    assert "child" in err and "flushed" in err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_the_run(number):
    write_file("cases.csv", "input,expected\nq,ok\n")
    write_file(
        "agent.py",
        """
        import ctypes, os, subprocess

        def answer(question):
            child = subprocess.Popen(["sleep", "100"])
            with open("draft", "w") as file:
                print(os.getppid(), os.getpid(), child.pid, file=file)
            os.rename("draft", "pids")
            ctypes.PyDLL(None).sleep(100)
        """,
    )
    with start_cli("run", "cases.csv", "--agent", AGENT) as process:
        wait_until(Path("pids").exists)
        process.send_signal(number)
        process.communicate()
    wait_until(lambda: not any(map(is_running, Path("pids").read_text().split())))
    assert process.returncode == (-number if number == signal.SIGKILL else 3)


def test_interrupt_sent_to_the_process_group_counts_once():
    script = """
        import signal, time
        from eval_pipeline.runtime.supervisor import fork_supervised
        set_exit_code, received = fork_supervised(99), []
        signal.signal(signal.SIGINT, lambda *_: received.append(1))
        print(flush=True)
        while not received:
            time.sleep(0.01)
        time.sleep(0.5)
        set_exit_code(len(received))
    """
    command = [sys.executable, write_file("supervised.py", script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 1


def test_plugin_that_exits_natively_cannot_exit_zero():
    write_file("cases.csv", "input,expected,response\nq,ok,ok\n")
    write_file("plugin.py", "import ctypes; ctypes.CDLL(None).exit(0)")
    with start_cli("run", "cases.csv", "--plugin", "plugin.py") as process:
        _, err = process.communicate()
    assert process.returncode == 3 and "before it finished" in err


def test_interpreter_comes_from_flag_then_active_environment(virtual_environment):
    run = "run", "cases.csv", "--agent", AGENT
    os.environ.pop("VIRTUAL_ENV", None)
    assert cli(*run).code == 1
    assert cli(*run, "--agent-python", "env/bin/python").code == 0
    assert evaluate("cases.csv", agent=AGENT, agent_python=virtual_environment).passed
    os.environ["VIRTUAL_ENV"] = str(virtual_environment)
    assert cli(*run).code == 0
    assert cli(*run, "--agent-python", sys.executable).code == 1
    result = cli(*run, "--agent-python", "absent/python")
    assert result.code == 2 and "cannot start the interpreter" in result.err
    with pytest.raises(InputError, match="--agent-python applies only to"):
        evaluate("cases.csv", agent=str, agent_python="env")


def test_project_file_resolves_interpreter_from_its_directory(virtual_environment, monkeypatch):
    entry = {"files": "cases.csv", "agent": AGENT, "agent_python": "env/bin/python"}
    write_file("eval-pipeline.yaml", json.dumps({"suites": [entry]}))
    monkeypatch.chdir("env")
    assert cli("run", "../eval-pipeline.yaml").code == 0


def test_system_config_defines_a_function_agent(virtual_environment):
    turn = {
        "turn_id": "t",
        "query": "q",
        "expected_keywords": [[str(virtual_environment)]],
        "turn_metrics": ["custom:keywords_eval"],
    }
    write_file("data.yaml", json.dumps([{"conversation_group_id": "c", "turns": [turn]}]))

    def run_with(**settings):
        write_file(
            "config/system.yaml", json.dumps({"agents": {"bot": {"type": "function", **settings}}})
        )
        return cli("run", "--eval-data", "data.yaml", "--system-config", "config/system.yaml")

    assert run_with(function=f"../{AGENT}", python="../env").code == 0
    result = run_with()
    assert result.code == 2 and "must be FILE.py:FUNCTION" in result.err


def test_worker_package_needs_only_the_standard_library_of_python_3_10():
    for path in Path(worker.__path__[0]).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                assert {a.name.partition(".")[0] for a in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.partition(".")[0] in sys.stdlib_module_names


@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize("module", ["eager_part", "lazy_part"])
def test_resume_refuses_a_changed_module(module, in_process, monkeypatch):
    for name in "eager_part", "lazy_part", "unused_part":
        write_file(f"{name}.py", "VERSION = 1")
    write_file(
        "modular_agent.py",
        """
        import importlib, os, eager_part

        def answer(question):
            importlib.import_module("lazy" + "_part")
            return "ok" if question == "a" else os.environ["REPLY"]
        """,
    )
    monkeypatch.syspath_prepend(Path.cwd())
    for name in "eager_part", "lazy_part", "modular_agent":
        sys.modules.pop(name, None)
    agent = (
        importlib.import_module("modular_agent").answer if in_process else "modular_agent:answer"
    )
    cases = make_cases("a", "b")
    assert evaluate(cases, agent=agent).verdict == "inconclusive"
    os.environ["REPLY"] = "ok"
    write_file(f"{module}.py", "VERSION = 2")
    with pytest.raises(InputError, match=f"{module}.py changed since"):
        evaluate(cases, agent=agent, resume=True)
    write_file(f"{module}.py", "VERSION = 1")
    write_file("unused_part.py", "VERSION = 2")
    assert evaluate(cases, agent=agent, resume=True).passed


def test_replacement_worker_cannot_load_another_version():
    write_file("part.py", "VERSION = 1")
    write_file(
        "agent.py",
        """
        import os, pathlib, part

        def answer(question):
            if question == "edit":
                pathlib.Path("part.py").write_text("VERSION = 2")
                os._exit(1)
            return "ok"
        """,
    )
    evaluated = evaluate(make_cases("a", "edit", "b"), agent=AGENT, concurrency=1)
    assert evaluated.cases.passed == 1
    assert "part.py changed during the evaluation" in evaluated.details.stopped
