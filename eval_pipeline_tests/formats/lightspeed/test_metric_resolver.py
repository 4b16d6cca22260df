from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.naming import derive_suite_name
from eval_pipeline.model import Check
from eval_pipeline_tests.formats.lightspeed.support import (
    KEYWORDS,
    get_lightspeed_error,
    get_result_rows,
    load_lightspeed_suite,
    make_conversation,
    make_turn,
    write_lightspeed_files,
)

ROUGE, BLEU = "nlp:rouge", "nlp:bleu"
TAGGED = [
    make_conversation("a", tag="smoke"),
    make_conversation("b", tag=[" slow ", "billing"]),
    make_conversation("c", make_turn(turn_metrics=[KEYWORDS, ROUGE], expected_response="hello")),
    make_conversation("d", tag="smoke", skip=True, skip_reason="flaky"),
]


def make_system_config(turn_level, **sections):
    return {"metrics_metadata": {"turn_level": turn_level}, **sections}


def load_checks(system, *turns, **fields):
    turns = [make_turn(str(n), expected_response="hello", **t) for n, t in enumerate(turns)]
    return [
        t.checks
        for t in load_lightspeed_suite(system, [make_conversation("c", *turns, **fields)])
        .cases[0]
        .turns
    ]


def test_metric_list_replaces_defaults():
    system = make_system_config({ROUGE: {"default": True}, BLEU: None, KEYWORDS: {"default": True}})
    checks_by_turn = load_checks(
        system, *({"turn_metrics": ids} for ids in (None, [], [BLEU, ROUGE, BLEU]))
    )
    assert [[c.metric for c in turn] for turn in checks_by_turn] == [
        [ROUGE, KEYWORDS],
        [],
        [BLEU, ROUGE],
    ]


def test_quality_score_enables_default_metrics():
    system = make_system_config(
        {ROUGE: {}, BLEU: {}}, quality_score={"metrics": [BLEU], "default": True}
    )
    assert load_checks(system, {"turn_metrics": None}) == [(Check(BLEU),)]


def test_options_merge_per_key():
    system = make_system_config(
        {ROUGE: {"threshold": 0.1, "rouge_type": "rouge1", "description": "d"}}
    )
    turn_overrides = {ROUGE: {"rouge_type": "rougeL", "description": None, "threshold": None}}
    assert load_checks(
        system,
        {"turn_metrics": [ROUGE]},
        {"turn_metrics": [ROUGE], "turn_metrics_metadata": turn_overrides},
        conversation_metrics_metadata={ROUGE: {"threshold": 0.9, "rouge_type": "rouge2"}},
    ) == [
        (Check(ROUGE, 0.9, {"rouge_type": "rouge2", "description": "d"}),),
        (Check(ROUGE, 0.9, {"rouge_type": "rougeL"}),),
    ]


def test_turns_with_identical_metrics_share_check_object():
    first, second = load_checks(make_system_config({KEYWORDS: {"threshold": 1}}), {}, {})
    assert first[0] is second[0]


@pytest.mark.parametrize(
    ("listed", "declared"),
    [
        ("ragas:context_precision_with_reference", "ragas:context_precision"),
        ("ragas:context_precision_without_reference", "ragas:context_utilization"),
        ("custom:proposal_status", "custom:openshift_agentic_run_status"),
        ("custom:openshift_agentic_run_status", "custom:proposal_status"),
        ("deepeval:tone", "geval:tone"),
    ],
)
def test_metric_alias_keeps_its_id_and_inherits_options(listed, declared):
    fields = {"contexts": ["x"], "expected_proposal_status": {"phase": "Completed"}}
    options = {"criteria" if declared.startswith("geval:") else "description": "c"}
    system = make_system_config({declared: {"threshold": 0.9, **options}})
    [[check]] = load_checks(system, {"turn_metrics": [listed], **fields})
    assert check == Check(listed, 0.9, options)


