import asyncio
import dataclasses
import functools
import json
import os
import sys
import threading
from types import SimpleNamespace

import pandas
import pytest

from eval_pipeline import InputError, Reply, ToolCall, Usage, aevaluate, evaluate
from eval_pipeline.transport.secrets import register_secret
from eval_pipeline_tests.formats.table.support import get_case_statuses, write_file
from eval_pipeline_tests.support.cli import cli, start_cli


def make_cases(*questions):
    return pandas.DataFrame({"question": questions, "expected": "ok"})


def get_only_transcript(evaluated):
    [transcript] = evaluated.record.get_chunk(0).work_log.iter_transcripts()
    return transcript


@pytest.fixture
def hang():
    released = threading.Event()
    yield released.wait
    released.set()


def wrap_sync(answer_question):
    return answer_question


def wrap_blocking_async(answer_question):
    async def agent(question):
        return answer_question(question)

    return agent


def wrap_threaded_async(answer_question):
    async def agent(question):
        return await asyncio.to_thread(answer_question, question)

    return agent


def wrap_awaiting_blocking_async(answer_question):
    async def agent(question):
        await asyncio.sleep(0)
        return answer_question(question)

    return agent


def wrap_coroutine_factory(answer_question):
    return lambda question: wrap_threaded_async(answer_question)(question)


CONCURRENT_WRAPPERS = [wrap_sync, wrap_blocking_async, wrap_threaded_async, wrap_coroutine_factory]


@pytest.mark.parametrize("wrap", CONCURRENT_WRAPPERS)
def test_blocking_functions_run_concurrently(wrap):
    barrier = threading.Barrier(24, timeout=30)

    def answer_question(_):
        barrier.wait()
        return "ok"

    assert evaluate(make_cases(*map(str, range(24))), agent=wrap(answer_question)).score == 1


@pytest.mark.parametrize("wrap", [wrap_sync, wrap_blocking_async, wrap_awaiting_blocking_async])
def test_exception_exit_or_hang_affects_only_that_case(wrap, hang):
    def answer_question(question):
        match question:
            case "hang":
                hang()
            case "raise":
                raise TimeoutError("no luck")
            case "exit":
                sys.exit(0)
            case "cancel":
                raise asyncio.CancelledError
            case "stop":
                next(iter(()))
        return "ok"

    bad = "hang", "raise", "exit", "cancel", "stop"
    evaluated = evaluate(
        make_cases("before", *bad, "after"), agent=wrap(answer_question), timeout=1
    )
    assert get_case_statuses(evaluated) == dict.fromkeys(bad, "ERROR") | {
        "before": "PASS",
        "after": "PASS",
    }
    reasons = dict(zip(evaluated.results["case"], evaluated.results["reason"], strict=True))
    assert "TimeoutError: no luck (at " in reasons["raise"]
    assert "no reply in 1 s" in reasons["hang"]
    assert evaluated.verdict == "inconclusive"


def run_agent_file(*arguments):
    with start_cli("run", "cases.csv", "--agent", "agent.py:answer", "--json", *arguments) as run:
        out, err = run.communicate(timeout=120)
    return run.returncode, out, err


def test_process_exit_affects_only_that_case():
    write_file("cases.csv", "input,expected\nexit,ok\nthread,ok\nfork,ok\nfine,ok\n")
    write_file(
        "agent.py",
        """
        import os
        import threading
        from os import _exit

        def answer(question):
            if question == "exit":
                _exit(0)
            if question == "thread":
                watchdog = threading.Thread(target=os._exit, args=[0])
                watchdog.start()
                watchdog.join()
            if question == "fork":
                child = os.fork() or os._exit(7)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            return "ok"
        """,
    )
    code, out, _ = run_agent_file("--concurrency", 1)
    assert code == 3
    assert json.loads(out)["cases"] == {"total": 4, "passed": 2, "failed": 0, "unknown": 2}


def test_process_exit_during_import_exits_2():
    write_file("cases.csv", "input,expected\nq,ok\n")
    write_file("agent.py", "import os; os._exit(0)")
    code, _, err = run_agent_file()
    assert code == 2
    assert "exited with code 0 while importing" in err


