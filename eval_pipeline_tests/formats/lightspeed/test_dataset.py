import contextlib
import copy
import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.lightspeed import read_lightspeed
from eval_pipeline.model import InputError, Reply, Suite, ToolCall, Usage
from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    get_lightspeed_error,
    get_result_rows,
    load_lightspeed_suite,
    make_conversation,
    make_http_agent,
    make_turn,
    write_lightspeed_files,
    write_script,
)

CALL = {"tool_name": "get"}
LIVE = {"api": {}}


def load_single_turn(system=None, **fields):
    return (
        load_lightspeed_suite(system, [make_conversation("c", make_turn(**fields))])
        .cases[0]
        .turns[0]
    )


def test_unquoted_scalars_keep_source_text():
    suite = load_lightspeed_suite(
        data="""
        metadata: {dataset_version: 1.10, last_updated: 2026-03-04}
        conversations:
          - conversation_group_id: 007
            tag: [2026, no]
            turns:
              - turn_id: 1.10
                query: ${HOME} 12:30
                response: yes
                expected_response: 404
                expected_keywords: [[no, 1e3, 2026-03-04, 0x1F]]
                expected_tool_calls:
                  - - tool_name: get
                      arguments: {n: 3, x: 0.5, ok: true, v: 1.10, country: no, id: 007}
                turn_metrics: [assert:contains]
                turn_metrics_metadata: {assert:contains: {values: [404, off]}}
        """
    )
    [case] = suite.cases
    [loaded_turn] = case.turns
    assert (case.id, case.tags, loaded_turn.id) == ("007", ("2026", "no"), "1.10")
    assert (loaded_turn.query, loaded_turn.supplied.text) == ("${HOME} 12:30", "yes")
    assert loaded_turn.expected.responses == ("404",)
    assert loaded_turn.expected.keywords == (("no", "1e3", "2026-03-04", "0x1F"),)
    arguments = loaded_turn.expected.tool_calls[0][0][0].arguments
    assert json.dumps(arguments) == json.dumps(
        {"n": 3, "x": 0.5, "ok": True, "v": "1.10", "country": "no", "id": "007"}
    )
    assert loaded_turn.checks[0].options == {"values": ["404", "off"]}
    assert suite.outputs["dataset_metadata"]["dataset_version"] == "1.10"
    assert msgspec.json.decode(msgspec.json.encode(suite), type=Suite) == suite


def test_recorded_fields_become_supplied_reply():
    recorded_call = {
        "tool_name": "get",
        "arguments": {"a": 1},
        "result": "r",
        "error": "e",
        "id": "x",
    }
    supplied = load_single_turn(
        contexts=["one"],
        tool_calls=[[recorded_call]],
        api_input_tokens=5,
        agent_latency=1.5,
        time_to_first_token=0.25,
        openshift_agentic_run_status={"attempts": 2},
        proposal_phases=["analysis"],
    ).supplied
    assert supplied == Reply(
        "hello",
        ("one",),
        ((ToolCall("get", {"a": 1}, "r", "e"),),),
        usage=Usage(5, 0),
        latency=1.5,
        time_to_first_token=0.25,
        details={"proposal_status": {"attempts": 2}, "proposal_phases": ["analysis"]},
    )
    assert load_single_turn(tool_calls=[]).supplied.tool_calls == ()
    assert load_single_turn().supplied.tool_calls is None


@pytest.mark.parametrize("key", ["proposal_spec", "openshift_agentic_run_spec"])
def test_proposal_request_is_default_query(key):
    loaded_turn = load_single_turn(
        query=None, expected_execution_outcome="fixed", **{key: {"request": "fix"}}
    )
    assert (loaded_turn.query, loaded_turn.proposal_spec) == ("fix", {"request": "fix"})
    assert loaded_turn.expected.phase_outcomes == {"execution": "fixed"}


