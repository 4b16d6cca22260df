import itertools
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from eval_pipeline.agents.lightspeed_replies import read_query
from eval_pipeline.metrics import MetricError, patterns
from eval_pipeline.model import Expected, Reply, ToolCall
from eval_pipeline_tests.metrics.helpers import get_check_errors, get_check_warnings, score_reply

TOOL_EVAL = "custom:tool_eval"


def make_calls(*values):
    return tuple((ToolCall("get", {"x": value}),) for value in values)


def score_calls(expected, actual, **options):
    return score_reply(
        TOOL_EVAL, Reply(tool_calls=actual), Expected(tool_calls=(expected,)), **options
    )


@pytest.mark.parametrize(
    ("expected", "actual", "matches"),
    [
        (3, 30, False),
        (3, "3", True),
        (1, True, False),
        (None, None, True),
        ("0.50", 0.5, True),
        ("1.10", "1.1", False),
        (["a"], ["zzz"], False),
        (["a"], "a", False),
        (["a"], ["a", "b"], False),
        (["a.*", 2], ["abc", 2], True),
        ({"a": 1, "b": "^x+"}, {"b": "xx", "a": 1}, True),
        ({"a": 1}, {"a": 1, "b": 2}, False),
        ({"a": "prod"}, {"a": "nonprod"}, False),
        ("a+b (c)", "a+b (c)", True),
        ("*.log", "*.log", True),
        ("*.log", "app.log", False),
        ("5m", "15m", False),
        ("v1.2", "v1x2", False),
        ("", "anything", False),
        (".*prod.*", "first\nnonprod", True),
        (".*web.*", {"tier": "web"}, True),
        ("up{e}", "down", False),
        ("up{e}", "sum(up{e})", False),
        ("^up{e}", "up{e} > 0", True),
        ("a+b", "aab", False),
        ("colou?r", "color", False),
        ("(?:colou?r)", "color", True),
        ("$5", "$50", False),
        ("[a-z]+", "cart", True),
        ("id-[A-Fa-f0-9_-]", "id-c", True),
        ("a{2}", "aa", True),
        ("[high-priority]", "h", False),
        ('["us-east"]', '["eu-west"]', False),
        ('["a","b"]', '["a", "b"]', True),
        ('{"a": 1}', {"a": 1.0}, True),
        (20, "20.0", True),
        ("20", 20.0, True),
        (20.5, 20, False),
        (-0.5, "-.50", True),
        (10**20 + 1, 1e20, False),
        ("007", 7, False),
        ("false", False, True),
        (False, "true", False),
        (False, 0, False),
        ("true|false", True, True),
        (".*", None, False),
        (None, "x", False),
        ({"a": 1}, {"a": 1, "b": None}, False),
    ],
)
def test_values(expected, actual, matches):
    assert score_calls(make_calls(expected), make_calls(actual)).value == matches


@given(
    st.lists(st.sampled_from([*"ae1{},*?+|^$\\", ".*", "(a)", "{e}", "{1}", "[{]"]), max_size=6),
    st.text("ae1{},\n", max_size=6),
)
def test_patterns_match_like_python_re(pieces, text):
    pattern = "".join(pieces)
    assume(pattern != text)
    try:
        is_match = re.search(pattern, text) is not None
    except re.error:
        is_match = False
    assert patterns.Matcher().matches_value(pattern, text, search_plain=True) == is_match


@given(
    st.lists(st.sampled_from(["a", "b", "a|b", "b|c", ".*"]), min_size=1, max_size=4),
    st.lists(st.sampled_from("abc"), max_size=5),
    st.booleans(),
    st.booleans(),
)
def test_every_mode_agrees_with_trying_every_pairing(expected, actual, ordered, full_match):
    choose = itertools.combinations if ordered else itertools.permutations
    has_matching = any(
        all(map(re.search, expected, c, strict=False)) for c in choose(actual, len(expected))
    )
    has_matching &= not full_match or len(expected) == len(actual)
    result = score_calls(
        make_calls(*expected), make_calls(*actual), ordered=ordered, full_match=full_match
    )
    assert result.value == has_matching


def test_unordered_matching_reassigns_a_wildcard_pattern():
    assert (
        score_calls(make_calls(".*", "a|b", "a"), make_calls("a", "b", "c"), ordered=False).value
        == 1
    )


def test_unordered_matching_rejects_two_patterns_that_match_only_one_call():
    result = score_calls(make_calls(".*", "a", "a"), make_calls("a", "b", "c"), ordered=False)
    assert result.value == 0 and "one call cannot match twice" in result.reason


@pytest.mark.parametrize("full_match", [True, False])
def test_an_empty_alternative_matches_only_a_turn_with_no_calls(full_match):
    expected = Expected(tool_calls=(make_calls("a"), ()))
    for actual, value in [(None, 1), ((), 1), (make_calls("b"), 0)]:
        assert (
            score_reply(TOOL_EVAL, Reply(tool_calls=actual), expected, full_match=full_match).value
            == value
        )
    assert score_calls(make_calls("a"), (), full_match=full_match).value == 0


