"""The options that change a verdict, through real Dagster runs."""

import pytest

from eval_pipeline_tests.defs.launching import (
    get_metadata,
    launch_suite,
    materialize_assets,
    write_project,
)
from eval_pipeline_tests.support.echo_agent import make_failing_handler
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture
def configure_project(server):
    def write_files(annotations=None, **options):
        prefixed_annotations = {
            f"eval-pipeline/{key}": value for key, value in (annotations or {}).items()
        }
        path = write_evalsuite(server.url, make_echo_cases(100), annotations=prefixed_annotations)
        write_project({"files": path, **options})

    return write_files


def get_check_and_score(result):
    [check] = result.get_asset_check_evaluations()
    return check.passed, get_metadata(result, "score")


def test_a_regression_fails_the_check(server, configure_project, instance):
    configure_project({"baseline": "last-passed"})
    assert get_check_and_score(launch_suite(instance))[0]
    server.handler = make_failing_handler(range(3))
    passed, score = get_check_and_score(launch_suite(instance))
    assert (passed, score["score"], score["cases_regressed"]) == (False, 0.97, 3)
    assert "failed all 6 trials" in score["reason"] and len(server.requests) == 200 + 3 * 5


def test_tag_threshold_of_a_project_entry_fails_the_check(server, configure_project, instance):
    configure_project({"tags": "safety=case-1"}, tag_threshold={"safety": 1})
    server.handler = make_failing_handler({1})
    passed, score = get_check_and_score(launch_suite(instance))
    assert not passed and "the tag safety passed 0 of 1" in score["reason"]


def test_early_stop_is_reported_as_an_estimate(server, configure_project, instance):
    configure_project(stop_early=True)
    passed, score = get_check_and_score(launch_suite(instance))
    assert passed and len(server.requests) < 100
    assert f"an estimate from {len(server.requests)} of 100 cases" in score["statistics"]


def test_capped_run_is_inconclusive_and_resumes_under_a_higher_cap(
    server, configure_project, instance
):
    configure_project({"max-cost": "0.0025"})
    passed, score = get_check_and_score(launch_suite(instance))
    assert (passed, score["verdict"], score["score"]) == (False, "inconclusive", 0.9)
    configure_project({"max-cost": "1"})
    stages = "responses", "metric_scores", "judge_aggregate", "score"
    assert get_check_and_score(materialize_assets(instance, *stages, span=["assert:contains"] * 2))[
        0
    ]
    assert len(server.requests) == 100
