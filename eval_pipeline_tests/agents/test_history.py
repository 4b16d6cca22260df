"""Sending the messages before a case's question to each kind of agent."""

import pytest

from eval_pipeline import InputError, evaluate, rescore

CALL = {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"id":7}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Find 7"},
    {"role": "assistant", "content": "Wait", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "lost"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "lost"},
    {"role": "user", "content": "And now?"},
]
CASES = [{"messages": MESSAGES, "contains": "now", "not_contains": "Wait"}]


def test_openai_endpoint_receives_the_messages_as_written(server, tmp_path):
    result = evaluate(CASES, store=tmp_path, agent=server.url, route="gpt-4o-mini", max_cost=1)
    assert result.passed and server.requests[0].body["messages"] == MESSAGES
    assert rescore(result.evaluation, CASES, store=tmp_path).passed
    assert not rescore(result.evaluation, [CASES[0] | {"contains": "Wait"}], store=tmp_path).passed


def test_anthropic_endpoint_receives_tool_blocks_with_unique_ids(server, tmp_path):
    messages = [*MESSAGES[:5], MESSAGES[5] | {"is_error": True}, MESSAGES[6]]
    cases = [CASES[0] | {"messages": messages}]
    assert evaluate(cases, store=tmp_path, agent=server.url, api="Anthropic").passed
    body = server.requests[0].body
    blocks = [m["content"][0] for m in body["messages"] if isinstance(m["content"], list)]
    assert body["system"] == "Be brief"
    assert blocks == [
        {"type": "tool_use", "id": "toolu_3_0", "name": "find", "input": {"id": 7}},
        {"type": "tool_result", "tool_use_id": "toolu_3_0", "content": "lost"},
        {"type": "tool_use", "id": "toolu_4_0", "name": "find", "input": {"id": 7}},
        {"type": "tool_result", "tool_use_id": "toolu_4_0", "content": "lost", "is_error": True},
    ]


def test_function_receives_history(tmp_path):
    def answer(question, history):
        return question if history == MESSAGES[:-1] else "wrong history"

    assert evaluate(CASES, store=tmp_path, agent=answer).passed


def test_agent_that_cannot_take_history_is_refused(tmp_path):
    config = tmp_path / "bot.yaml"
    config.write_text("url: http://127.0.0.1:1\nbody: {q: '{{input}}'}\nreply: {text: a}")
    for options, message in [
        ({"agent": lambda question: question}, "needs a `history` or `messages` parameter"),
        ({"agent": str(config)}, "agent bot: .* its body must send"),
        ({"agent": "http://127.0.0.1:1", "api": "A2A"}, "the a2a driver cannot send them"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(CASES, store=tmp_path, **options)
