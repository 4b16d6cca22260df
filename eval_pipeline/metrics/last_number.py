"""Finds the last number of a text, in the notations of any locale."""

import re
import unicodedata
from collections import deque
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from eval_pipeline.model.numerals import remove_grouping

MAX_NUMBER_LENGTH = 400
_CONTEXT_LENGTH = 8
# Each replacement has one character, so that indexes still refer to the original text.
_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d", "-")
    | dict.fromkeys("\u00a0\u2007\u2009\u202f", " ")
    | dict.fromkeys("\u066b\uff0e", ".")
    | {"\u066c": ",", "\u2019": "'", "\u2044": "/"}
)
# Between ASCII digits it is sentence punctuation.
_FULLWIDTH_COMMA = re.compile("(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19]{3})")
_VULGAR_FRACTIONS = "\u00bc-\u00be\u2150-\u215e"
# Digits after a Latin letter are part of a name (`H2O`, `Q3`), unless it ends a currency code.
_TOKEN = re.compile(
    rf"""(?P<number>
        (?:(?:USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|Rs\.?|Rp)|(?<![A-Za-z]))
        (?P<digits>
            (?:(?<![\w.,)])\.)?\d(?:\d|(?:[.,'/ ]|\{{,\}}|\\,)(?=\d))*+
            (?:[eE][-+]?\d{{1,3}}(?!\w))?
        )
        (?:[ ]?(?P<fraction>[{_VULGAR_FRACTIONS}]))?
      | (?P<lone_fraction>[{_VULGAR_FRACTIONS}])
    ) | \d++(?:\.\d++)*+""",
    re.VERBOSE,
)
_CURRENCY = r"(?:[A-Z]{0,2}[$\u00a2-\u00a5\u0e3f\u20a0-\u20c0\uffe0-\uffe6]|[A-Z]{3}|Rs\.?)"
# A hyphen after a word or number joins a range or a name: `10-15`, `5%-7%`, `A-7`.
_MINUS_SIGN = re.compile(rf"(?<![A-Za-z\u00c0-\u052f\d%)\u00b0-])-[*_`]*(?:{_CURRENCY} ?)?\Z")
_DECIMAL = re.compile(r"(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
_DECIMAL_COMMA = re.compile(r"\d+,\d+")
_FRACTION = re.compile(r"(?:(\d+) )?(\d+)/(\d+)")


class Number(NamedTuple):
    """A number and its span in the text."""

    value: Fraction | None  # None: a date, a version or a malformed number
    start: int
    end: int


def find_last_number(text: str) -> Number | None:
    """Return the last number of `text`, or None if it has none.

    Digits of any script, digit grouping, a decimal comma, a fraction, an exponent and a minus sign
    before or after a currency symbol are understood. Words such as `million` are not.
    """
    if not text.isascii():
        text = _FULLWIDTH_COMMA.sub(",", text.translate(_PUNCTUATION))
    matches = deque((match for match in _TOKEN.finditer(text) if match["number"]), maxlen=1)
    if not matches:
        return None
    match = matches[0]
    start, end = match.span()
    value, is_last_of_list = _parse_digits(
        match["digits"] or "0", text[start - 1 : start], text[end : end + 2]
    )
    if value is not None and (fraction := match["fraction"] or match["lone_fraction"]):
        value += Fraction(unicodedata.numeric(fraction)).limit_denominator(10)
    has_sign = _MINUS_SIGN.search(text, max(0, start - _CONTEXT_LENGTH), start)
    return Number(-value if value and has_sign and not is_last_of_list else value, start, end)


def _parse_digits(digits: str, before: str, after: str) -> tuple[Fraction | None, bool]:
    """Return the value of `digits`, and whether they were a list whose last item it is."""
    digits = digits.replace("{,}", ",").replace("\\,", " ")
    if not digits.isascii():
        digits = "".join(str(unicodedata.decimal(character, character)) for character in digits)
    prefix, suffix = "[" * (before == "["), "€" * after.lstrip().startswith("€")
    digits = remove_grouping(prefix + digits + suffix).removeprefix(prefix).removesuffix(suffix)
    is_list = False
    if " " in digits and not _FRACTION.fullmatch(digits):
        digits, is_list = digits.rpartition(" ")[2], True
    if _DECIMAL_COMMA.fullmatch(digits) and not prefix:
        digits = digits.replace(",", ".")
    elif "," in digits:
        digits, is_list = digits.rpartition(",")[2], True
    if len(digits) > MAX_NUMBER_LENGTH:
        return None, is_list
    if (fraction := _FRACTION.fullmatch(digits)) and int(fraction[3]):
        return int(fraction[1] or 0) + Fraction(int(fraction[2]), int(fraction[3])), is_list
    return Fraction(Decimal(digits)) if _DECIMAL.fullmatch(digits) else None, is_list
