"""A store that format version 2 wrote. Every later release must open it, whole.

Never regenerate `data/store-v2`: it represents what users have on disk. Its two evaluations have
two chunks each, and the unfinished one has run only the first.
"""

import shutil
from pathlib import Path

import pytest

from eval_pipeline import evaluate, load, rescore
from eval_pipeline.model import ToolCall
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli


@pytest.fixture
def store():
    shutil.copytree(Path(__file__).parents[1] / "data/store-v2", ".eval-pipeline")
    return Store()


def test_stored_events_are_decoded(store):
    chunk = store.find(store.list_ids()[0]).get_chunk(1)
    assert [case.id for case in chunk.suite.cases] == ["pods-2", "pods-3"]
    [reply] = next(chunk.work_log.iter_transcripts()).replies
    assert (reply.text, reply.reasoning) == ("Two pods: größe-2 and web-2.", "List them.")
    assert reply.contexts == ("Pods are listed by namespace.",)
    assert reply.tool_calls == ((ToolCall("list_pods", {"namespace": "team-2"}, "2 pods"),),)


def test_stored_evaluations_are_listed_displayed_resumed_compared_and_rescored(store):
    finished, unfinished = store.list_ids()
    assert [line["verdict"] for line in cli("list", "--json").lines] == ["unfinished", "passed"]
    assert "pods-0" in cli("show", finished).out
    assert list(load(finished).results.status) == ["FAIL", "PASS", "PASS", "PASS"]
    assert evaluate(resume=unfinished).score == 0.75
    assert "over 4 shared cases" in cli("compare", finished, unfinished).out
    assert rescore(unfinished, baseline=finished).passed
