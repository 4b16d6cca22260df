"""Numbers in normalized text: digit grouping, boundaries and equality."""

import re
from decimal import Decimal

_GROUPED_NUMBER = re.compile(
    r"""(?=\d)(?<!\d)(?<!\d[.,'])(?:
        (?<![\[.])(?!0)\d{1,3}(?:(?:,\d\d){0,6},\d{3}|(?:,\d{3}){2,9})(?!,?\d)  # 1,00,000; 1,000
      | (?!0)\d{1,3}(?:'\d{3}){1,9}(?!'?\d)
      | (?<![A-Za-z/:])(?<!\d[ -])(?!0)\d{1,3}(?:[ ]\d{3}){1,9}(?![ ]?\d)
      | (?!0)\d{1,3}(?:(?:\.\d{3}){2,9}(?!\.?\d)|\.\d{3}(?=,\d|[ ]?€))  # 1.000 alone is a decimal
    )""",
    re.VERBOSE,
)
_SEPARATORS = str.maketrans("", "", ",.' ")
# Each matches at an index where the number on one side continues on the other.
_CONTINUES_LEFT = re.compile(r"(?<=\d)|(?<=\d\.)|(?<=\.)(?<![^\s($-]\.)|(?<=-)(?<![^\s(\[=:$]-)")
_CONTINUES_RIGHT = re.compile(r"\d|\.\d")
_ZERO_FRACTION = re.compile(r"[.,]00?(?![.,]?\d)")
_DECIMAL_COMMA = re.compile(r"(?<![\d,\[])\d+(,)\d++(?!,\d|\])")
_MAX_DIGITS = 40
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)")
_PADDED_NUMBER = re.compile(r"^[-+]?0\d|\.\d*0$")


def remove_grouping(text: str) -> str:
    """Return `text` without the separators that group digits, as in `1,000` and `1 000`."""
    return _GROUPED_NUMBER.sub(lambda match: match[0].translate(_SEPARATORS), text)


def splits_number(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` starts or ends inside a longer number.

    A minus sign and a fraction are part of a number, except a zero fraction as in `18.00`.
    `text` must have no digit grouping.
    """
    if text[start].isdecimal() and (
        _CONTINUES_LEFT.match(text, start) or _is_decimal_comma(text, start - 1)
    ):
        return True
    if not text[end - 1].isdecimal():
        return False
    if _ZERO_FRACTION.match(text, end):
        return text[start:end].rstrip("0123456789").endswith(".")  # 4.1 in 4.1.0
    return bool(_CONTINUES_RIGHT.match(text, end)) or _is_decimal_comma(text, end)


def is_equal_number(actual: str, expected: str) -> bool:
    """Return whether both texts are numbers of the same value.

    If `expected` has leading zeros or trailing decimal zeros (`007`, `1.10`), it may be an
    identifier, so its digits must match exactly.
    """
    if not (expected[-1:].isdecimal() and _NUMBER.fullmatch(expected := remove_grouping(expected))):
        return False
    actual = remove_grouping(actual)
    if _PADDED_NUMBER.search(expected):
        return actual == expected
    return bool(_NUMBER.fullmatch(actual)) and Decimal(actual) == Decimal(expected)


def _is_decimal_comma(text: str, index: int) -> bool:
    """The comma in `3,5` is decimal; those in `1,2,3` and `[1,2]` separate list items."""
    if index < 1 or text[index : index + 1] != ",":
        return False
    matches = _DECIMAL_COMMA.finditer(text, max(0, index - _MAX_DIGITS), index + _MAX_DIGITS)
    return any(match.start(1) == index for match in matches)
