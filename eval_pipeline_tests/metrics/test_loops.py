"""`custom:loop_eval` on recorded Lightspeed conversations."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.metrics.loops import _compute_max_depth
from eval_pipeline.model import ToolCall
from eval_pipeline_tests.formats.lightspeed.support import (
    get_lightspeed_error,
    make_conversation,
    make_turn,
    write_lightspeed_files,
)

LOOP = "custom:loop_eval"


def make_calls(text):
    """Return one call per word: its first letter is the tool, and the rest its argument."""
    return [[{"tool_name": word[0], "arguments": {"x": word[1:]}}] for word in text.split()]


def make_loop_turn(calls, **options):
    metadata = {LOOP: {"threshold": 1, **options}}
    return make_turn(tool_calls=calls, turn_metrics=[LOOP], turn_metrics_metadata=metadata)


def test_scores():
    nested = [[{"tool_name": f"t{n}", "span_id": n, "parent_span_id": n - 1}] for n in range(11)]
    turns_and_scores = [
        (make_loop_turn([]), 1),
        (make_loop_turn(make_calls("a1 a1 b1 a1 a1")), 1),
        (make_loop_turn(make_calls("b1 a1 a1 a1")), 0.6667),
        (make_loop_turn(make_calls("a1 a2 a3 a4")), 0.3333),
        (make_loop_turn(make_calls("a1 a2 a3 a4"), soft_loop_threshold=5), 1),
        (make_loop_turn(make_calls("a1 " * 9)), 0),
        (make_loop_turn(nested[:10]), 1),
        (make_loop_turn(nested), 0.8),
    ]
    data = [make_conversation(f"c{n}", turn) for n, (turn, _) in enumerate(turns_and_scores)]
    turns = [make_turn(id, tool_calls=make_calls("a1 a1"), turn_metrics=[]) for id in "xy"]
    data.append(make_conversation("across_turns", *turns, conversation_metrics=[LOOP]))
    results = evaluate(**write_lightspeed_files(None, data)).record.get_chunk(0).results
    assert [r.score for r in results] == [score for _, score in turns_and_scores] + [1]
    assert results[2].reason.startswith("called a 3 times in a row with the same arguments")


@pytest.mark.parametrize("value", [0, "many", True, 2.5])
def test_invalid_limit_is_rejected(value):
    data = [make_conversation("c", make_loop_turn([], exact_loop_threshold=value))]
    assert "`exact_loop_threshold` must be a whole number" in get_lightspeed_error(None, data)


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=6))
def test_depth_equals_that_of_walking_each_chain(parents):
    def count_chain(index, visited):
        if index >= len(parents):
            return 0
        return 1 if index in visited else 1 + count_chain(parents[index], visited | {index})

    calls = [ToolCall("t", id=str(n), parent_id=str(parent)) for n, parent in enumerate(parents)]
    assert _compute_max_depth(calls) == max(count_chain(n, set()) for n in range(len(parents)))
