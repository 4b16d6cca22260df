"""Stop reasons are typed, including those that earlier releases stored as a message alone."""

import json

import pytest

from eval_pipeline import evaluate
from eval_pipeline.model.stop_reason import StopReason
from eval_pipeline.store import Store
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture
def record(server):
    return evaluate(write_evalsuite(server.url, make_echo_cases(1))).record


@pytest.mark.parametrize(
    ("message", "expected_kind"),
    [
        ("the verdict was settled", "settled"),
        ("the cost cap was reached ($1.0000 of $1 is spent, and more is needed)", "cost_cap"),
        ("the run was interrupted", "interrupted"),
        ("agent is not answering (Server: HTTP 500 the cost cap was reached)", "other"),
    ],
)
def test_legacy_message_is_classified_on_read(record, message, expected_kind):
    verdict = json.loads(record.files.read(f"{record.prefix}/verdict.json"))
    record.write_json("verdict.json", verdict | {"stopped": message})
    record.write_json("stopped.json", message)
    loaded = Store().find(record.id)
    assert loaded.stop_reason == StopReason(expected_kind, message)
    assert loaded.verdict.stop_kind == expected_kind


def test_stored_kind_does_not_depend_on_the_message(record):
    for reason in (StopReason("circuit_open", "the cost cap was reached", "Server"), None):
        record.save_stop_reason(reason)
        assert Store().find(record.id).stop_reason == reason