def test_two_levels_of_expected_calls_are_one_alternative():
    sequence = (ToolCall("get"),)
    assert load_single_turn(expected_tool_calls=[[CALL], [CALL]]).expected.tool_calls == (
        (sequence, sequence),
    )
    assert load_single_turn(expected_tool_calls=[[[CALL]], []]).expected.tool_calls == (
        (sequence,),
        (),
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expected_tool_calls": [CALL]}, "must be a list of sequences"),
        ({"expected_tool_calls": []}, "must be a list of sequences"),
        ({"expected_tool_calls": [[]]}, "must not start with []"),
        ({"expected_tool_calls": [[], [[CALL]]]}, "must not start with []"),
        ({"expected_tool_calls": [[CALL], []]}, "expected_tool_calls[1]: must not be empty"),
        ({"expected_tool_calls": [[[CALL]], [], []]}, "only one empty alternative"),
        ({"expected_tool_calls": [[CALL], [CALL], [{}]]}, "calls[2][0].tool_name: is required"),
        ({"expected_tool_calls": [[CALL | {"reslt": "x"}]]}, "did you mean 'result'?"),
        ({"expected_keywords": ["flat"]}, "expected_keywords[0]: must be a list"),
        ({"expected_keywords": [[" "]]}, "must not be blank"),
        ({"expected_keywords": [[]]}, "must not be empty"),
        ({"expected_response": ["a", ""]}, "expected_response[1]: must not be blank"),
        ({"expected_respnse": "x"}, "did you mean 'expected_response'?"),
        ({"query": None}, "query: is required"),
        ({"turn_metrics": ["rouge"]}, "must be a metric id"),
        ({"turn_metrics": ["nlp:roug"]}, "did you mean 'nlp:rouge'?"),
        ({"turn_metrics": ["nlp:rouge"]}, "nlp:rouge needs expected_response"),
        ({"turn_metrics": ["deepeval:knowledge_retention"]}, "is a conversation metric"),
        ({"turn_metrics_metadata": {KEYWORDS: {"threshold": 2}}}, "threshold: must be less"),
        ({"turn_metrics_metadata": {KEYWORDS: {"treshold": 1}}}, "did you mean 'threshold'?"),
        ({"turn_metrics_metadata": {"custom:keyword_eval": {}}}, f"did you mean {KEYWORDS!r}?"),
        ({"proposal_spec": {"a": 1}, "openshift_agentic_run_spec": {"a": 2}}, "keep one"),
        ({"response": None}, "needs response"),
        ({"agent_latency": -1}, "agent_latency"),
    ],
)
def test_invalid_turn_error_has_file_and_key_path(fields, message):
    error = get_lightspeed_error(data=[make_conversation("c", make_turn(**fields))])
    assert message in error
    assert error.startswith("data.yaml:") and ".turns[0]" in error


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("[]", "has no conversation"),
        ("conversation_group_id: c\nturns: []", "must be a list of conversations"),
        ("conversatons: []", "did you mean 'conversations'?"),
        ("- conversation_group_id: a\n  conversation_group_id: b", "is repeated"),
        ([make_conversation(tag=[" "])], "at least one name"),
        (
            [make_conversation(), make_conversation()],
            "[1] (c).conversation_group_id: 'c' is already",
        ),
        (
            [make_conversation("c", make_turn(), make_turn())],
            "turns[1] (t).turn_id: 't' is already",
        ),
        ([make_conversation(skip=True)], "every conversation is skipped"),
        ([make_conversation("c", make_turn(turn_metrics=[]))], "no conversation has a metric"),
    ],
)
def test_invalid_file_is_rejected(data, message):
    assert message in get_lightspeed_error(data=data)


def test_errors_of_both_files_are_listed_together():
    system = {"core": {"max_thread": 1}, "api": {"timeout": 0}, "storage": [{"type": "s3"}]}
    error = get_lightspeed_error(system, [make_conversation(tags=["a"], skip=True)]).splitlines()
    assert [line.split(": ")[1] for line in error] == [
        "core.max_thread",
        "api.timeout",
        "storage[0].type",
        "[0] (c).tags",
    ]


