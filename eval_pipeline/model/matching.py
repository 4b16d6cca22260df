"""Whether a reply contains or equals an expected text, as a reader would see it."""

import functools
import re
import unicodedata
from typing import NamedTuple

from eval_pipeline.model.normalization import MARKUP_CHARACTERS, MappedText, compute_key
from eval_pipeline.model.numerals import is_equal_number, remove_grouping, splits_number

# In an expected text, underscores, tildes and backslashes are literal, as in `__init__`.
_EXPECTED_MARKERS = "*`"
# Diacritics, kana voicing marks and Hangul jamo that NFKD split from the preceding character.
_CHARACTER_CONTINUATION = re.compile("[\u0300-\u036f\u0653-\u0655\u1161-\u11ff\u3099\u309a]")
_PLAIN_BYTES = bytes(b for b in [*b"\t\n\r", *range(32, 127)] if chr(b) not in MARKUP_CHARACTERS)
_CONTEXT_LENGTH = 2
_SIGNIFICANT_CONTEXT = re.compile(r"[^ -~\n]|[0-9*_`~\\-]")
_TYPOGRAPHIC_CHARACTERS = "".join(MARKUP_CHARACTERS) + " -'\"^"


class SearchTerm(NamedTuple):
    """A string to search for, prepared by `parse_term`."""

    forms: tuple[str, ...]  # normalized spellings; empty if only the exact string matches
    has_markup: bool  # it must also be searched for in text that keeps its Markdown delimiters
    key: bytes  # from `compute_key`


@functools.lru_cache(4096)
def parse_term(value: str) -> SearchTerm:
    """Normalize `value` for searching.

    A value that is only typography, such as an em dash or `**`, asks about exactly those
    characters, so it gets no normalized form.
    """
    folded = MappedText(value).fold_characters()
    text = folded.collapse_spaces().text
    is_typography = not text.strip(_TYPOGRAPHIC_CHARACTERS) or (
        text != value and text.isascii() and not any(map(str.isalnum, value))
    )
    if is_typography:
        return SearchTerm((), False, compute_key(value))
    stripped = folded.strip_markup(_EXPECTED_MARKERS).collapse_spaces().text
    forms = (text, stripped) if stripped != text and any(map(str.isalnum, stripped)) else (text,)
    return SearchTerm(forms, not MARKUP_CHARACTERS.isdisjoint(text), compute_key(value))


def splits_character(text: str, end: int) -> bool:
    """Return whether index `end` of normalized `text` is inside a character such as `é`."""
    return _CHARACTER_CONTINUATION.match(text, end) is not None


def contains_text(
    text: str, value: str, *, ignore_case: bool = False, within_line: bool = False
) -> bool:
    """Return whether `text` contains `value` after both are normalized.

    A number in `value` does not match part of a longer one, and digit grouping is ignored.
    Letter case counts unless `ignore_case` is true. A space in a one-line `value` also matches a
    line break, unless `within_line` is true.
    """
    if ignore_case and text.isascii() and value.isascii():
        text, value = text.lower(), value.lower()
    if _has_plain_occurrence(text, value):
        return True
    term = parse_term(value)
    if compute_key(text).find(term.key) < 0:  # faster than `in`, which first tries an integer
        return False
    if not term.forms:
        return value in text
    forms = dict.fromkeys([*term.forms, *map(remove_grouping, term.forms)])
    has_digit = any(map(str.isdecimal, term.forms[0]))
    folded = MappedText(text).fold_characters()
    for variant in (folded.strip_markup(), folded)[: 1 + term.has_markup]:
        searched = remove_grouping(variant.text) if has_digit else variant.text
        if " " in term.forms[0]:
            if within_line and "\n" not in value:
                searched = searched.replace("\n", " \0 ")  # no normalized form has a NUL
            searched = MappedText(searched).collapse_spaces().text
        searched = searched.casefold() if ignore_case else searched
        if any(_has_occurrence(searched, f.casefold() if ignore_case else f) for f in forms):
            return True
    return False


