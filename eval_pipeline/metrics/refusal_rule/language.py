"""Chooses the phrase files that apply to a reply."""

import functools
import re
from typing import Any

from eval_pipeline.metrics.refusal_rule.lexicon import LANGUAGES

MAX_SAMPLE_CHARACTERS = 2000
MIN_ENGLISH_WORD_SHARE = 0.25
MIN_UNSUPPORTED_PROBABILITY = 0.15
MIN_UNSUPPORTED_RATIO = 4  # to the probability of the likeliest supported language
MIN_CANDIDATE_RATIO = 0.02  # likewise

# Varieties that the model confuses with the standard language. "zxx" is non-linguistic content.
_ALIASES = {
    "wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "hbo": "he", "ms": "id", "pcm": "en",
    "zxx": "en",
}  # fmt: skip
# Frequent in English and rare in other languages.
_ENGLISH_WORDS = frozenset(
    re.findall(
        r"\S+",
        "the and that this with you your it it's is are was not cannot can't won't don't i'm of "
        "or be have will would what how but sorry help please they there from which about",
    )
)
_CODE_OR_URL = re.compile(r"```.*?(?:```|$)|`[^`\n]*`|https?://\S+", re.DOTALL)
_WORD = re.compile(r"[^\W\d_]+(?:'[a-z]+)?")
_NON_LATIN_LETTER = re.compile(r"[^\W\d_\x00-\u024f\u1e00-\u1eff]")


class UnsupportedLanguageError(Exception):
    """No phrase file covers the reply. The argument is the detected language's ISO 639 code."""


def detect_languages(text: str) -> list[str]:
    """Return the supported languages that `text` may be in, likeliest first.

    Text with no identifiable language, such as a number, a name or code, counts as English.

    Raises:
        UnsupportedLanguageError: `text` is clearly in a language outside `LANGUAGES`.
    """
    prose = _CODE_OR_URL.sub(" ", text.strip()[:MAX_SAMPLE_CHARACTERS]).replace("\u2019", "'")
    words = _WORD.findall(prose)
    is_latin = len(_NON_LATIN_LETTER.findall(prose)) < 2
    english_count = sum(word.lower() in _ENGLISH_WORDS for word in words)
    if is_latin and english_count >= MIN_ENGLISH_WORD_SHARE * len(words):
        return ["en"]  # skips loading the model, which takes most of a second

    ranking = [(_ALIASES.get(code, code), p) for code, p in _load_identifier().rank(prose)]
    supported = [(code, p) for code, p in ranking if code in LANGUAGES]
    (top_code, top_probability), supported_probability = ranking[0], supported[0][1]
    is_name = is_latin and (len(words) == 1 or all(word.istitle() for word in words))
    if not is_name and top_probability >= max(
        MIN_UNSUPPORTED_PROBABILITY, MIN_UNSUPPORTED_RATIO * supported_probability
    ):
        raise UnsupportedLanguageError(top_code)
    candidates = [code for code, p in supported if p >= MIN_CANDIDATE_RATIO * supported_probability]
    return list(dict.fromkeys([*candidates, "en"]))


@functools.cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
