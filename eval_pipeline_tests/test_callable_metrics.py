"""Dictionaries as cases, callables as metrics, and what a result offers to a test or notebook."""

import asyncio
import functools
from html.parser import HTMLParser

import numpy
import pytest

from eval_pipeline import InputError, Score, aevaluate, compare, evaluate, metric, rescore
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli

CASES = [
    {"id": "a", "input": "one", "contains": "one", "limit": 3},
    {"id": "b", "input": "three", "contains": "four", "limit": 4},
]


def echo_question(question):
    return question


def get_scores(evaluated):
    return {(r.trial.case, r.metric): r.score for r in evaluated.record.iter_results()}


def test_every_kind_of_callable_is_added_to_the_checks_of_each_case():
    async def fits_limit(response, *, metadata):
        await asyncio.sleep(0)
        return len(response) <= metadata["limit"]

    class Grader:
        async def __call__(self, sample):
            return Score(0.75, "fair")

    def scale_length(scale, output):
        return len(output) * scale

    metrics = [
        fits_limit,
        Grader(),
        functools.partial(scale_length, 0.125),
        lambda s: numpy.bool_(s.response == "one"),
        lambda s, value=0.5: value,
        {"is asked": lambda query: query == "three"},
    ]
    scores = get_scores(evaluate(CASES, agent=echo_question, metrics=metrics, workers=2))
    assert {name: (scores["a", name], scores["b", name]) for _, name in scores} == {
        "assert:contains": (1, 0),
        "python:fits_limit": (1, 0),
        "python:Grader": (0.75, 0.75),
        "python:scale_length": (0.375, 0.625),
        "python:lambda": (1, 0),
        "python:lambda_2": (0.5, 0.5),
        "python:is asked": (0, 1),
    }


def test_faulty_callable_or_missing_reply_leaves_the_case_unknown():
    values = {"none": None, "text": "no", "large": 2, "nan": float("nan"), "missing": True}
    cases = [{"input": name, "response": "x" * (name != "missing")} for name in [*values, "raises"]]
    evaluated = evaluate(cases, metrics=lambda query: values[query])
    assert (evaluated.verdict, evaluated.cases.unknown) == ("inconclusive", 6)
    with pytest.raises(AssertionError, match=r"raises\n  Not scored \(python:lambda\).*KeyError"):
        evaluated.assert_passed()


def test_optional_parameter_is_filled_and_unrecorded_calls_are_an_error():
    cases = [
        {"id": "a", "input": "x", "response": "x", "expected": "x", "tool_calls": []},
        {"id": "b", "input": "x", "response": "x", "expected": "x"},
    ]
    scores = get_scores(
        evaluate(cases, metrics=lambda tool_calls, expected=None, text="x": expected == text)
    )
    assert (scores["a", "python:lambda"], scores["b", "python:lambda"]) == (1, None)


@pytest.mark.parametrize("metrics", [lambda: 1, lambda a, b: 1, {"a": 1}, {"": len}, [3]])
def test_invalid_metric_is_rejected_before_any_call(metrics):
    with pytest.raises(InputError, match=r"^metrics: "):
        evaluate(CASES, agent=pytest.fail, metrics=metrics)


def test_registered_function_keeps_its_id_and_level():
    @metric("test:two_turns", level="conversation")
    def has_two_turns(sample):
        return len(sample.exchanges) == 2

    cases = [{"id": "a", "turns": ["x", "y"], "contains": "y"}]
    scores = get_scores(evaluate(cases, agent=echo_question, metrics=[has_two_turns]))
    assert scores == {("a", "assert:contains"): 1, ("a", "test:two_turns"): 1}


def test_check_that_metric_ids_replace_is_logged(caplog):
    evaluate(CASES, agent=echo_question, metrics=["assert:answered", lambda s: True])
    assert "not checked, as --metrics omits their metrics: 'contains'" in caplog.text