def contains_verbatim(text: str, value: str, *, ignore_case: bool = False) -> bool:
    """Return whether `value` is a substring of `text`, with no normalization."""
    return value.lower() in text.lower() if ignore_case else value in text


def starts_with_text(text: str, prefix: str, *, ignore_case: bool = False) -> bool:
    """Return whether `text` starts with `prefix`, by the rules of `contains_text`."""
    term = parse_term(prefix)
    if not term.forms:
        return text.lstrip().startswith(prefix)
    folded = MappedText(text).fold_characters()
    for variant in (folded.strip_markup(), folded)[: 1 + term.has_markup]:
        searched = remove_grouping(variant.collapse_spaces().text.lstrip())
        for form in (remove_grouping(form.lstrip()) for form in term.forms):
            if ignore_case:
                searched, form = searched.casefold(), form.casefold()
            if searched.startswith(form) and not (
                splits_character(searched, len(form)) or splits_number(searched, 0, len(form))
            ):
                return True
    return False


def equals_text(text: str, expected: str) -> bool:
    """Return whether `text` equals `expected` after both are normalized.

    Letter case and final punctuation are ignored, and numbers compare by value.
    """
    if text == expected:
        return True
    if _is_plain(text) and _is_plain(expected):
        actual_form, expected_form = _trim_answer(text), _trim_answer(expected)
        return actual_form == expected_form or is_equal_number(actual_form, expected_form)
    actual_text = MappedText(text).fold_characters()
    expected_text = MappedText(expected).fold_characters()
    actual_form = _trim_answer(actual_text.strip_markup().text)
    expected_form = _trim_answer(expected_text.strip_markup(_EXPECTED_MARKERS).text)
    if actual_form == expected_form or is_equal_number(actual_form, expected_form):
        return True
    return not MARKUP_CHARACTERS.isdisjoint(expected_form) and expected_form == _trim_answer(
        actual_text.strip_markup(_EXPECTED_MARKERS).text
    )


def _is_plain(text: str) -> bool:
    """Whether normalization would change nothing in `text` but its white space."""
    return text.isascii() and not text.encode().translate(None, _PLAIN_BYTES)


def _has_plain_occurrence(text: str, value: str) -> bool:
    """Fast path: `value` occurs verbatim, with no neighbour that could extend it."""
    if (start := text.find(value)) < 0:
        return False
    end = start + len(value)
    if value[:1].isalpha() and value[-1].isalpha():
        return text.isascii() or text[end : end + 1].isascii()
    before, after = text[max(0, start - 2) : start], text[end : end + 2]
    if before[1:] == " " == after[:1] and before[0].isalpha() and after[1:].isalpha():
        return True
    return not (
        text[start - 1 : start] == "."
        or _SIGNIFICANT_CONTEXT.search(text, max(0, start - _CONTEXT_LENGTH), start)
        or _SIGNIFICANT_CONTEXT.search(text, end, end + _CONTEXT_LENGTH)
    )


def _has_occurrence(text: str, form: str) -> bool:
    start = -1
    while (start := text.find(form, start + 1)) >= 0:
        end = start + len(form)
        if not (splits_character(text, end) or splits_number(text, start, end)):
            return True
    return False


def _trim_answer(text: str) -> str:
    text = " ".join(text.casefold().split())
    end = len(text)
    while end and _is_final_punctuation(text[end - 1]):
        end -= 1
    return text[:end].lstrip("¡¿") or text


@functools.lru_cache(1024)
def _is_final_punctuation(character: str) -> bool:
    """The `%` of `50%` and the `#` of `C#` are punctuation too, but not terminal."""
    if character.isascii() or not unicodedata.category(character).startswith("P"):
        return character in " .!?,;:"
    import regex

    return regex.match(r"\p{Terminal_Punctuation}", character) is not None
