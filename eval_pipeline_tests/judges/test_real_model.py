"""Judging with a real server and local models. The small judge's scores are not meaningful."""

import os

import numpy as np
import pytest

from eval_pipeline.judges import local
from eval_pipeline.judges.local import embed
from eval_pipeline.model import Case, Check, Judge, Panel
from eval_pipeline.transport.errors import CallError
from eval_pipeline_tests.judges.harness import (
    GEVAL_OPTIONS,
    evaluate_case,
    make_judged_case,
    make_judged_turn,
    make_stub_judge,
)
from eval_pipeline_tests.support.judge import make_judge_handler

MINILM = "Xenova/all-MiniLM-L6-v2"
PARAMETERS = {"temperature": 0, "max_completion_tokens": 400, "repeat_penalty": 1.2}


@pytest.mark.real_model
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "judged_case",
    [
        make_judged_case("custom:intent_eval"),
        make_judged_case("ragas:response_relevancy"),
        make_judged_case(Check("geval:useful", options=GEVAL_OPTIONS)),
        Case("c", (make_judged_turn(),), (Check("deepeval:conversation_relevancy"),)),
    ],
    ids=["custom", "ragas", "geval", "deepeval"],
)
def test_one_metric_of_each_family(llama, judged_case):
    os.environ["OPENAI_API_KEY"] = llama.key
    small_judge = make_stub_judge(
        f"{llama.url}/v1", model=llama.model, parameters=PARAMETERS, retries=2
    )
    result = evaluate_case(
        judged_case, Panel((small_judge,), embedding=Judge("e", "huggingface", MINILM))
    )
    assert result.status in ("PASS", "FAIL"), result.reason
    assert 0 <= result.score <= 1 and result.usage.output > 0


@pytest.mark.real_model
def test_a_real_server_of_anthropics_protocol(llama):
    """The server ignores the schema and `max_tokens` truncates the reply: expect ERROR."""
    os.environ["ANTHROPIC_API_KEY"] = llama.key
    small_judge = make_stub_judge(llama.url, "j", llama.model, "anthropic", {"max_tokens": 2})
    result = evaluate_case(make_judged_case(), small_judge)
    assert result.status == "ERROR" and "limit of 2 tokens" in result.reason
    assert result.usage.output == 2 and result.usage.prompt > 100


@pytest.mark.real_model
def test_local_embeddings():
    texts = ["How do I restart a pod?", "What is the way to reboot a pod?", "Bake at 200 degrees."]
    rows = embed(MINILM, [*texts, "word " * 5000, ""] * 8)
    assert rows.shape == (40, 384) and np.allclose(np.linalg.norm(rows, axis=1), 1)
    assert rows[0] @ rows[1] > 0.8 > 0.2 > rows[0] @ rows[2]
    assert np.allclose(rows[0], embed(MINILM, texts[:1])[0], atol=1e-5), "padding must not count"


def test_onnx_runtimes_telemetry_is_off_before_it_is_imported(monkeypatch, tmp_path):
    values = []
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(
        local, "_Encoder", lambda _: values.append(os.getenv("ORT_DISABLE_TELEMETRY"))
    )
    embed(str(tmp_path), [])
    assert values == ["1"]


def test_unsupported_pooling_mode_is_rejected(tmp_path):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    with pytest.raises(CallError, match="needs pooling_mode_lasttoken"):
        embed(str(tmp_path), ["text"])


def test_a_local_model_that_cannot_be_loaded_is_an_error(server, tmp_path):
    with pytest.raises(CallError, match="choose a model with ONNX weights"):
        embed(str(tmp_path), ["text"])
    server.handler = make_judge_handler()
    panel = Panel(
        (make_stub_judge(server.url),), embedding=Judge("e", "huggingface", str(tmp_path))
    )
    result = evaluate_case(make_judged_case("ragas:response_relevancy"), panel)
    assert result.status == "ERROR" and "cannot be loaded" in result.reason
    assert not server.requests
