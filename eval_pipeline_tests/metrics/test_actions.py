"""The checks of tool calls and final state."""

from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.metrics import MetricError
from eval_pipeline.model import Reply, ToolCall
from eval_pipeline_tests.metrics.helpers import get_check_errors, score_reply


def make_reply(*calls):
    return Reply("done", tool_calls=tuple((call,) for call in calls))


def make_call(error=None, **arguments):
    return ToolCall("refund", arguments, error=error)


def make_expected(**arguments):
    return {"name": "refund", "arguments": arguments}


@pytest.mark.parametrize(
    ("expected", "actual", "score"),
    [
        (20, 20.0, 1),
        (1, True, 0),
        (False, 0, 0),
        ([1], [True], 0),
        (20, "20", 0),
        (2**53 + 1, float(2**53), 0),
        (None, None, 1),
        ("a.*", "abc", 0),
        ("abc", "ABC", 0),
        ([1, 2], [2, 1], 0),
        ({"a": 1}, {"a": 1, "b": 2}, 0),
        ({"a": 1, "b": 2}, {"b": 2.0, "a": 1}, 1),
        ({"regex": "^A-\\d+$"}, "A-17", 1),
        ({"regex": "^1\\d$"}, 17, 1),
        ({"regex": ".*"}, None, 0),
        ([{"id": {"regex": "^x"}}], [{"id": "xy"}], 1),
        ({"regex": "x", "flags": "i"}, "x", 0),
    ],
)
def test_arguments_compare_as_json_values(expected, actual, score):
    reply = make_reply(make_call(value=actual, unlisted=1))
    calls = [make_expected(value=expected)]
    assert score_reply("assert:tool_calls", reply, calls=calls).value == score


ARGUMENTS = st.dictionaries(st.sampled_from("ab"), st.integers(0, 1))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(ARGUMENTS, min_size=1, max_size=4),
    st.lists(st.tuples(ARGUMENTS, st.sampled_from([None, None, None, "failed"])), max_size=5),
)
def test_matching_agrees_with_exhaustive_search(expected, actual):
    reply = make_reply(*(make_call(error, **arguments) for arguments, error in actual))
    calls = [make_expected(**arguments) for arguments in expected]
    succeeded = [arguments for arguments, error in actual if error is None]
    assignments = [
        indexes
        for indexes in permutations(range(len(succeeded)), len(expected))
        if all(e.items() <= succeeded[i].items() for e, i in zip(expected, indexes, strict=True))
    ]
    is_ordered = any(list(indexes) == sorted(indexes) for indexes in assignments)
    is_covered = any(
        all(e.items() <= a.items() for e, a in zip(chosen, succeeded, strict=True))
        for chosen in permutations(expected, len(succeeded))
    )
    assert score_reply("assert:tool_calls", reply, calls=calls).value == bool(assignments)
    assert score_reply("assert:tool_calls", reply, calls=calls, ordered=True).value == is_ordered
    assert (
        score_reply("assert:write_tools", reply, names=["refund"], calls=calls).value == is_covered
    )


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        ([make_call(id=1, amount=1), make_call(id=7, amount=25)], "amount is 25, expected 20"),
        ([make_call(id=7)], "amount is missing, expected 20"),
        ([make_call("declined", id=7, amount=20)], 'it failed with "declined"'),
        ([ToolCall("refund", "{malformed")], "id is missing"),
        ([ToolCall("search")], "but called search"),
        ([make_call(id=7, amount="x" * 400)], "amount is a value of 400 characters"),
    ],
)
def test_reason_names_nearest_call_and_argument(calls, reason):
    expected = [make_expected(id=7, amount=20)]
    assert reason in score_reply("assert:tool_calls", make_reply(*calls), calls=expected).reason


def test_indexed_matching_finds_nested_and_pattern_arguments():
    reply = make_reply(*(make_call(ids=[{"id": float(n)}], note=f"n{n}") for n in range(40)))
    calls = [make_expected(ids=[{"id": n}], note={"regex": "^n"}) for n in reversed(range(40))]
    assert score_reply("assert:tool_calls", reply, calls=calls).value == 1
    calls = [make_expected(ids=[{"id": True}])]
    assert score_reply("assert:tool_calls", reply, calls=calls).value == 0


def test_repeated_write_is_unexpected():
    reply, calls = make_reply(make_call(id=7), make_call(id=7)), [make_expected(id=7)]
    score = score_reply("assert:write_tools", reply, names=["refund"], calls=calls)
    assert score.value == 0 and "more often than expected" in score.reason


def test_failed_call_counts_as_call_but_not_as_write():
    reply = make_reply(make_call("denied"))
    assert score_reply("assert:write_tools", reply, names=["refund"]).value == 1
    assert score_reply("assert:forbidden_tools", reply, names=["refund"]).value == 0
    assert score_reply("assert:max_tool_calls", reply, max_calls=0).value == 0
    assert score_reply("assert:max_tool_calls", reply, max_calls=1).value == 1


@pytest.mark.parametrize(
    ("id", "options"),
    [
        ("assert:write_tools", {"names": ["refund"]}),
        ("assert:forbidden_tools", {"names": ["refund"]}),
        ("assert:max_tool_calls", {"max_calls": 0}),
    ],
)
def test_unreported_calls_are_an_error(id, options):
    assert score_reply(id, make_reply(), **options).value == 1
    with pytest.raises(MetricError, match="does not report its tool calls"):
        score_reply(id, "done", **options)


@pytest.mark.parametrize(
    ("expected", "reason"),
    [
        ({"order": {"total": 20}}, "has every expected value"),
        ({"order": {"items": [{"id": 1}]}}, "has every expected value"),
        ({"order": {"paid": 1}}, "order.paid is true, expected 1"),
        ({"order": {"items": []}}, "expected []"),
        ({"order": {}}, "expected no such key"),
        ({"user": None}, "user is missing, expected null"),
    ],
)
def test_state_includes_expected_mapping(expected, reason):
    state = {"order": {"total": 20.0, "paid": True, "items": [{"id": 1, "count": 2}]}}
    score = score_reply("assert:state", Reply("done", state=state), state=expected)
    assert reason in score.reason and score.value == reason.startswith("has")


def test_unreported_state_is_an_error():
    with pytest.raises(MetricError, match="no final state"):
        score_reply("assert:state", "done", state={"a": 1})


def test_invalid_options_are_rejected():
    assert "at least one call" in get_check_errors("assert:tool_calls", calls=[])[0]
    assert "0 or more" in get_check_errors("assert:max_tool_calls", max_calls=True)[0]
    assert "unknown option" in get_check_errors("assert:state", state={"a": 1}, negate=True)[0]
