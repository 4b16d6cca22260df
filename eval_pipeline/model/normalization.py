"""Text reduced to what a reader sees, optionally with each character's index in the original."""

import functools
import html
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple, Self

type Edit = tuple[int, int, str]
"""The start index, end index and replacement of a substring."""

MARKUP_CHARACTERS = frozenset("*_`~\\")

# Control characters other than white space, and Unicode's default-ignorable code points.
_INVISIBLE = (
    "\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f"
    "\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff\ufff0-\ufffb"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
_ASCII_CONTROLS = bytes([*range(0x09), *range(0x0E, 0x1C), 0x7F])
_ASCII_EQUIVALENTS = {
    character: replacement
    for replacement, characters in {
        "-": "\u058a\u2010\u2012\u2013\u2014\u2015\u2043\u2212\u2e3a\u2e3b",
        "'": "\u02b9\u02bb\u02bc\u2018\u2019\u201a\u201b\u2032\u2039\u203a",
        '"': "\xab\xbb\u201c\u201d\u201e\u201f\u300c\u300d\u300e\u300f\u301d\u301e\u301f",
        " ": "\u1680\u2800",
        "/": "\u2044\u2215",
        ".": "\u066b",
        ",": "\u066c",
    }.items()
    for character in characters
}
_FOLDED_CHARACTER = re.compile(f"[{_INVISIBLE}{''.join(_ASCII_EQUIVALENTS)}]")
# NFKD alone would merge these with the preceding digit, and turn ten squared into 102.
_NUMBER_SUFFIX = re.compile(
    r"([\xb2\xb3\xb9\u2070\u2074-\u2079])(?<=\d.)"
    r"|[\xbc-\xbe\u2150-\u215e](?<=\d.)|\uff0c(?<=[0-9].)(?=[0-9])"
)
_LOWER_CASE = bytes(range(256)).lower()
_IGNORED_BYTES = bytes(range(33)) + b"\x7f^,.'" + "".join(MARKUP_CHARACTERS).encode()
_IGNORED_CHARACTER = re.compile("[\x85\u2028\u2029\u0307]")  # line breaks, and the dot of İ
_WHITE_SPACE = re.compile(r"\s{2,}|[^\S ]")
_MARKUP = re.compile(r"\\[*_`~$.-]|\*+|_+|`+|~+")
_DELIMITERS = {run: (run,) for run in ("*", "**", "_", "__", "`", "``", "~~")} | {
    "***": ("**", "*"),
    "___": ("__", "_"),
}
_ESCAPE = re.compile(
    r"\\+(?:u(d[89ab][0-9a-f]{2})\\+u(d[c-f][0-9a-f]{2})|u([0-9a-f]{4})|x([0-9a-f]{2})"
    r"""|((?-i:[nrt])|["'/]))?""",
    re.IGNORECASE,
)
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_INLINE_ELEMENTS = (
    "a|abbr|b|bdi|bdo|big|cite|code|data|del|dfn|em|font|i|img|ins|kbd|label|mark|nobr|q|s|samp"
    "|small|span|strike|strong|sub|sup|time|tt|u|var|wbr"
)
_HTML_REFERENCE = r"&(?:#[0-9]{1,32};?|#x[0-9a-f]{1,32};?|[a-z][a-z0-9]{1,31};)"
# No alternative reads past the next `<`, which keeps the search linear.
_HTML = re.compile(
    rf"""</?(?:(br)|{_INLINE_ELEMENTS})(?=[\s/>])(?:[^<>"']++|"[^"<]*+"|'[^'<]*+'|["'])*+>"""
    rf"|<!--[^<]*?-->|{_HTML_REFERENCE}",
    re.IGNORECASE | re.ASCII,
)
_HTML_START = re.compile(
    rf"</?(?:br|{_INLINE_ELEMENTS})\b|<!--|{_HTML_REFERENCE}", re.IGNORECASE | re.ASCII
)


def fold_characters(text: str) -> str:
    """Return `text` in NFKD, with ASCII hyphens and quotes and without invisible characters."""
    return _FOLDED_CHARACTER.sub(_get_ascii_equivalent, unicodedata.normalize("NFKD", text))


def compute_key(text: str) -> bytes:
    """Return a coarse form of `text`, for rejecting it cheaply before a full search.

    The key has no letter case, white space, markup or digit separators. Wherever a string matches
    a text, its key is a substring of the text's key.
    """
    if not text.isascii():
        text = _IGNORED_CHARACTER.sub("", fold_characters(text).casefold()).replace("\u0131", "i")
    return text.encode("utf-8", "replace").translate(_LOWER_CASE, _IGNORED_BYTES)


def may_have_html(text: str) -> bool:
    """Return False only if `decode_html` would change neither `text` nor a JSON string in it."""
    return ("<" in text or "&" in text) and _HTML_START.search(text) is not None


class MappedText(NamedTuple):
    """Text under normalization. Each method returns the result of one step."""

    text: str
    offsets: array[int] | None = None  # each character's index in the original, if tracked

    @classmethod
    def track_offsets(cls, text: str) -> Self:
        """Return `text` with offsets that the later steps keep up to date."""
        return cls(text, array("I", range(len(text))))

    def decode_escapes(self) -> MappedText:
        """Decode JSON and Python string escapes, however many times they were applied."""
        return self._substitute(_ESCAPE, _decode_escape)

    def decode_html(self) -> MappedText:
        """Remove inline HTML tags and comments, and decode character references."""
        return self._substitute(_HTML, _decode_html)

    def fold_characters(self) -> MappedText:
        """Apply `fold_characters`, keeping exponents and fractions apart from their numbers."""
        if self.text.isascii():
            if len(self.text.encode().translate(None, _ASCII_CONTROLS)) == len(self.text):
                return self
            return self._map_characters(fold_characters)
        separated = self._substitute(_NUMBER_SUFFIX, _separate_number_suffix)
        return separated._map_characters(fold_characters)

    def fold_case(self) -> MappedText:
        """Apply Unicode case folding."""
        return self._map_characters(str.casefold)

    def strip_markup(self, markers: str = "*_`~\\") -> MappedText:
        """Remove Markdown's paired delimiters and escapes that start with one of `markers`."""
        if not any(map(self.text.__contains__, markers)):
            return self
        return self._apply_edits(sorted(_find_markup(self.text, markers)))

    def collapse_spaces(self) -> MappedText:
        """Replace each run of white space with one space."""
        if self.offsets is None:
            return MappedText(" ".join(f".{self.text}.".split())[1:-1])  # the dots keep the edges
        if self.text.isprintable() and "  " not in self.text:
            return self
        return self._substitute(_WHITE_SPACE, lambda _: " ")

    def _map_characters(self, convert: Callable[[str], str]) -> MappedText:
        """The length of what `convert` makes of a character must not depend on its context."""
        text = convert(self.text)
        if self.offsets is None or (self.text.isascii() and len(text) == len(self.text)):
            return MappedText(text, self.offsets)
        lengths = map(functools.cache(lambda character: len(convert(character))), self.text)
        offsets = chain.from_iterable(map(repeat, self.offsets, lengths, strict=True))
        return MappedText(text, array("I", offsets))

    def _substitute(
        self, pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str]
    ) -> MappedText:
        if self.offsets is None:
            return MappedText(pattern.sub(replace, self.text))
        return self._apply_edits((*m.span(), replace(m)) for m in pattern.finditer(self.text))

    def _apply_edits(self, edits: Iterable[Edit]) -> MappedText:
        parts, offsets, index = list[str](), array("I"), 0
        for start, end, replacement in edits:
            parts += self.text[index:start], replacement
            if self.offsets is not None:
                offsets += self.offsets[index:start]
                offsets.extend(repeat(self.offsets[start], len(replacement)))
            index = end
        text = "".join([*parts, self.text[index:]])
        return MappedText(text, None if self.offsets is None else offsets + self.offsets[index:])