def test_invalid_data_can_become_error_rows():
    data = [
        make_conversation(
            "c",
            make_turn("1"),
            make_turn("2", turn_metrics=["nlp:rouge", "no:such"]),
            make_turn("1"),
        ),
        make_conversation("c"),
        make_conversation("d"),
    ]
    evaluated = evaluate(**write_lightspeed_files({"core": {"fail_on_invalid_data": False}}, data))
    assert get_result_rows(evaluated) == [
        ("c", "1", "PASS"),
        ("c", "2", "ERROR"),
        ("c", "2", "ERROR"),
        ("c", "1 (repeat 2)", "ERROR"),
        ("c (repeat 2)", "t", "ERROR"),
        ("d", "t", "PASS"),
    ]
    assert evaluated.verdict == "inconclusive"
    assert len(evaluated.record.suite.warnings) == 4


def test_scripts_resolve_relative_to_data_file_and_keep_their_mode(monkeypatch):
    Path("elsewhere").mkdir()
    options = write_lightspeed_files(
        LIVE, [make_conversation(setup_script=write_script("up.sh", ""))]
    )
    monkeypatch.chdir("elsewhere")
    suite = read_lightspeed(Inputs(**{name: f"../{path}" for name, path in options.items()}))
    assert suite.cases[0].setup_script == str(Path("../up.sh").resolve())

    Path("plain.sh").touch(0o644)
    data = [make_conversation(setup_script="plain.sh", cleanup_script="gone.sh")]
    lenient = LIVE | {"core": {"fail_on_invalid_data": False}}
    error = get_lightspeed_error(lenient, data)
    assert "plain.sh is not executable" in error and "there is no file" in error
    assert Path("plain.sh").stat().st_mode & 0o111 == 0
    assert load_lightspeed_suite(None, data).cases  # offline, no script runs


def iter_key_paths(tree, key_path=()):
    yield key_path
    if isinstance(tree, dict | list):
        for segment in tree if isinstance(tree, dict) else range(len(tree)):
            yield from iter_key_paths(tree[segment], (*key_path, segment))


FULL_FILES = {
    "system": {
        "core": {"max_threads": 2},
        "llm_pool": {"models": {"j": {"provider": "openai", "parameters": {"top_p": 1}}}},
        "judge_panel": {"judges": ["j"], "enabled_metrics": ["geval:x"]},
        "agents": {
            "default": {"agent": ["a", "p"], "agent_config": {"timeout": 5}},
            "a": make_http_agent(mcp_headers={"servers": {"s": {"env_var": "X"}}}),
            "agents": {"p": {"type": "proposal", "namespace": "n"}},
        },
        "metrics_metadata": {
            "turn_level": {KEYWORDS: {"default": True}, "custom:tool_eval": {"ordered": True}},
            "conversation_level": {"geval:x": {"criteria": "c", "default": True}},
        },
        "quality_score": {"metrics": [KEYWORDS]},
        "storage": [{"type": "sqlite", "database": "d"}],
        "environment": {"SOME_NAME": "v"},
    },
    "data": [
        make_conversation(
            "c",
            make_turn(
                expected_tool_calls=[[CALL | {"arguments": {"a": 1}}]],
                expected_response="r",
                turn_metrics=[KEYWORDS, "custom:tool_eval"],
                turn_metrics_metadata={KEYWORDS: {"threshold": 1}},
                proposal_spec={"request": "r"},
            ),
            tag="a",
            agent="a",
            agent_config={"a": {"model": "m"}},
        )
    ],
}
LEAVES = st.sampled_from([None, "", " ", "a", "x:y", "no", 0, -1, 1.5, True, 10**30])
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["a", "type", "agent", "threshold"]), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=200)
@given(st.sampled_from([key_path for key_path in iter_key_paths(FULL_FILES) if key_path]), VALUES)
def test_any_value_at_any_key_loads_or_raises_input_error(key_path, value):
    node = files = copy.deepcopy(FULL_FILES)
    for segment in key_path[:-1]:
        node = node[segment]
    node[key_path[-1]] = value
    with contextlib.suppress(InputError):
        suite = load_lightspeed_suite(**files)
        assert msgspec.json.decode(msgspec.json.encode(suite), type=Suite).cases == suite.cases
