import json
import logging
import os
import sys

import pytest

from eval_pipeline.exports import worker
from eval_pipeline_tests.exports.helpers import (
    HOSTILE_TEXTS,
    STORED_TEXTS_WITHOUT_NUL,
    find_files_containing,
    handle_agent_request,
    make_conversations,
    make_hostile_data,
    make_live_config,
    run_lightspeed,
)
from eval_pipeline_tests.formats.lightspeed.support import KEYWORDS, make_conversation, make_turn
from eval_pipeline_tests.support.cli import cli, wait_until
from eval_pipeline_tests.support.langfuse import PUBLIC_KEY, SECRET_KEY, LangfuseStub
from eval_pipeline_tests.support.server import StubServer

KEYS = {"type": "langfuse", "public_key": PUBLIC_KEY, "secret_key": SECRET_KEY}


@pytest.fixture
def langfuse():
    with StubServer() as server:
        server.handler = stub = LangfuseStub()
        stub.entry = KEYS | {"host": server.url}
        yield stub


def test_scores_are_sent_incrementally_without_duplicates(langfuse, server, gate):
    data = make_conversations("bye", "hello later", "refused")
    with gate.run_blocked(make_live_config(server, langfuse.entry), data) as future:
        [first] = wait_until(lambda: langfuse.scores)
    assert future.result().code == 1
    assert cli("export", "last", "--system-config", "system.yaml").code == 0

    [span] = langfuse.spans
    assert span["name"] == "lightspeed_eval__data.yaml"
    assert span["langfuse.observation.metadata.result_count"] == "3"
    preview = json.loads(span["langfuse.observation.metadata.rows_preview"])
    assert [row["result"] for row in preview] == ["FAIL", "PASS", "ERROR"]
    scores = [(s["name"], s["value"], s["dataType"], s["traceId"]) for s in langfuse.scores]
    assert scores == [(KEYWORDS, value, "NUMERIC", span["traceId"]) for value in (0, 1)]
    assert first["comment"].startswith("result=FAIL | conversation_group_id=c0 | turn_id=t | rea")
    assert (first["metadata"]["response"], first["metadata"]["contexts"]) == ("bye", "")
    assert not find_files_containing(SECRET_KEY)


def test_dataset_name_links_each_turn_to_an_item_that_evaluations_share(langfuse, agent):
    config = make_live_config(agent, langfuse.entry | {"dataset_name": "support/v1"})
    for _ in range(2):
        assert run_lightspeed(config, make_conversations("bye", "hello")).code == 1
    assert cli("export", "last", "--system-config", "system.yaml").code == 0

    assert list(langfuse.datasets) == ["support/v1"]
    items = langfuse.dataset_items
    assert sorted(item["input"] for item in items.values()) == ["bye", "hello"]
    spans = {span["spanId"]: span for span in langfuse.spans if "langfuse.experiment.id" in span}
    assert len(spans) == len(langfuse.scores) == 4
    assert len({span["langfuse.experiment.id"] for span in spans.values()}) == 2
    for score in langfuse.scores:
        span = spans[score["observationId"]]
        assert span["traceId"] == score["traceId"]
        assert span["langfuse.experiment.dataset.id"] == "dataset-0"
        assert score["value"] == (items[span["langfuse.experiment.item.id"]]["input"] == "hello")


def test_long_and_hostile_text_is_sent_with_environment_settings(langfuse, agent):
    os.environ.update(LANGFUSE_HOST=langfuse.entry["host"], LANGFUSE_PUBLIC_KEY=PUBLIC_KEY)
    os.environ.update(LANGFUSE_SECRET_KEY=SECRET_KEY)
    long = make_conversation("long", make_turn(query="hello" * 2000, expected_response=["a", "b"]))
    assert (
        run_lightspeed(
            make_live_config(agent, {"type": "langfuse"}), [*make_hostile_data(), long]
        ).code
        == 0
    )
    sent = {s["metadata"]["conversation_group_id"]: s["metadata"] for s in langfuse.scores}
    assert [
        sent[f"c{n}"]["response"] for n in range(len(HOSTILE_TEXTS))
    ] == STORED_TEXTS_WITHOUT_NUL
    assert (len(sent["long"]["query"]), sent["long"]["query"][-3:]) == (8000, "...")
    assert sent["long"]["expected_response"] == "a\n---\nb"


def test_resume_deletes_score_of_unscored_row(langfuse, server):
    def fail_queries(*queries):
        server.handler = lambda request: (
            503 if request.body["query"] in queries else handle_agent_request(request)
        )

    multi_turn = make_conversation(
        "talk", make_turn("1", query="hello 1"), make_turn("2", query="hello 2")
    )
    inputs = make_live_config(server, langfuse.entry), [*make_conversations("hello"), multi_turn]
    scored = []
    for queries, resume in ((["hello 2"], []), (["hello 1"], ["--resume"]), ([], ["--resume"])):
        fail_queries(*queries)
        run_lightspeed(*inputs, *resume)
        scored.append(sorted(score["metadata"]["turn_id"] for score in langfuse.scores))
    assert scored == [["1", "t"], ["t"], ["1", "2", "t"]]


def test_requests_respect_size_limit_with_multibyte_text(langfuse):
    multibyte_fields = dict.fromkeys(("query", "response", "expected_response"), "😀" * 8000)
    data = [
        make_conversation(f"c{n}", make_turn(**multibyte_fields if n < 12 else {}))
        for n in range(50)
    ]
    assert run_lightspeed({"storage": [langfuse.entry]}, data).code == 1
    assert len(langfuse.scores) == 50


def test_rate_limited_request_is_retried(langfuse, monkeypatch):
    monkeypatch.setattr(worker, "MAX_FINAL_ATTEMPTS", 1)
    langfuse.throttled_request_count = 1
    assert run_lightspeed({"storage": [langfuse.entry]}, None).code == 0
    assert len(langfuse.scores) == 1


def test_key_echoed_by_server_is_redacted(langfuse, caplog):
    caplog.set_level(logging.DEBUG, "eval_pipeline")
    os.environ["LANGFUSE_SECRET_KEY"] = wrong_key = "sk-lf-wrong-0123456789"
    assert run_lightspeed({"storage": [langfuse.entry | {"secret_key": None}]}, None).code == 3
    assert "HTTP 401" in caplog.text and wrong_key not in caplog.text


def test_partially_rejected_batch_fails_export(langfuse, caplog):
    langfuse.rejected_score_name = KEYWORDS
    assert run_lightspeed({"storage": [langfuse.entry]}, None).code == 3
    assert "it refused 1 scores: not in the score config" in caplog.text


def test_missing_host_is_an_error(caplog, monkeypatch):
    monkeypatch.setattr("httpx.Client", None)  # prevents any request, even if the check fails
    assert run_lightspeed({"storage": [KEYS]}, None).code == 3
    assert "it has no host" in caplog.text


def test_missing_package_error_names_extra(langfuse, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "langfuse.api", None)
    monkeypatch.delitem(sys.modules, "eval_pipeline.exports.langfuse", raising=False)
    assert run_lightspeed({"storage": [langfuse.entry]}, None).code == 3
    assert "pip install '.[langfuse]'" in caplog.text