def _get_ascii_equivalent(match: re.Match[str]) -> str:
    return _ASCII_EQUIVALENTS.get(match[0], "")


def _separate_number_suffix(match: re.Match[str]) -> str:
    if match[0] == "\uff0c":  # a full-width comma between ASCII digits separates list items
        return ", "
    return ("^" if match[1] else " ") + match[0]


def _decode_escape(match: re.Match[str]) -> str:
    high, low, code_unit, byte, character = match.groups()
    if digits := (high + low if high else code_unit or (byte and f"00{byte}")):
        return bytes.fromhex(digits).decode("utf-16-be", "replace")
    return _SHORT_ESCAPES.get(character, character) if character else "\\"


def _decode_html(match: re.Match[str]) -> str:
    if match[0].startswith("&"):
        return html.unescape(match[0])
    return " " if match[1] else ""


def _find_markup(text: str, markers: str) -> Iterator[Edit]:
    """Yield a deletion for each escaping backslash and each delimiter that has a partner.

    The characters in `snake_case`, `*.log`, `a * b` and `2*3*4` are not delimiters.
    """
    openers: dict[str, tuple[int, int, bool]] = {}
    for match in _MARKUP.finditer(text):
        run, (start, end) = match[0], match.span()
        if run[0] not in markers:
            continue
        if run[0] == "\\":
            yield start, start + 1, ""
            continue
        before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
        can_open = run[0] == "`" or not (after.isspace() or (run[0] == "_" and before.isalnum()))
        can_close = run[0] == "`" or not (before.isspace() or (run[0] == "_" and after.isalnum()))
        is_operator = run[0] == "*" and before.isdecimal() and after.isdecimal()
        index = start
        for delimiter in _DELIMITERS.get(run, ()):
            opener = openers.pop(delimiter, None) if can_close else None
            if opener and opener[2]:  # between digits, only emphasis within one word counts
                is_word = text[opener[1] : start].isalnum()
                opener = opener if is_word and not (run == "*" and after.isalnum()) else None
            if opener:
                yield opener[0], opener[0] + len(delimiter), ""
                yield index, index + len(delimiter), ""
            elif can_open:
                openers[delimiter] = index, end, is_operator
            index += len(delimiter)
