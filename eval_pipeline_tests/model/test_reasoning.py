"""Reasoning is split from the answer, for every source of replies."""

from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.agents.lightspeed_replies import read_response
from eval_pipeline.judges.answers import find_answer
from eval_pipeline.model import Reply, Transcript, Trial
from eval_pipeline.model.reasoning import split_reasoning

EMPTY_TRANSCRIPT = Transcript("id", Trial("agent", 1, "case"), datetime(2027, 1, 1, tzinfo=UTC))
FRAGMENTS = ["<think>", "</think>", "`", "```\n", "\n", " ", "a", '"', "{", "}", "~~~"]


@pytest.mark.parametrize(
    ("text", "answer", "reasoning"),
    [
        ("<think>Maybe Paris? No.</think>Lyon", "Lyon", "Maybe Paris? No."),
        ("\n<THINKING>\nParis?\n</THINKING>\n\nLyon\n", "Lyon", "Paris?"),
        ("Paris? No.\n</think>\nLyon", "Lyon", "Paris? No."),
        ("[THINK]Paris?[/THINK]Lyon", "Lyon", "Paris?"),
        ("◁think▷Paris?◁/think▷Lyon", "Lyon", "Paris?"),
        ("<thought>Paris?</thought>Lyon", "Lyon", "Paris?"),
        ("<reasoning>Paris?</reasoning>Lyon", "Lyon", "Paris?"),
        (
            "<|channel|>analysis<|message|>Paris?<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Lyon",
            "Lyon",
            "Paris?",
        ),
        ("<think>a</think>One. <think>b</think>Two.", "One. Two.", "a\n\nb"),
        ("<think>a</think>b</think>Lyon", "Lyon", "a\n\nb"),
        ("<think>\n\n</think>\n\nLyon", "Lyon", ""),
        ('<think>Say "no"</think>"Lyon"', '"Lyon"', 'Say "no"'),
        ("<think>Run `a`</think>`ls`", "`ls`", "Run `a`"),
        ("A <think> tag. <think>Hmm</think>Done", "A <think> tag. Done", "Hmm"),
        ("<think>Maybe Paris", "", "Maybe Paris"),
        ("Lyon. <think>Or Paris", "Lyon.", "Or Paris"),
        ("<think>Paris</think>", "", "Paris"),
        ("<think>a ` b</think>Use `</think> x`", "Use `</think> x`", "a ` b"),
        ("<think>\n```\na</think>\n```\n<think>\n```", "```\n<think>\n```", "```\na"),
        ("<think>Is `</think>` Paris?</think>Lyon", "Lyon", "Is `</think>` Paris?"),
        ('<think>a</think>{"b": "c </think> d"}', '{"b": "c </think> d"}', "a"),
    ],
)
def test_reasoning_is_split_from_answer(text, answer, reasoning):
    assert split_reasoning(text) == (answer, reasoning)


@pytest.mark.parametrize(
    "text",
    [
        " Paris \n",
        "<result><city>Lyon</city><reasoning>It is nearer.</reasoning></result>",
        "Strip `<think>...</think>` first.",
        "Like this:\n```xml\n<think>a</think>\nb\n```\nDone.",
        'It ends at "</think>", always.',
        "The <think> tag opens it.",
        '{"reason": "it has a stray </think> Score: 1", "score": 0}',
    ],
)
def test_quoted_tag_is_part_of_answer(text):
    assert split_reasoning(text) == (text, "")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_split_is_idempotent_and_loses_no_content(text):
    reply = Reply(text).separate_reasoning()
    assert reply.separate_reasoning() == reply
    assert reply.received_text == text
    assert (reply.text + reply.reasoning).count("a") == text.count("a")


def test_transcript_splits_on_replace_and_on_decode():
    raw = Reply("<think>Paris?</think>Lyon", reasoning="field")
    expected = (Reply("Lyon", reasoning="field\n\nParis?", raw_text=raw.text),)
    assert msgspec.structs.replace(EMPTY_TRANSCRIPT, replies=(raw,)).replies == expected
    stored = msgspec.to_builtins(EMPTY_TRANSCRIPT) | {"replies": [msgspec.to_builtins(raw)]}
    assert msgspec.json.decode(msgspec.json.encode(stored), type=Transcript).replies == expected


def test_judge_draft_before_closing_tag_is_ignored():
    assert find_answer('Draft: {"score":1}. No.</think> Score: 0', "prompt")["score"] == 0


def test_responses_reasoning_item_is_reasoning():
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Paris?"}]}
    reply = read_response({"output_text": "Lyon", "conversation": "c", "output": [item]})
    assert (reply.received_text, reply.reasoning) == ("Lyon", "Paris?")
