"""Tokenize text for BLEU and ROUGE. The cache is per word, since whole texts rarely recur."""

import functools
import string
import unicodedata
from collections.abc import Callable
from itertools import chain
from typing import Any

from eval_pipeline.metrics.porter import stem_word

WORD_CACHE_SIZE = 2**17
_WORD_BYTES = (string.ascii_lowercase + string.digits).encode()
_SEPARATORS_TO_SPACES = bytes(byte if byte in _WORD_BYTES else ord(" ") for byte in range(256))
# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = r"[\p{L}\p{N}]"
_WORD = rf"(?V1)[{_LETTER}&&{_UNSPACED}]\p{{M}}*|(?:[{_LETTER}--{_UNSPACED}]\p{{M}}*)+"
_CHARACTER_TOKEN = rf"(?V1)[{_UNSPACED}\u30fc[\p{{P}}--\p{{ASCII}}]]\p{{M}}*"


def tokenize_bleu_pair(response: str, reference: str) -> tuple[list[str], list[str]]:
    """Return the tokens of both texts in NFC, by the tokenizer that suits their script.

    If either has a script without spaces between words, each character of that script and each
    non-ASCII punctuation mark is a token. Everything else is split by `tokenize_for_bleu`.
    """
    if not (response.isascii() and reference.isascii()):
        response, reference = (unicodedata.normalize("NFC", t) for t in (response, reference))
        has_unspaced_script = _compile_pattern(_UNSPACED).search
        if has_unspaced_script(response) or has_unspaced_script(reference):
            substitute = _compile_pattern(_CHARACTER_TOKEN).sub
            response, reference = (substitute(r" \g<0> ", t) for t in (response, reference))
    return tokenize_for_bleu(response), tokenize_for_bleu(reference)


def tokenize_for_bleu(text: str) -> list[str]:
    """Return sacrebleu's `13a` tokens. No rule spans a space, so words are split separately."""
    return list(chain.from_iterable(map(_split_13a, text.rstrip().split(" "))))


def tokenize_for_rouge(text: str) -> list[str]:
    """Return stemmed tokens: rouge-score's for ASCII, plus the words of other scripts."""
    text = text.lower()
    if text.isascii():
        words = text.encode().translate(_SEPARATORS_TO_SPACES).decode().split()
    else:
        words = _compile_pattern(_WORD).findall(unicodedata.normalize("NFC", text))
    return list(map(_stem_token, words))


@functools.lru_cache(WORD_CACHE_SIZE)
def _split_13a(word: str) -> tuple[str, ...]:
    return (word,) if word.isalnum() else tuple(_load_13a_tokenizer()(word).split())


@functools.lru_cache(WORD_CACHE_SIZE)
def _stem_token(word: str) -> str:
    return stem_word(word) if len(word) > 3 and word.isascii() and word[-1].isalpha() else word


@functools.cache
def _load_13a_tokenizer() -> Callable[[str], str]:
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    return Tokenizer13a()


@functools.cache
def _compile_pattern(pattern: str) -> Any:
    import regex

    return regex.compile(pattern)
