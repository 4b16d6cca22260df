import itertools
import random
import re
import unicodedata
from pydoc_data.topics import topics

import pytest
import regex
from hypothesis import assume, example, given
from hypothesis import strategies as st
from nltk.stem.porter import PorterStemmer
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from eval_pipeline.metrics import MetricError, find_metric
from eval_pipeline.metrics.porter import stem_word
from eval_pipeline.metrics.tokenization import tokenize_for_bleu, tokenize_for_rouge
from eval_pipeline.model import Expected, Failure, Reply
from eval_pipeline_tests.metrics.helpers import (
    get_check_errors,
    get_check_warnings,
    make_sample,
    score_reply,
)

PIECES = [
    *["pod", "pods", "Restarting", "restarted", "the", "a", "is", "2", "5s", "v1", "skies"],
    *[" ", " ", " ", " ", "\n", "\t", ".", ",", "-", "(", "'", "&amp;", "&lt;", "<skipped>"],
]
ASCII_TEXT = st.lists(st.sampled_from(PIECES), max_size=60).map("".join)
ANY_TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=60).map("".join)
LINES = st.lists(st.sampled_from(["a ", "b ", "c ", "d ", "\n"]), max_size=40).map("".join)
UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hira}\p{Kana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
SUFFIXES = re.findall(
    r"\w+",
    "s es ies sses ss ed ied eed ing y ly e ll at bl iz ational tional enci ency anci izer bli "
    "ably alli ally entli eli ousli ization ation ator alism iveness fulness ousness aliti ivity "
    "biliti fully logi logy icate ative alize iciti ical ful ness al ance ence er ic able ible "
    "ant ement ment ent sion tion ion ou ism ate iti ous ive ize 9",
)


def test_stems_match_nltk():
    rng = random.Random(0)
    roots = ["".join(rng.choices("aeoyybclnsstwz1", k=n % 7)) for n in range(70)]
    words = set(re.findall("[a-z]+", " ".join(topics.values())))
    words |= {root + suffix for root, suffix in itertools.product(roots, SUFFIXES)}
    words |= {rng.choice(roots) + "".join(rng.choices(SUFFIXES, k=2)) for _ in range(10_000)}
    nltk = PorterStemmer()
    words |= set(nltk.pool)
    assert {w for w in words if len(w) > 2 and stem_word(w) != nltk.stem(w)} == set()


@given(ANY_TEXT)
@example("a-\nb <skip-\nped> 1.,2 . .5 5. &amp;lt; -\n")
def test_bleu_tokens_match_sacrebleu(text):
    assert tokenize_for_bleu(text) == Tokenizer13a()(text.rstrip()).split()


@given(ANY_TEXT | LINES, ANY_TEXT | LINES, st.integers(1, 4))
def test_bleu_matches_sacrebleu(response, reference, order):
    response, reference = (unicodedata.normalize("NFC", text) for text in (response, reference))
    assume(not UNSPACED_SCRIPT.search(response + reference))
    expected = BLEU(max_ngram_order=order, effective_order=True).sentence_score(
        response, [reference]
    )
    actual = score_reply("nlp:bleu", response, reference=reference, max_ngram=order)
    assert actual.value == pytest.approx(expected.score / 100, abs=1e-12)


@pytest.mark.parametrize("kind", ["rouge1", "rouge2", "rougeL", "rougeLsum"])
@given(st.tuples(ASCII_TEXT, ASCII_TEXT) | st.tuples(LINES, LINES))
def test_rouge_matches_rouge_score(kind, texts):
    response, reference = texts[0], texts[1] + " a"
    expected = RougeScorer([kind], use_stemmer=True).score(reference, response)[kind]
    actual = score_reply("nlp:rouge", response, reference=reference, rouge_type=kind)
    assert actual.value == pytest.approx(expected.fmeasure, abs=1e-12)


OPTIONS = {
    "nlp:bleu": st.fixed_dictionaries({"max_ngram": st.integers(1, 4)}),
    "nlp:rouge": st.fixed_dictionaries(
        {"rouge_type": st.sampled_from(["rouge1", "rouge2", "rougeL", "rougeLsum"])}
    ),
}


@pytest.mark.parametrize("id", OPTIONS)
@given(data=st.data())
def test_a_score_does_not_depend_on_the_others_in_its_batch(id, data):
    inputs = data.draw(st.lists(st.tuples(LINES, LINES, OPTIONS[id]), max_size=6))
    samples = [
        make_sample(id, response, reference=f"{reference}a", **options)
        for response, reference, options in inputs
    ]
    metric = find_metric(id)
    assert list(metric.batch(samples)) == list(map(metric.function, samples))


@pytest.mark.parametrize("id", ["nlp:bleu", "nlp:rouge", "nlp:semantic_similarity_distance"])
@pytest.mark.parametrize("text", ["Yes", "The pod is ready now.", "再起動しました", "Под готов"])
def test_the_expected_text_itself_scores_exactly_one(id, text):
    assert score_reply(id, text, reference=text).value == 1


def test_bleu_on_chinese_equals_sacrebleus_zh_tokenizer():
    response, reference = "请重启 nginx 服务器，然后再试。", "请重启 nginx 服务端，然后再试。"
    expected = BLEU(tokenize="zh", effective_order=True).sentence_score(response, [reference])
    assert score_reply("nlp:bleu", response, reference=reference).value == pytest.approx(
        expected.score / 100
    )


@pytest.mark.parametrize(
    ("response", "reference"),
    [
        ("サーバーを再起動してください", "サーバーを再起動してくださる"),
        ("กรุณารีสตาร์ทเครื่อง", "กรุณารีสตาร์ทเครื่อม"),
    ],
)
def test_bleu_gives_partial_credit_in_unspaced_scripts(response, reference):
    assert 0.8 < score_reply("nlp:bleu", response, reference=reference).value < 1


def test_bleu_ignores_unicode_normal_form():
    reference = "Tiếng Việt rất đẹp"
    assert (
        score_reply("nlp:bleu", unicodedata.normalize("NFD", reference), reference=reference).value
        == 1
    )


def test_rouge_reads_other_scripts():
    assert tokenize_for_rouge("Pods再起動 “नमस्ते” E\u0301chec") == [
        "pod",
        *"再起動",
        "नमस्ते",
        "échec",
    ]
    assert score_reply("nlp:rouge", "再起動します", reference="削除します").value == pytest.approx(
        6 / 11
    )


def test_rouge_scores_wordless_response_zero_and_rejects_wordless_reference():
    assert score_reply("nlp:rouge", "...", reference="ready").value == 0
    with pytest.raises(MetricError, match="no words"):
        score_reply("nlp:rouge", "...", reference="...")


def test_rouge_gives_precision_and_recall():
    reason = score_reply("nlp:rouge", "drain the node", reference="drain").reason
    assert "precision 0.3333 and recall 1.0000" in reason


def test_a_bleu_order_out_of_range_is_four_with_a_warning():
    assert "BLEU-4" in score_reply("nlp:bleu", "a b", reference="a b", max_ngram=9).reason
    assert get_check_warnings("nlp:bleu", max_ngram=9) == [
        "c: nlp:bleu: `max_ngram` is not from 1 to 4, so 4 is used"
    ]
    assert get_check_warnings("nlp:bleu", max_ngram=2) == []


@pytest.mark.parametrize(
    ("id", "option", "value"),
    [
        ("nlp:bleu", "max_ngram", "two"),
        ("nlp:rouge", "rouge_type", "rougel"),
        ("nlp:rouge", "rouge_type", ["rouge1"]),
        ("nlp:semantic_similarity_distance", "distance_measure", "cosine"),
        ("nlp:mrr", "method", "fuzzy"),
        ("nlp:mrr", "alpha", 0),
        ("nlp:mrr", "embedding_model", ""),
        ("nlp:mrr", "default_similarity_threshold", 65),
        ("custom:tool_eval", "ordered", "no"),
    ],
)
def test_a_bad_option_is_named_at_load(id, option, value):
    [error] = get_check_errors(id, **{option: value})
    assert f"`{option}` must be" in error


@pytest.mark.parametrize(
    ("id", "misspelt", "suggestion"),
    [
        ("nlp:bleu", "max_ngrams", "max_ngram"),
        ("nlp:rouge", "rougeType", "rouge_type"),
        ("nlp:semantic_similarity_distance", "distance-measure", "distance_measure"),
        ("nlp:mrr", "similarity_threshold", "default_similarity_threshold"),
        ("custom:tool_eval", "fullmatch", "full_match"),
    ],
)
def test_misspelt_option_is_rejected_with_a_suggestion(id, misspelt, suggestion):
    assert get_check_errors(id, **{misspelt: 1}, description="Mine", owner="me") == [
        f"{id}: unknown option `{misspelt}`; did you mean {suggestion!r}?"
    ]


def test_keywords_need_one_whole_group():
    expected = Expected(keywords=(("Helm", "chart"), ("operator", "catalog")))
    assert score_reply("custom:keywords_eval", "A HELM chart", expected).value == 1
    mixed = score_reply("custom:keywords_eval", "helm or an operator", expected)
    assert (mixed.value, mixed.reason) == (0, 'the reply lacks "chart"; or else "catalog"')


def test_a_verify_script_is_scored_by_its_exit_code():
    assert score_reply("script:action_eval", "done", verifications={"t": 0}).value == 1
    assert score_reply("script:action_eval", "done", verifications={"t": 3}).value == 0


@pytest.mark.parametrize(
    ("reply", "verifications", "skipped"),
    [
        (Reply("done"), {"t": Failure("Script", "did not finish")}, False),
        (Reply("done"), {}, False),
        (Reply("done", recorded=True), {}, True),
    ],
)
def test_a_script_with_no_exit_code_has_no_score(reply, verifications, skipped):
    with pytest.raises(MetricError) as raised:
        score_reply("script:action_eval", reply, verifications=verifications)
    assert raised.value.skip is skipped
