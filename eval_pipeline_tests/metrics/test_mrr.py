import math

import numpy as np
import pytest

from eval_pipeline.judges import local
from eval_pipeline.metrics.mrr import compute_calibrated_cutoff
from eval_pipeline.model import Expected, Reply
from eval_pipeline.transport.errors import CallError
from eval_pipeline_tests.metrics.helpers import get_check_warnings, score_reply


def score_mrr(contexts, expected, **options):
    return score_reply("nlp:mrr", Reply(contexts=contexts), Expected(contexts=expected), **options)


@pytest.fixture
def numeric_embeddings(monkeypatch):
    """Stub embeddings: each text is a number, equal to its cosine similarity to the text `1`."""

    def embed(model, texts):
        return np.array([[float(text), math.sqrt(1 - float(text) ** 2)] for text in texts])

    monkeypatch.setattr(local, "embed", embed)


def test_substrings_match_either_way_and_blank_text_never():
    result = score_mrr(
        (" ", "other", "Drain\n the NODE first"), ("", "drain the node"), method="substring"
    )
    assert (result.value, result.reason[-9:]) == (1 / 3, "substring")
    assert score_mrr(("node",), ("drain the node",), method="substring").value == 1
    assert score_mrr(("quota",), ("drain the node",), method="substring").value == 0


def test_the_first_context_at_the_cut_off_gives_the_rank(numeric_embeddings):
    contexts = ("0.64", "0.65", "0.9")
    assert score_mrr(contexts, ("1",)).value == 1 / 2
    assert score_mrr(contexts, ("1",), default_similarity_threshold=0.8).value == 1 / 3
    assert score_mrr(contexts, ("1",), default_similarity_threshold=0.95).value == 0


def test_calibration_replaces_the_cut_off(numeric_embeddings):
    result = score_mrr(("0.7", "0.85"), ("1",), calibration_pairs=[["1", "0.8"]] * 10)
    assert result.value == 1 / 2
    assert f"at least {79 / 99:.4g}" in result.reason


def test_unreachable_risk_level_selects_the_highest_threshold():
    assert compute_calibrated_cutoff([1.0] * 20, 0.1) == 1


@pytest.mark.parametrize("pairs", [[["1", "0.1"]] * 9, [["1"]] * 20, "text"])
def test_unusable_pairs_warn_and_leave_the_default(numeric_embeddings, pairs):
    assert score_mrr(("0.3", "0.7"), ("1",), calibration_pairs=pairs).value == 1 / 2
    assert (
        "the default cut-off is used" in get_check_warnings("nlp:mrr", calibration_pairs=pairs)[0]
    )


def test_a_missing_extra_is_named_before_any_call(monkeypatch):
    monkeypatch.setattr("eval_pipeline.metrics.mrr._has_local_extra", lambda: False)
    assert "`local` extra" in get_check_warnings("nlp:mrr")[0]
    assert get_check_warnings("nlp:mrr", method="substring") == []


def test_a_model_that_cannot_be_loaded_gives_no_score(tmp_path):
    with pytest.raises(CallError, match="cannot be loaded"):
        score_mrr(("same",), ("same",), embedding_model=str(tmp_path))


@pytest.mark.real_model
def test_the_default_model_finds_a_paraphrase():
    contexts = ("Bananas are rich in potassium.", "The container was killed for lack of memory.")
    expected = ("The container ran out of memory and was terminated.",)
    assert score_mrr(contexts, expected).value == 1 / 2