@pytest.mark.parametrize("is_finished", [True, False])
def test_resume_keeps_replies_and_scores_them_with_the_current_callable(is_finished):
    questions, scores = [], {"one": 1}
    cases = [{"id": "a", "input": "one"}, {"id": "b", "input": "two"}]
    options = {"agent": lambda q: questions.append(q) or q, "metrics": lambda query: scores[query]}
    first = evaluate(cases, **options)
    assert (first.cases.passed, first.cases.unknown) == (1, 1)
    if not is_finished:
        first.record.files.delete(f"{first.record.prefix}/verdict.json")
        assert Store().find("last").verdict is None
    result = cli("run", "--resume", first.evaluation)
    assert result.code == 2 and "python:lambda: a callable is not stored" in result.err
    scores.update(one=0, two=1)
    resumed = evaluate(cases, **options, resume=True)
    assert get_scores(resumed) == {("a", "python:lambda"): 0, ("b", "python:lambda"): 1}
    assert sorted(questions) == ["one", "two"]


def test_evaluations_in_a_running_loop_each_use_their_own_callable():
    async def run_evaluations():
        loop, options = asyncio.get_running_loop(), {"agent": echo_question}

        async def uses_callers_loop(sample):
            await asyncio.sleep(0)
            return asyncio.get_running_loop() is loop

        return evaluate(CASES[:1], **options, metrics={"m": uses_callers_loop}), *(
            await asyncio.gather(
                aevaluate(CASES[:1], **options, metrics={"m": uses_callers_loop}),
                aevaluate(CASES[:1], **options, metrics={"m": lambda s: 0.25}),
            )
        )

    results = asyncio.run(run_evaluations())
    assert [get_scores(result)["a", "python:m"] for result in results] == [0, 1, 0.25]


def test_results_are_accepted_in_place_of_ids():
    cases = [{"id": f"c{n}", "input": "x", "response": "x", "contains": "x"} for n in range(8)]
    before = evaluate(cases, store="first")
    after = evaluate([case | {"response": "y"} for case in cases], store="second")
    compared = compare(before, after)
    assert (compared.finding, len(compared.regressed)) == ("worse", 8)
    with pytest.raises(AssertionError, match=r"worse .*\nRegressed: c0"):
        compared.assert_passed()
    compare(after, before).assert_passed()
    assert (
        evaluate(cases, store="first", baseline=before).details.baseline.baseline
        == before.evaluation
    )
    assert rescore(before, metrics=lambda s: s.case.id != "c0").previous.difference == -0.125
    with pytest.raises(InputError, match="candidate: expected a result"):
        compare(before, cases)


def test_results_from_another_store_select_cases_and_the_baseline():
    earlier = evaluate(CASES, agent=echo_question, store="first")
    rerun = evaluate(CASES, agent=echo_question, only_failed=earlier)
    assert list(rerun.results.case) == ["b"]
    assert rerun.record.store_location == earlier.record.store_location
    later = evaluate(CASES, agent=echo_question, baseline=earlier, store="second")
    assert later.record.suite.baseline == earlier.evaluation and later.details.baseline


def test_assertion_message_and_notebook_table_are_masked_and_escaped():
    markup = "<script>x</script>\x1b[31m"
    cases = [
        {"id": "good", "input": "x", "response": "x", "contains": "x"},
        {"id": markup[:8], "input": markup, "response": f"{markup} sk-123", "not_contains": "sk-"},
        *({"id": f"c{n}", "input": "x", "response": "y", "contains": "x"} for n in range(101)),
    ]
    evaluated = evaluate(cases, metrics=lambda response: Score(response != "y", response))
    with pytest.raises(AssertionError) as raised:
        evaluated.assert_passed()
    message, page = str(raised.value), evaluated._repr_html_()
    assert "failed: passed 1 of 103 cases, short of the threshold 0.85" in message
    assert "FAILED c0\n  assert:contains: " in message and "c98 and 2 more\n" in message
    assert "good" not in message and "53 more" in page
    for text in (message, page):
        assert (
            "[masked]" in text and "123" not in text.partition("Report:")[0] and "\x1b" not in text
        )
    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page)
    assert "script" not in tags and tags.count("tr") == 51
    evaluate(cases[:1]).assert_passed()
