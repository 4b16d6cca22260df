"""A judge's URL may end with `?api-version=`."""

import pytest

from eval_pipeline_tests.judges.harness import KEY, evaluate_case, make_judged_case, make_stub_judge
from eval_pipeline_tests.support.judge import make_judge_handler

DEPLOYMENT_PATH = "/openai/deployments/d/chat/completions"
QUERY = "?api-version=2024-10-21"


@pytest.mark.parametrize(
    ("provider", "path"),
    [
        ("azure", DEPLOYMENT_PATH),
        ("azure", "/openai/deployments/d"),
        ("azure", "/"),
        ("openai", DEPLOYMENT_PATH),
    ],
)
def test_judge_request_keeps_api_version(server, provider, path):
    server.handler = make_judge_handler(0.9)
    url = server.url + path + QUERY
    configured = make_stub_judge(url, model="d", provider=provider, parameters={"api_key": KEY})
    assert evaluate_case(make_judged_case(), configured).score == 0.9
    assert [seen.raw.path_qs for seen in server.requests] == [DEPLOYMENT_PATH + QUERY]
