import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.agents.agentic_run_summary import format_summary
from eval_pipeline.model import Expected, Reply
from eval_pipeline.model.proposal import get_run_phase
from eval_pipeline_tests.metrics.helpers import get_check_errors, score_reply

STATUS = {
    "conditions": [
        {"type": "Analyzed", "status": "True", "lastTransitionTime": "2026-03-04T10:00:00Z"},
        {"type": "Executed", "status": "False", "reason": "RetryingExecution"},
        {"type": "Executed", "status": "True", "reason": "Done"},
        {
            "type": "Verified",
            "status": "True",
            "message": "All 3 Replicas are ready",
            "lastTransitionTime": "2026-03-04T12:01:30+02:00",
        },
    ]
}
OPTION = {
    "diagnosis": {"summary": "Cart is OOMKilled", "confidence": "High"},
    "remediationPlan": {"risk": "Low"},
    "components": [{"type": "patch", "kind": "Deployment", "note": "Memory to 1Gi"}],
}
RESULTS = {
    "analysis": [{"options": []}, {"options": [OPTION]}],
    "execution": [{"phase": "Failed"}, {"phase": "Succeeded"}, {"phase": "StepStarted"}],
}


def score_status(expected, status=STATUS, results=RESULTS):
    reply = Reply(details={"proposal_status": status, "proposal_results": results})
    return score_reply(
        "custom:openshift_agentic_run_status", reply, Expected(proposal_status=expected)
    )


def expect_option(**assertions):
    return {"analysis": {"options": [assertions]}}


def expect_patch(**assertions):
    return expect_option(components=[{"type": "patch", **assertions}])


@pytest.mark.parametrize(
    ("passing", "failing", "reason"),
    [
        ({"phase": "Completed"}, {"phase": "Denied"}, "phase is Completed"),
        ({"phase_in": ["Failed", "Completed"]}, {"phase_in": ["Failed"]}, "not one of Failed"),
        ({"max_duration": "1m30s"}, {"max_duration": "89s"}, "took 90 s"),
        ({"max_attempts": 2}, {"max_attempts": 1}, "made 2 attempts"),
        ({"analysis": {"min_options": 1}}, {"analysis": {"min_options": 2}}, "fewer than 2"),
        (expect_option(), {"analysis": {"options": [{}, {}]}}, "no option 1"),
        (expect_option(risk_in=["LOW"]), expect_option(risk_in=["high"]), "risk is Low"),
        (
            expect_option(confidence_in=["high"]),
            expect_option(confidence_in=["low"]),
            "confidence is High",
        ),
        (
            expect_option(diagnosis_contains=["oom"]),
            expect_option(diagnosis_contains=["oom", 503]),
            '"503"',
        ),
        (expect_patch(absent=False), expect_patch(absent=True), "should be absent"),
        (expect_patch(type="other", absent=True), expect_patch(type="other"), "is missing"),
        (
            expect_patch(match={"kind": "Deployment"}),
            expect_patch(match={"kind": "deployment"}),
            "has kind",
        ),
        (
            expect_patch(match_contains={"note": "1gi"}),
            expect_patch(match_contains={"note": "2gi"}),
            "lacks",
        ),
        (expect_patch(required=["note"]), expect_patch(required=["owner"]), "has no owner"),
        ({"execution": {"phase": "Succeeded"}}, {"execution": {"phase": "Failed"}}, "Succeeded"),
        ({"conditions": [{"type": "Analyzed"}]}, {"conditions": [{"type": "Denied"}]}, "no Denied"),
        (
            {"conditions": [{"type": "Executed", "status": True, "reason": "Done"}]},
            {"conditions": [{"type": "Executed", "status": False}]},
            "status of Executed is True",
        ),
        ({"verification": {"passed": True}}, {"verification": {"passed": False}}, "should not"),
        (
            {"verification": {"summary_contains": "3 replicas"}},
            {"verification": {"summary_contains": "4 replicas"}},
            "summary lacks",
        ),
    ],
)
def test_each_assertion(passing, failing, reason):
    assert score_status(passing).value == 1
    assert score_status(failing).value == 0
    assert reason in score_status(failing).reason


@pytest.mark.parametrize(
    "expected", [{"max_duration": "1h"}, {"analysis": {}}, {"execution": {}}, {"verification": {}}]
)
def test_assertion_on_missing_data_fails(expected):
    assert (
        score_status(expected, {"conditions": [{"type": "Analyzed", "status": "True"}]}, {}).value
        == 0
    )


def test_every_invalid_assertion_is_reported_at_load():
    expected = {
        "phse": "Completed",
        "phase": None,
        "max_duration": "2 minutes",
        "conditions": [{"status": "True"}],
        "verification": True,
        **expect_option(risk=["low"], diagnosis_contains="oom"),
    }
    errors = get_check_errors("custom:proposal_status", Expected(proposal_status=expected))
    assert [error.removeprefix("custom:proposal_status: ") for error in errors] == [
        "unknown assertion `phse`; did you mean 'phase'?",
        "`phase` must be one of Completed, Failed, Denied, Escalated, InProgress, not None",
        "`max_duration` must be a duration such as 2m30s, not '2 minutes'",
        "`conditions[0]` needs a `type`",
        "`verification` must be a mapping",
        "unknown assertion `analysis.options[0].risk`; did you mean 'risk_in'?",
        "`analysis.options[0].diagnosis_contains` must be a list",
    ]


@pytest.mark.parametrize(
    ("states", "spec", "phase"),
    [
        ({"Denied": "True", "Escalated": "True"}, None, "Denied"),
        ({"Escalated": "True", "Verified": "False"}, None, "Escalated"),
        ({"Analyzed": "True", "Executed": "False"}, None, "Failed"),
        ({"Analyzed": "True"}, None, "Completed"),
        ({"Analyzed": "True"}, {"execution": {}}, "InProgress"),
        ({"Executed": "True", "Verified": "Unknown"}, {"verification": {}}, "InProgress"),
        ({"Executed": "True", "Denied": "False"}, {"execution": {}}, "Completed"),
    ],
)
def test_phases(states, spec, phase):
    conditions = [{"type": kind, "status": status} for kind, status in states.items()]
    assert get_run_phase({"conditions": conditions}, spec) == phase


KEYS = st.sampled_from(
    ["conditions", "type", "status", "options", "diagnosis", "components", "phase", "checks"]
)
ARBITRARY_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, ARBITRARY_JSON, max_size=3))
def test_a_status_of_any_shape_is_read_and_does_not_pass(status):
    results = {step: [status] for step in ("analysis", "execution", "verification", "escalation")}
    for expected in ({"phase": "Completed"}, expect_patch(), {"execution": {"phase": "Succeeded"}}):
        assert score_status(expected, status, results).value == 0
    assert "## Outcome" in format_summary("fix it", status, results)


def test_phase_in_may_also_list_phases_that_never_match():
    def get_errors(*phases):
        expected = Expected(proposal_status={"phase_in": list(phases)})
        return get_check_errors("custom:proposal_status", expected)

    assert not get_errors("Completed", "Escalating")
    assert "must be a list with any of" in get_errors("Complete")[0]
