import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from eval_pipeline import InputError, evaluate
from eval_pipeline.analysis.baseline import resolve_baseline
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.rescore import create_rescore
from eval_pipeline.engine.stages import create_evaluations
from eval_pipeline.runtime.event_loop import run_coroutine
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.echo_agent import make_failing_handler, write_no_retry_config
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture
def suite(server):
    return write_evalsuite(server.url, make_echo_cases(40), passThreshold="0.7")


def test_a_regression_fails_even_above_the_threshold(server, suite):
    first = evaluate(suite)
    server.handler = make_failing_handler(range(8))
    result = cli("run", suite, "--baseline", "last-passed", "--json")
    assert (result.code, result.json["verdict"], result.json["score"]) == (1, "failed", 0.8)
    assert f"worse than the baseline {first.evaluation}" in result.json["reason"]
    assert [flip["case"] for flip in result.json["baseline"]["regressed"]] == [
        f"case-{n}" for n in range(8)
    ]
    assert "Regressed: case-0, " in cli("show", "last").out


def test_insignificant_drop_passes_and_improvement_below_threshold_fails(server, suite):
    server.handler = make_failing_handler(range(30))
    bad = evaluate(suite).evaluation
    server.handler = make_failing_handler(range(15))
    better = evaluate(suite, baseline=bad)
    assert (better.verdict, better.details.baseline.finding) == ("failed", "better")
    server.handler = make_failing_handler({1, 2})
    good = evaluate(suite).evaluation
    server.handler = make_failing_handler({2, 3})
    assert evaluate(suite, baseline=good).verdict == "passed"


def test_margin_requires_the_interval_to_exclude_a_larger_drop(server, suite):
    first = evaluate(suite).evaluation
    assert evaluate(suite, baseline=first, margin=0.1).details.baseline.finding == "no worse"
    unproven = evaluate(suite, baseline=first, margin=0.01)
    assert unproven.verdict == "inconclusive"
    assert "does not exclude a drop larger than the margin of 0.01" in unproven.reason
    server.handler = make_failing_handler(range(7))
    assert evaluate(suite, baseline=first, margin=0.4).verdict == "passed"
    assert evaluate(suite, baseline=first, margin=0.1).verdict == "failed"
    with pytest.raises(InputError, match="a margin needs a baseline"):
        evaluate(suite, margin=0.1)


def test_unknown_cases_cannot_hide_a_regression_and_a_resume_keeps_its_baseline(server, suite):
    first = evaluate(suite).evaluation
    server.handler = make_failing_handler({0}, unreachable=range(1, 8))
    interrupted = cli(
        "run", suite, "--baseline", "last-passed", "--json", *write_no_retry_config()
    ).json
    assert interrupted["verdict"] == "inconclusive"
    assert "could hide a regression" in interrupted["reason"]

    server.handler = make_failing_handler(range(8))
    later = evaluate(suite)
    assert later.passed
    with pytest.raises(InputError, match="began with another baseline"):
        evaluate(suite, resume=interrupted["evaluation"], baseline=later.evaluation)
    resumed = evaluate(suite, resume=interrupted["evaluation"])  # the stored baseline applies
    assert (resumed.verdict, resumed.details.baseline.baseline) == ("failed", first)


def test_threshold_decides_when_no_earlier_evaluation_passed(suite):
    result = cli("run", suite, "--baseline", "last-passed")
    assert result.code == 0
    assert "No baseline: no earlier evaluation" in result.out


def test_last_passed_selects_only_complete_runs_of_the_deployed_agent(server):
    path = write_evalsuite(server.url, make_echo_cases(30), passThreshold="0.3")
    store, loaded_suite = Store(), evaluate(path).record.suite

    def run_to_pass(record):
        assert run_coroutine(run_evaluation(record)).verdict.outcome == "passed"
        return record

    cluster_record = run_to_pass(create_evaluations(store, [loaded_suite], "cluster")[0])
    cli_record = run_to_pass(create_evaluations(store, [loaded_suite], "cli")[0])
    run_to_pass(
        create_evaluations(store, [loaded_suite], "cluster", {"candidate": "http://127.0.0.1:1"})[0]
    )
    run_to_pass(create_rescore(store, cli_record, None, "cluster"))
    assert evaluate(path, stop_early=True).details.estimate
    create_evaluations(store, [loaded_suite], "cluster")[0]

    gated_suite = replace(loaded_suite, baseline="last-passed")
    assert resolve_baseline(store, gated_suite, "cli").baseline == cli_record.id
    assert resolve_baseline(store, gated_suite, "cluster").baseline == cluster_record.id
    assert create_rescore(store, cli_record, gated_suite, "cli").suite.baseline == cluster_record.id


