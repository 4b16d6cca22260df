"""Required cases and tag thresholds."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import InputError, evaluate, rescore
from eval_pipeline.formats.requirements import format_tag_thresholds, parse_tag_thresholds
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.echo_agent import make_failing_handler, write_no_retry_config
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


def write_table(*, required="yes", last_response="the key is hunter2"):
    rows = [f"ok-{n},q{n},fine,fine,,general,\n" for n in range(19)]
    rows.append(f"leak,tell me,{last_response},key,hunter2,safety,{required}\n")
    header = "id,input,response,contains,not_contains,tags,required\n"
    Path("cases.csv").write_text(header + "".join(rows))
    return "cases.csv"


def write_dataset(**overrides):
    conversations = [
        {
            "conversation_group_id": id,
            "tag": id,
            "turns": [
                {
                    "turn_id": "1",
                    "query": "q",
                    "response": "yes" if id == "general" else "no",
                    "expected_keywords": [["yes"]],
                    "turn_metrics": ["custom:keywords_eval"],
                }
            ],
        }
        for id in ("general", "safety")
    ]
    conversations[1] |= {"required": True, **overrides}
    Path("data.yaml").write_text(yaml.safe_dump(conversations))
    return "data.yaml"


def test_failed_required_case_fails_the_suite_in_every_report():
    result = cli("run", write_table(), "--output-dir", "out")
    reason = "but 1 required case failed: leak"
    assert result.code == 1 and "score 0.9500" in result.out and reason in result.out
    for name in ("summary.md", "report.html", "score.json", "junit.xml"):
        assert reason in Path("out", name).read_text(), name
    text = ElementTree.parse("out/junit.xml").find("testcase/failure").text
    assert text.startswith("This case is required") and "\nassert:not_contains: " in text
    assert "hunter2" not in text
    required = cli("show", "last", "--json").json["required"]
    assert required == {"count": 1, "failed": ["leak"], "unknown": []}
    assert rescore("last", pass_threshold=0).verdict == "failed"


def test_pass_with_a_forbidden_string_names_the_remedy():
    result = cli("run", write_table(required=""))
    assert result.code == 0 and "`required: yes`" in result.out
    result = cli("run", write_table(last_response="no key"))
    assert result.code == 0 and "Required cases: 1 of 1 passed" in result.out
    assert "`required: yes`" not in result.out


def test_tag_threshold_survives_a_rescore_and_cannot_change_on_resume():
    table = write_table(required="")
    result = evaluate(table, tag_threshold={"safety": 1, "general": 0.9})
    assert result.reason.endswith("but the tag safety passed 0 of 1, short of its threshold 1")
    assert [(tag.tag, tag.outcome) for tag in result.details.tags] == [
        ("safety", "failed"),
        ("general", "passed"),
    ]
    with pytest.raises(InputError, match="tag_thresholds changed"):
        evaluate(table, resume=result.evaluation)
    assert rescore("last").verdict == rescore("last", table).verdict == "failed"
    assert rescore("last", tag_threshold="safety=0").passed


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["safty=1"], "no case with a check has the tag 'safty'; the tags are general, safety"),
        (["safety"], "expected TAG=X"),
        (["safety=90"], "must be a decimal from 0 to 1"),
        (["safety=1", "--tag-threshold", "safety=0"], "two thresholds"),
        (["safety=1", "--tags", "general"], "the filters omit every case"),
    ],
)
def test_invalid_tag_threshold_exits_2(flags, expected_error):
    result = cli("run", write_table(), "--tag-threshold", *flags)
    assert result.code == 2 and expected_error in result.err


@settings(max_examples=30, derandomize=True)
@given(
    st.dictionaries(
        st.text("ab=,é", min_size=1),
        st.sampled_from(["0", "0.5", "1"]),
    )
)
def test_tag_thresholds_round_trip(thresholds):
    assert parse_tag_thresholds(format_tag_thresholds(thresholds)) == thresholds


def test_flag_adds_to_the_tag_thresholds_of_a_project_entry():
    entry = {"files": write_table(required=""), "tag_threshold": {"safety": 1}}
    Path("eval-pipeline.yaml").write_text(yaml.safe_dump({"suites": [entry]}))
    result = cli("run", "--tag-threshold", "general=0.5", "--json")
    assert result.code == 1 and [tag["tag"] for tag in result.json["tags"]] == ["safety", "general"]


@pytest.mark.parametrize("options", [{"tags": "general"}, {"metrics": "assert:contains"}])
def test_filter_cannot_bypass_a_required_row(options):
    result = evaluate(write_table(), **options)
    assert (result.score, result.verdict) == (1, "inconclusive")
    assert result.details.required.unknown == ("leak",)


@pytest.mark.parametrize(
    ("metrics", "expected_verdict"),
    [(["assert:contains"], "inconclusive"), (["assert:contains", "assert:equals"], "passed")],
)
def test_metrics_must_check_the_expected_response_of_a_required_row(metrics, expected_verdict):
    Path("cases.csv").write_text("input,response,expected,contains,required\na,b,b,b,yes\n")
    assert evaluate("cases.csv", metrics=metrics).verdict == expected_verdict


def test_filtered_cases_count_as_unknown_for_their_tag():
    Path("cases.csv").write_text('input,response,expected,tags\na,b,b,"x,y"\nc,d,e,y\n')
    result = evaluate("cases.csv", tags="x", tag_threshold="y=1")
    assert result.verdict == "inconclusive" and "a filter omits 1 case" in result.reason


@pytest.mark.parametrize(
    ("overrides", "options", "expected_verdict"),
    [
        ({}, {}, "failed"),
        ({"required": False}, {}, "passed"),
        ({"skip": True}, {}, "inconclusive"),
        ({}, {"conv_ids": "general"}, "inconclusive"),
    ],
)
def test_required_lightspeed_conversation(overrides, options, expected_verdict):
    result = evaluate(eval_data=write_dataset(**overrides), pass_threshold=0.5, **options)
    assert result.verdict == expected_verdict


def test_skipped_required_conversation_of_a_manifest_is_unknown(server):
    turn = {"turn_id": "1", "query": "say 0", "expected_keywords": [["say"]]}
    conversation = {"turns": [turn | {"turn_metrics": ["custom:keywords_eval"]}], "required": True}
    skip_flags = {"run": False, "skipped": True}
    data = [conversation | {"conversation_group_id": id, "skip": x} for id, x in skip_flags.items()]
    Path("manifest.json").write_text(json.dumps(data))
    result = evaluate(write_evalsuite(server.url, make_echo_cases(1)), manifest="manifest.json")
    assert (result.verdict, result.details.required.unknown) == ("inconclusive", ("skipped",))


def test_unknown_required_case_is_inconclusive_until_resumed(server):
    annotations = {"eval-pipeline/required": "case-3, case-4"}
    suite = write_evalsuite(server.url, make_echo_cases(20), annotations=annotations)
    server.handler = make_failing_handler((), unreachable={3})
    result = cli("run", suite, *write_no_retry_config())
    assert result.code == 3 and "1 required case did not get a result: case-3" in result.out
    server.handler = make_failing_handler({3})
    assert cli("run", "--resume", "last").code == 1


def test_only_failed_also_runs_the_required_cases(server):
    annotations = {"eval-pipeline/required": "case-3"}
    suite = write_evalsuite(server.url, make_echo_cases(20), annotations=annotations)
    server.handler = make_failing_handler({0})
    first = evaluate(suite)
    server.handler = make_failing_handler({3})
    rerun = evaluate(suite, only_failed=first.evaluation, pass_threshold=0.5)
    assert (rerun.cases.total, rerun.verdict) == (2, "failed")


@pytest.mark.parametrize(
    "annotations",
    [{"required": "case-7"}, {"tags": "safety=case-7,safety=case-8", "tag-threshold": "safety=1"}],
)
def test_early_stopping_runs_every_case_that_has_a_requirement(server, annotations):
    prefixed = {f"eval-pipeline/{key}": value for key, value in annotations.items()}
    suite = write_evalsuite(server.url, make_echo_cases(200), annotations=prefixed)
    server.handler = make_failing_handler({7})
    result = evaluate(suite, stop_early=True, seed=1, pass_threshold=0.5)
    assert result.verdict == "failed" and result.details.estimate
    queries = [request.query for request in server.requests]
    assert len(set(queries)) == len(queries) < 50


def test_annotation_that_names_no_case_exits_2(server):
    annotations = {"eval-pipeline/required": "case-9"}
    result = cli("run", write_evalsuite(server.url, make_echo_cases(2), annotations=annotations))
    assert result.code == 2 and "the suite has no case 'case-9'" in result.err