@pytest.mark.parametrize("text", [iter(["SECRET"]), b"\xffSECRET", object()])
@pytest.mark.parametrize("reply", [Reply, lambda text: {"answer": text}])
def test_non_text_reply_cannot_pass_a_forbidden_string_check(reply, text):
    cases = pandas.DataFrame([{"input": "q", "forbidden": "OTHER"}])
    evaluated = evaluate(cases, agent=lambda _: reply(text))
    assert evaluated.verdict != "passed"
    assert f"is a {type(text).__name__}, not text" in evaluated.results["reason"][0]


def test_a_method_named_text_is_not_the_answer():
    class Message:
        content = "ok"

        def text(self):
            return self.content

    assert evaluate(make_cases("q"), agent=lambda _: Message()).passed


def test_unusable_reply_is_quoted_with_forbidden_strings_masked():
    cases = pandas.DataFrame([{"input": "q", "forbidden": "Schlüssel42"}])
    assert "['[masked]']" in evaluate(cases, agent=lambda _: ["Schlüssel42"]).results["reason"][0]


def test_hung_calls_release_their_concurrency_slots(hang):
    questions = "first", *(f"hang {n}" for n in range(8)), *"abcdefgh"
    evaluated = evaluate(
        make_cases(*questions),
        agent=lambda q: hang() if "hang" in q else "ok",
        timeout=0.6,
        concurrency=4,
    )
    assert (evaluated.cases.passed, evaluated.cases.unknown) == (9, 8)


def test_unresponsive_function_opens_the_circuit(hang):
    evaluated = evaluate(make_cases(*map(str, range(500))), agent=lambda _: hang(), timeout=0.05)
    assert evaluated.verdict == "inconclusive"
    assert "is not answering" in evaluated.details.stopped


def test_hung_function_does_not_block_process_exit():
    write_file("cases.csv", "input,expected\nhang,ok\nfine,ok\n")
    write_file(
        "agent.py",
        """
        import time
        from concurrent.futures import ThreadPoolExecutor

        print("loading")

        def answer(question):
            print("asked")
            if question == "hang":
                ThreadPoolExecutor().submit(time.sleep, 600).result()
            return "ok"
        """,
    )
    with start_cli(
        "run", "cases.csv", "--agent", "agent.py:answer", "--timeout", 1, "--json"
    ) as run:
        try:
            out, _ = run.communicate(timeout=120)
        finally:
            run.kill()
    assert run.returncode == 3
    assert out.count("\n") == 1 and '"passed": 1' in out


def test_async_calls_share_one_loop():
    loops = set()

    async def agent(_):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0.01)
        return "ok"

    assert evaluate(make_cases(*"abcdef"), agent=agent).passed
    assert len(loops) == 1

    async def evaluate_from_async_code():
        loops.clear()
        assert await aevaluate(make_cases(*"abc"), agent=agent)
        assert loops == {asyncio.get_running_loop()}

    asyncio.run(evaluate_from_async_code())


@dataclasses.dataclass
class Passage:
    page_content: str


@pytest.mark.parametrize(
    "returned",
    [
        Reply("ok", ("doc",), ((ToolCall("find", {"n": 1}),),), usage=Usage(3, 4)),
        {
            "answer": "ok",
            "contexts": "doc",
            "tool_calls": [
                {"type": "function", "function": {"name": "find", "arguments": '{"n": 1}'}}
            ],
            "input_tokens": 3,
            "output_tokens": 4,
        },
        SimpleNamespace(
            content="ok",
            contexts=[Passage("doc")],
            tool_calls=[{"name": "find", "args": {"n": 1}}],
            input_tokens=3,
            output_tokens=4,
        ),
    ],
)
def test_a_reply_may_carry_contexts_tool_calls_and_tokens(returned):
    cases = pandas.DataFrame({"input": ["a", "b"], "tools": ["find", "find, book"]})
    evaluated = evaluate(cases, agent=lambda _: returned)
    assert get_case_statuses(evaluated) == {"a": "PASS", "b": "FAIL"}
    [reply] = next(iter(evaluated.record.get_chunk(0).work_log.iter_transcripts())).replies
    assert (reply.text, reply.contexts, reply.usage) == ("ok", ("doc",), Usage(3, 4))
    assert reply.tool_calls == ((ToolCall("find", {"n": 1}),),)