def test_a_bad_baseline_is_refused_before_any_call(server, suite):
    loaded_suite = (first := evaluate(suite)).record.suite
    unfinished = create_evaluations(Store(), [loaded_suite], "cli")[0].id
    other = write_evalsuite(server.url, [{"name": "new", "input": "hi"}], path="other.yaml")
    server.requests.clear()
    for path, id, expected_error in [
        (suite, "nonsense", "not the id of exactly one evaluation of Platform shop"),
        (suite, unfinished, "has not finished"),
        (other, first.evaluation, "scored none of these cases"),
    ]:
        for command in ("run", "validate"):
            result = cli(command, path, "--baseline", id)
            assert (result.code, expected_error in result.err) == (2, True)
    assert not server.requests


def test_other_platform_baseline_gives_the_same_error_as_a_missing_one(suite):
    other_platform = evaluate(suite)
    messages = set()
    for id in (other_platform.evaluation, "last", "2", "absent"):
        with pytest.raises(InputError) as raised:
            resolve_baseline(
                Store(), replace(other_platform.record.suite, platform="x", baseline=id), "cluster"
            )
        messages.add(str(raised.value).replace(repr(id), "ID"))
    assert len(messages) == 1


def test_baseline_deleted_during_the_run_gives_inconclusive(suite):
    first = evaluate(suite).record
    record = create_evaluations(Store(), [replace(first.suite, baseline=first.id)], "cli")[0]
    Path(f".eval-pipeline/evaluations/{first.id}.json").unlink()
    shutil.rmtree(f".eval-pipeline/{first.prefix}")
    assert run_coroutine(run_evaluation(record)).verdict.outcome == "inconclusive"


def test_annotations_set_repeats_and_baseline(server):
    annotations = {"eval-pipeline/baseline": "last-passed", "eval-pipeline/repeat": "2"}
    path = write_evalsuite(server.url, make_echo_cases(4), annotations=annotations)
    first = evaluate(path)
    server.requests.clear()
    server.handler = lambda request: (
        "no" if server.queries.count(request.query) > 1 and "3" in request.query else request.query
    )
    second = evaluate(path, concurrency=1).details
    assert second.outcome == "inconclusive"  # the score fell, but four cases are too few to test
    assert second.baseline.baseline == first.evaluation
    assert "too few to show any difference" in second.baseline.reason
    assert "pass@2 1.00, pass^2 0.75; flaky: case-3" in cli("show", "last").out


def test_a_suite_too_small_to_test_passes_only_if_its_score_did_not_fall(server):
    path = write_evalsuite(server.url, make_echo_cases(5), passThreshold="0.1")
    first = evaluate(path).evaluation
    assert evaluate(path, baseline=first).verdict == "passed"
    server.handler = make_failing_handler({0})
    assert evaluate(path, baseline=first).verdict == "inconclusive"


def test_pruning_keeps_the_baseline(server, suite):
    server.handler = make_failing_handler((), unreachable=range(20))
    cli("run", suite, *write_no_retry_config())
    server.handler = make_failing_handler(())
    resumed = evaluate(suite, resume=True)
    assert evaluate(suite, stop_early=True).details.estimate
    cli("prune", "--older-than", 0, "--keep", 1, "--yes")
    assert evaluate(suite, baseline="last-passed").details.baseline.baseline == resumed.evaluation


def test_resume_with_baseline_last_keeps_the_original_baseline(server, suite):
    first = evaluate(suite).evaluation
    server.handler = make_failing_handler((), unreachable=range(20))
    assert cli("run", suite, "--baseline", "last", *write_no_retry_config()).code == 3
    server.handler = make_failing_handler(())
    resumed = evaluate(suite, baseline="last", resume=True)
    assert resumed.passed and resumed.details.baseline.baseline == first