def test_a_result_is_searched_even_for_plain_text():
    def score_call(**actual):
        return score_calls(
            ((ToolCall("get", result="OOM"),),), ((ToolCall("get", **actual),),)
        ).value

    assert score_call(result="reason: OOMKilled") == 1
    assert (
        score_call(result="Evicted")
        == score_call()
        == score_call(result="OOM", error="denied")
        == 0
    )


def test_a_near_miss_says_how_to_write_the_pattern():
    assert 'write ".*shop.*"' in score_calls(make_calls("shop"), make_calls("shop-dev")).reason


def test_an_invalid_pattern_is_named_at_load_and_does_not_stop_the_run():
    expected = Expected(tool_calls=(make_calls({"files": ["*.log$"]}, ".*"),))
    [warning] = get_check_warnings(TOOL_EVAL, expected)
    assert "*.log$ is not a valid pattern" in warning
    assert get_check_errors(TOOL_EVAL, expected) == []


def test_literal_argument_with_metacharacters_warns():
    [warning] = get_check_warnings(
        TOOL_EVAL, Expected(tool_calls=(make_calls("Lamp (red)", "v1.2", "a|b"),))
    )
    assert "Lamp (red) has regex metacharacters but is compared as literal text" in warning


def test_near_miss_hint_is_a_pattern_that_matches():
    reason = score_calls(make_calls("Lamp (red)"), make_calls("Lamp (red) XL")).reason
    assert score_calls(make_calls(reason.split('"')[-2]), make_calls("Lamp (red) XL")).value == 1


@pytest.mark.parametrize(
    ("arguments", "allow_extra_arg", "expected_score"),
    [
        ({"x": 1, "y": 2}, True, 1),
        ({"x": 1, "y": 2}, False, 0),
        ({"y": 2}, True, 0),
        ({"x": 2}, True, 0),
    ],
)
def test_allow_extra_arg_frees_only_unlisted_arguments(arguments, allow_extra_arg, expected_score):
    actual = ((ToolCall("get", arguments),),)
    assert (
        score_calls(make_calls(1), actual, allow_extra_arg=allow_extra_arg).value == expected_score
    )


def test_failed_call_does_not_satisfy_tools():
    failed, succeeded = (ToolCall("pay", error="denied"),), (ToolCall("pay"),)
    result = score_reply("assert:tools", Reply(tool_calls=(failed,)), names=["pay"])
    assert (result.value, result.reason) == (0, "every call to pay ended in an error")
    assert (
        score_reply("assert:tools", Reply(tool_calls=(failed, succeeded)), names=["pay"]).value == 1
    )


def test_query_reply_joins_tool_results_by_id():
    body = {
        "response": "ok",
        "conversation_id": "c",
        "tool_calls": [{"id": n, "name": "get"} for n in "1223"],
        "tool_results": [
            {"id": "2", "status": "failure", "content": "denied"},
            {"id": "2", "status": "success", "content": "second try"},
            {"id": 1, "status": "success", "content": "ready"},
        ],
    }
    outcomes = [(call.result, call.error) for [call] in read_query(body).tool_calls]
    assert outcomes == [("ready", None), ("denied", "denied"), ("second try", None), (None, None)]


def test_exponential_search_times_out():
    with pytest.raises(MetricError, match=r"took over 0\.05 s; simplify it"):
        patterns.Matcher(timeout_seconds=0.05).matches_value("^(a|aa)+$", "a" * 200 + "!")


def test_short_searches_share_one_timeout():
    clock = itertools.count(step=100).__next__  # each search takes 100 s
    matcher = patterns.Matcher(timeout_seconds=250, clock=clock)
    assert all(matcher.matches_value("^a+", "a") for _ in range(3))
    with pytest.raises(MetricError, match="simplify it"):
        matcher.matches_value("^a+", "a")


def test_flags_that_cannot_be_combined_make_an_invalid_pattern():
    [warning] = patterns.find_pattern_warnings("(?a)(?u)x")
    assert "incompatible" in warning


def test_wildcard_pattern_handles_a_long_line():
    assert score_calls(make_calls(r".*\d+ms.*"), make_calls("word " * 200_000)).value == 0


@pytest.mark.parametrize(
    "pattern",
    [
        "a{20000}",
        "((a{50}){50}){50}",
        "((a{50}[)]){50}){50}",
        "((a{50}(?#()){50}){50}",
        "((a{50}[[:alpha:])][[:alpha:](]){50}){50}",
        "(" * 15 + "a" + ")+" * 15,
    ],
)
def test_pattern_with_too_many_repeats_is_not_compiled(pattern):
    [warning] = patterns.find_pattern_warnings(pattern, search_plain=True)
    assert "over 10,000 repeats" in warning


def test_sequential_repeat_counts_are_accepted():
    pattern = r"sha256:[0-9a-f]{64} (\w{8}-(\w{4}-){3}\w{12}) .{0,100000}"
    assert not list(patterns.find_pattern_warnings(pattern))