def test_unsupported_return_value_fails_its_case():
    loop = {}
    loop["text"] = loop
    returned = [
        None,
        "",
        ["ok"],
        {"error": "timeout"},
        {"text": {"a": iter("ok")}},
        loop,
        Reply(text=5),
        iter("ok"),
    ]
    cases = pandas.DataFrame({"input": range(len(returned)), "forbidden": "secret"})
    evaluated = evaluate(cases, agent=lambda n: returned[int(n)])
    assert evaluated.cases.failed == len(returned)


def test_credentials_and_lone_surrogates_are_not_stored():
    key = register_secret("sk-function-0123456789")
    [reply] = get_only_transcript(
        evaluate(make_cases("a"), agent=lambda _: f"{key} \ud800")
    ).replies
    assert reply.text == "[credential removed] \ufffd"
    failure = get_only_transcript(evaluate(make_cases("a"), agent=lambda _: {}[key])).failure
    assert "KeyError: '[credential removed]'" in failure.message


def test_later_turns_receive_history_and_repeats_have_separate_conversations():
    histories = {}

    def agent(question, history, conversation_id):
        histories.setdefault(conversation_id, []).append([m["content"] for m in history])
        return question.upper()

    conversation = pandas.DataFrame(
        {"conversation": "c", "input": ["a", "b"], "expected": [None, "B"]}
    )
    assert evaluate(conversation, agent=agent, repeat=2).passed
    assert list(histories.values()) == [[[], ["a", "A"]]] * 2
    assert evaluate(conversation, agent=lambda messages: messages[-1]["content"]).passed


def test_function_without_history_parameter_warns(caplog):
    evaluate(pandas.DataFrame({"conversation": "c", "input": ["a", "b"], "answer": "a"}), agent=str)
    assert "takes no `history`" in caplog.text


@pytest.mark.parametrize(
    ("source", "agent", "cause"),
    [
        ("", "absent.py:f", "No such file"),
        ("", "agent.py", "--agent must be a URL, FILE.py:FUNCTION"),
        ("", "localhost:8000", "--agent must be a URL"),
        ("", "no_such_module:f", "no such module"),
        ("def ask(q): ...", "agent.py:f", "has no function 'f'; its functions are ask"),
        ("def f(:", "agent.py:f", "raised SyntaxError"),
        ("raise SystemExit(0)", "agent.py:f", "raised SystemExit"),
        ("f = 1", "agent.py:f", "not a function"),
        ("def f(q, client): ...", "agent.py:f", "takes (q, client), but must take the question"),
    ],
)
def test_a_function_that_cannot_be_called_exits_2(source, agent, cause):
    write_file("agent.py", source)
    result = cli("run", write_file("cases.csv", "input,expected\na,b"), "--agent", agent)
    assert result.code == 2
    assert cause in result.err


def test_function_can_import_sibling_modules_or_be_in_a_package(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_file("src/shop_words.py", "OK = 'ok'")
    write_file("src/agent.py", "from shop_words import OK\ndef answer(q): return OK")
    write_file("shop_package/__init__.py", "OK = 'ok'")
    write_file(
        "shop_package/bot.py", "from . import OK\nclass Bot:\n  ask = staticmethod(lambda q: OK)"
    )
    assert evaluate(make_cases("a"), agent="src/agent.py:answer").passed
    assert evaluate(make_cases("a"), agent="shop_package.bot:Bot.ask").passed


def test_only_an_unchanged_file_is_resumed():
    source = "import os\ndef answer(q): return os.environ['REPLY'] # 1"
    write_file("agent.py", source)
    run = "run", write_file("cases.csv", "input,expected\na,ok"), "--agent", "agent.py:answer"
    id = cli(*run, "--json").json["evaluation"]
    write_file("agent.py", source.replace("# 1", "# 2"))
    for result in cli(*run, "--resume"), cli("run", "--resume", id):
        assert result.code == 2 and "changed since" in result.err
    write_file("agent.py", source)
    os.environ["REPLY"] = "ok"
    assert cli("run", "--resume", id).code == 0


def test_only_the_same_callable_is_resumed():
    def agent(replies, _):
        return replies.pop()

    flaky = functools.partial(agent, replies := [])
    assert evaluate(make_cases("a"), agent=flaky).verdict == "inconclusive"
    with pytest.raises(InputError, match="changed since"):
        evaluate(make_cases("a"), agent=functools.partial(agent, ["ok"]), resume=True)
    replies.append("ok")
    assert evaluate(make_cases("a"), agent=flaky, resume=True).passed
