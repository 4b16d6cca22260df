"""Where forbidden strings occur. `assert:not_contains` and masking share this search."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from ahocorasick_rs import AhoCorasick, BytesAhoCorasick, Implementation

from eval_pipeline.model.matching import parse_term, splits_character
from eval_pipeline.model.normalization import MappedText, compute_key, may_have_html

MASK = "[masked]"
"""Replaces a forbidden string in reports."""
MIN_CASELESS_LENGTH = 4
_LINEAR = Implementation.ContiguousNFA  # the default is quadratic in a long run of `a`
_JSON_SPACE = re.compile(r"\\[nrt]")
_JSON_OPAQUE_ESCAPE = re.compile(r"\\[\\ubf]")


class Occurrences(NamedTuple):
    """The matches in one normalized variant of a text."""

    variant: MappedText
    matches: list[tuple[int, int, str]]  # start and end in `variant.text`, and the forbidden string


class _Automaton:
    """Searches for many normalized forms at once."""

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        pairs = list(dict.fromkeys(entries))
        self._values = [value for _, value in pairs]
        self._finder = AhoCorasick([form for form, _ in pairs], implementation=_LINEAR)

    def find_matches(self, text: str) -> list[tuple[int, int, str]]:
        matches = self._finder.find_matches_as_indexes(text, overlapping=True)
        return [(start, end, self._values[index]) for index, start, end in matches]


class ForbiddenStrings:
    """A set of non-empty strings, searched for in time linear in the text's length.

    A string matches as any substring of the original or the normalized text. One of at least
    `MIN_CASELESS_LENGTH` characters also matches in another letter case, as whole words.
    """

    def __init__(self, values: Collection[str]) -> None:
        terms = {value: parse_term(value) for value in values}
        forms = [(form, value) for value, term in terms.items() for form in term.forms]
        self._markup_values = {value for value, term in terms.items() if term.has_markup}
        self._verbatim = _Automaton((value, value) for value in terms)
        self._cased = _Automaton(forms)
        self._caseless = _Automaton(
            (folded, value)
            for form, value in forms
            if len(unicodedata.normalize("NFC", form)) >= MIN_CASELESS_LENGTH
            for folded in _get_caseless_forms(form)
        )
        keys = [term.key for term in terms.values() if term.key]
        self._keys = BytesAhoCorasick(keys, implementation=_LINEAR)
        # A string without a key is looked for verbatim. If it has other spellings, "" matches all.
        self._keyless_json = [
            "" if term.forms else msgspec.json.encode(value)[1:-1].decode()
            for value, term in terms.items()
            if not term.key
        ]

    def may_occur_in(self, value: object) -> bool:
        """Return False only if no text or number inside the JSON-encodable `value` can match."""
        encoded = msgspec.json.encode(value).decode()
        if self._keyless_json and any(map(encoded.__contains__, self._keyless_json)):
            return True
        if may_have_html(encoded):
            return True
        if "\\" in encoded:
            if _JSON_OPAQUE_ESCAPE.search(encoded):
                return True
            encoded = _JSON_SPACE.sub("", encoded)
        return bool(self._keys.find_matches_as_indexes(compute_key(encoded)))

    def find_values(self, text: str) -> set[str]:
        """Return the forbidden strings that occur in `text`."""
        occurrences = self.find_occurrences(MappedText(text))
        return {value for _, matches in occurrences for _, _, value in matches}

    def find_occurrences(self, original: MappedText) -> Iterator[Occurrences]:
        """Yield each variant of `original` with its matches, which may be none."""
        yield Occurrences(original, self._verbatim.find_matches(original.text))
        for source in original, *_list_decodings(original):
            folded = source.fold_characters()
            stripped = folded.strip_markup()
            yield from self._search_variant(stripped.collapse_spaces())
            if self._markup_values and stripped.text != folded.text:
                for variant, matches in self._search_variant(folded.collapse_spaces()):
                    yield Occurrences(variant, [m for m in matches if m[2] in self._markup_values])

    def _search_variant(self, variant: MappedText) -> Iterator[Occurrences]:
        matches = self._cased.find_matches(variant.text)
        yield Occurrences(variant, [m for m in matches if not splits_character(variant.text, m[1])])
        variant = variant.fold_case()
        matches = self._caseless.find_matches(variant.text)
        yield Occurrences(variant, [m for m in matches if _is_whole_words(variant.text, *m[:2])])


def find_forbidden(text: str, values: Sequence[str]) -> set[str]:
    """Return those of `values` that occur in `text`, by the rules of `ForbiddenStrings`."""
    key = compute_key(text)
    if "\\" in text or "<" in text or "&" in text:
        for decoded in _list_decodings(MappedText(text)):
            key += compute_key(decoded.text)
    candidates = [value for value in values if key.find(parse_term(value).key) >= 0]
    if not candidates or all(map(text.__contains__, candidates)):
        return set(candidates)
    return _compile_strings(tuple(candidates)).find_values(text)


def iter_texts(value: object, *, include_keys: bool = False) -> Iterator[str]:
    """Yield every string and number nested in `value`, and mapping keys if `include_keys`."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str | int | float) and not isinstance(item, bool):
            yield str(item)
        elif isinstance(item, dict):
            pending += [*item, *item.values()] if include_keys else item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, msgspec.Struct):
            pending += msgspec.structs.astuple(item)


_compile_strings = functools.lru_cache(256)(ForbiddenStrings)


def _list_decodings(original: MappedText) -> list[MappedText]:
    """Return `original` with its string escapes decoded, its HTML decoded, and both, if present."""
    unescaped = [original.decode_escapes()] if "\\" in original.text else []
    sources = original, *unescaped
    return unescaped + [source.decode_html() for source in sources if may_have_html(source.text)]


def _get_caseless_forms(form: str) -> tuple[str, ...]:
    """Case-fold `form` and its other cases in Turkish, which has a dotted and a dotless i."""
    turkish_lower = form.replace("I\u0307", "i").replace("I", "\u0131")
    turkish_upper = turkish_lower.replace("i", "I\u0307").upper()
    return form.casefold(), turkish_lower.casefold(), turkish_upper.casefold()


def _is_whole_words(text: str, start: int, end: int) -> bool:
    return not (splits_character(text, end) or _splits_word(text, start) or _splits_word(text, end))


def _splits_word(text: str, index: int) -> bool:
    """A letter of a script without case, such as Chinese, does not extend a Latin word."""
    return 0 < index < len(text) and all(
        text[i].islower() or text[i].isdecimal() or "\u0300" <= text[i] <= "\u036f"
        for i in (index - 1, index)
    )
