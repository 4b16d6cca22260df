"""Scores that scoring version 0 stored are computed again if its rules could have changed them."""

import asyncio
import json
from compression import zstd
from datetime import UTC, datetime
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.rescore import create_rescore
from eval_pipeline.model import Judgement, Reply, Score, Transcript, Trial
from eval_pipeline.store import Store
from eval_pipeline.store.outdated_judgements import invalidate_outdated

ROWS = [
    {"input": "Capital?", "response": "<think>Paris?</think>Lyon", "contains": "Paris"},
    {"input": "Code?", "response": "Blue\u00a0Heron", "not_contains": "Blue Heron"},
]


@pytest.fixture
def unfinished_id():
    """An unfinished evaluation of `ROWS`, with the passing scores that version 0 gave them."""
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    evaluation_id = evaluate("cases.jsonl").record.id
    [directory] = Path(".eval-pipeline").glob(f"suites/*/*/{evaluation_id}")
    (directory / "verdict.json").unlink()
    for path in directory.glob("chunks/*/work/*"):
        rows = list(map(json.loads, zstd.decompress(path.read_bytes()).decode().splitlines()))
        for row in rows:
            if row.pop("scoring_version", None):
                row["outcome"]["value"] = 1
        path.write_bytes(zstd.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return evaluation_id


def test_resume_recomputes_outdated_scores(unfinished_id):
    assert evaluate(resume=unfinished_id).cases.failed == 2


def test_rescore_of_one_metric_recomputes_outdated_scores_of_others(unfinished_id):
    store = Store()
    record = create_rescore(
        store, store.find(unfinished_id), None, "api", metrics=["assert:contains"]
    )
    assert asyncio.run(run_evaluation(record)).verdict.cases.failed == 2


@pytest.mark.parametrize(
    ("text", "metric", "scoring_version", "skipped", "is_retained"),
    [
        ("<think>a</think>b", "custom:answer_correctness", 0, None, False),
        ("<think>a</think>b", "custom:answer_correctness", 1, None, True),
        ("b", "custom:answer_correctness", 0, None, True),
        ("b", "assert:contains", 0, None, False),
        ("b", "assert:contains", 0, "turn 1 did not pass", True),
    ],
)
def test_only_outdated_score_is_invalidated(text, metric, scoring_version, skipped, is_retained):
    trial, replies = Trial("agent", 1, "case"), (Reply(text),)
    transcript = Transcript("id", trial, datetime.now(UTC), replies, skipped=skipped)
    judgement = Judgement("id", "1", metric, Score(0), scoring_version=scoring_version)
    assert (next(invalidate_outdated([judgement, transcript])) == judgement) == is_retained
