"""Python API arguments that a command line cannot express."""

import inspect
import os
import runpy
from pathlib import Path

import numpy
import pytest

import eval_pipeline
from eval_pipeline import InputError, StoreError, evaluate, load
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture
def suite(server):
    return write_evalsuite(server.url, make_echo_cases(2))


def test_coercible_options_produce_a_loadable_evaluation(suite):
    options = {"repeat": 2.0, "seed": numpy.int64(7), "concurrency": "3", "cache_warmup": None}
    stored_suite = load(evaluate(suite, **options, stop_early="false").evaluation).record.suite
    controls = stored_suite.controls
    assert (stored_suite.repeats, controls.seed, controls.concurrency) == (2, 7, 3)
    assert controls.stop_early is False


def test_bad_options_are_listed_together_before_any_call(server, suite):
    with pytest.raises(InputError) as raised:
        evaluate(suite, pass_treshold=1, name=7, repeat=1.5, plugin=[1])
    unknown, *type_errors = raised.value.problems
    assert "pass_threshold" in unknown and not server.requests
    assert [message.partition(":")[0] for message in type_errors] == ["name", "repeat", "plugin"]


def test_resume_rejects_an_evaluated_object(suite):
    with pytest.raises(InputError, match="resume: expected"):
        evaluate(suite, resume=evaluate(suite))


def test_missing_results_file_raises_store_error(suite):
    evaluated = evaluate(suite)
    os.unlink(evaluated.results_path)
    with pytest.raises(StoreError, match=r"results\.parquet is missing"):
        evaluated.results  # noqa: B018


@pytest.mark.parametrize("name", ["aevaluate", "calibrate", "evaluate", "rescore"])
def test_public_signature_can_be_inspected(name):
    assert inspect.signature(getattr(eval_pipeline, name)).parameters


@pytest.mark.parametrize("is_in_process", [True, False])
def test_agent_annotation_may_name_a_type_that_is_not_imported(is_in_process):
    Path("cases.csv").write_text("input,expected\nCapital of France?,Paris\n")
    Path("agent.py").write_text("def answer(question) -> NotImported:\n    return 'Paris'\n")
    agent = runpy.run_path("agent.py")["answer"] if is_in_process else "agent.py:answer"
    assert evaluate("cases.csv", agent=agent).passed
