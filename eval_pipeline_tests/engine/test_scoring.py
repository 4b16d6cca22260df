import asyncio
import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from eval_pipeline import evaluate, metric
from eval_pipeline.model import Agent, Case, Check, Suite, Turn


def score_cases(id, case_count, **conversation):
    turn = {"turn_id": "1", "query": "?", "response": "fine", "turn_metrics": [id]}
    data = [
        {"conversation_group_id": str(n), "turns": [turn], **conversation}
        for n in range(case_count)
    ]
    Path("data.json").write_text(json.dumps(data))
    return evaluate(eval_data="data.json").results


@pytest.mark.parametrize("cpu_bound", [False, True])
def test_a_rule_that_exits_gives_errors(cpu_bound):
    metric("test:exits", cpu_bound=cpu_bound)(lambda sample: sys.exit(0))
    results = score_cases("test:exits", 2)
    assert list(results.status) == ["ERROR"] * 2
    assert set(results.reason) == {"Metric: SystemExit: 0"}


@pytest.mark.parametrize("cpu_bound", [False, True])
def test_a_rule_that_cannot_be_prepared_gives_errors(cpu_bound):
    metric("test:unprepared", cpu_bound=cpu_bound, prepare=lambda: 1 / 0)(lambda sample: 1)
    results = score_cases("test:unprepared", 2)
    assert list(results.status) == ["ERROR"] * 2
    assert set(results.reason) == {"Metric: ZeroDivisionError: division by zero"}


def test_exception_in_a_batch_affects_only_its_sample():
    sizes = []

    @metric("test:batch", batched=True)
    def score_inverse(samples):
        sizes.append(len(samples))
        return [1 / int(sample.case.id) for sample in samples]

    assert list(score_cases("test:batch", 104).status) == ["ERROR", "PASS", "PASS", *["FAIL"] * 101]
    assert sizes == [100, *[1] * 100, 4]


@pytest.mark.parametrize("extra", [-1, 1])
def test_a_batch_with_the_wrong_number_of_scores_gives_errors(extra):
    metric("test:miscounts", batched=True)(lambda samples: [1] * (len(samples) + extra))
    assert list(score_cases("test:miscounts", 3).status) == ["ERROR"] * 3


def test_recorded_conversations_with_skip_on_failure_are_scored_concurrently():
    barrier = asyncio.Barrier(3)

    @metric("test:meets")
    async def wait_for_other_samples(sample):
        await asyncio.wait_for(barrier.wait(), 30)
        return 1

    assert list(score_cases("test:meets", 3, skip_on_failure=True).status) == ["PASS"] * 3


def test_replaced_suite_does_not_reuse_the_cached_plan():
    case = Case("a", (Turn("1", "?", (Check("assert:answered"),)),))
    suite = Suite("s", (case,), (Agent("agent", "recorded"),))
    assert (len(suite.get_trials()), suite.get_metric_ids()) == (1, ["assert:answered"])
    assert len(replace(suite, repeats=3).get_trials()) == 3
    assert replace(suite, cases=()).get_metric_ids() == []