def test_listed_metric_must_be_declared_at_its_level():
    system = {"metrics_metadata": {"conversation_level": {KEYWORDS: {}}}}
    data = [make_conversation("c", make_turn(turn_metrics_metadata={KEYWORDS: {"threshold": 1}}))]
    assert "is not in metrics_metadata.turn_level of system.yaml" in get_lightspeed_error(
        system, data
    )
    assert load_checks(system, {"turn_metrics": ["assert:answered"]}) == [
        (Check("assert:answered"),)
    ]


def test_invalid_unused_metric_entry_loads():
    unused = {"geval:empty": {}, "no:such": {"threshold": 7}, BLEU: {"treshold": 1}}
    assert load_checks(make_system_config({KEYWORDS: {}, **unused}), {}) == [(Check(KEYWORDS),)]


def test_invalid_options_are_reported_once_at_their_source():
    system = make_system_config({"geval:tone": {"default": True}})
    data = [make_conversation(id, make_turn(turn_metrics=None)) for id in "abc"]
    [error] = get_lightspeed_error(system, data).splitlines()
    assert error.startswith("system.yaml:3: metrics_metadata.turn_level.geval:tone: ")
    assert "criteria" in error


def test_default_metric_with_missing_field_scores_error():
    data = [make_conversation("c", make_turn(turn_metrics=None))]
    evaluated = evaluate(
        **write_lightspeed_files(make_system_config({ROUGE: {"default": True}}), data)
    )
    assert get_result_rows(evaluated) == [("c", "t", "ERROR")]
    [warning] = evaluated.record.suite.warnings
    assert "nlp:rouge needs expected_response" in warning


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ({}, "abc"),
        ({"tags": ["smoke"]}, "a"),
        ({"tags": ["slow", "eval"]}, "bc"),
        ({"tags": ["smoke"], "conv_ids": ["c"]}, "ac"),
        ({"tags": ["smoke", "nightly"]}, "a"),
        ({"metrics": [ROUGE]}, "c"),
    ],
)
def test_filters_select_conversations(options, expected_ids):
    assert (
        "".join(
            trial.case
            for trial, _, _ in load_lightspeed_suite(None, TAGGED, **options).get_trials()
        )
        == expected_ids
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": ["nightly"]}, "every conversation is left out by --tags"),
        ({"tags": ["smoke", "biling"]}, "did you mean 'billing'?"),
        ({"conv_ids": ["a", "z"]}, "has no 'z'"),
        ({"conv_ids": ["d"]}, "every conversation is skipped"),
        ({"metrics": [KEYWORDS, "nlp:roug"]}, "did you mean 'nlp:rouge'?"),
        ({"metrics": [BLEU]}, "no selected conversation uses nlp:bleu"),
    ],
)
def test_unmatched_filter_is_rejected(options, message):
    assert message in get_lightspeed_error(None, TAGGED, **options)


def test_filtered_out_metric_is_not_validated():
    data = [make_conversation("a", make_turn(turn_metrics=[KEYWORDS, ROUGE]))]
    assert load_lightspeed_suite(None, data, metrics=[KEYWORDS]).get_metric_ids() == [KEYWORDS]


def test_different_selections_have_different_suite_names():
    def build_name(path="evals/data.yaml", agents=("prod",), **options):
        return derive_suite_name(path, agents, Inputs(**options))

    assert build_name(tags=["b", "a"]) == "evals-data-prod-tags-a-b"
    assert build_name(str(Path("evals/data.yaml").resolve())) == build_name()
    names = [
        build_name(),
        build_name("other/data.yaml"),
        build_name(agents=["canary"]),
        build_name(conv_ids=["a"]),
        build_name(metrics=[ROUGE]),
        build_name(tags=["日本"]),
        build_name(tags=["中国"]),
        build_name(conv_ids=["x" * 99, "y"]),
        build_name(conv_ids=["x" * 99, "z"]),
    ]
    assert len(set(names)) == len(names)
    assert max(map(len, names)) <= 63
