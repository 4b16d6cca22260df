"""A stored reply survives revisions in which its case was reworded or removed."""

import pytest

from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

REWORDED_CASE = {**make_echo_cases(1)[0], "input": "please say 0"}


@pytest.mark.parametrize(("first_cases", "edited_score"), [([REWORDED_CASE], 0.75), ([], 1)])
def test_restored_case_is_scored_from_its_original_reply(server, first_cases, edited_score):
    def rescore_latest(cases):
        return cli("rescore", "last", write_evalsuite(server.url, cases), "--json").json["score"]

    assert cli("run", write_evalsuite(server.url, make_echo_cases(4))).code == 0
    for _ in range(2):
        assert rescore_latest([*first_cases, *make_echo_cases(4)[1:]]) == edited_score
    assert rescore_latest(make_echo_cases(4)) == 1
    assert rescore_latest(make_echo_cases(4, failing=1)) == 0.75
    assert len(server.requests) == 4
