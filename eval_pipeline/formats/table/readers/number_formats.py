"""Formats a number as a spreadsheet displays it: 7 with the format `000` is `007`."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

_MAX_DIGITS = 15  # a spreadsheet's precision
_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[\$[^\]]*\]|\[[A-Za-z]+\]|[-+$€£¥()% ])*'
_FORMAT = re.compile(
    rf"(?P<before>{_LITERAL})(?P<whole>[#,]*[0,]*[0#])(?:\.(?P<places>0*#*))?(?P<after>{_LITERAL})"
)
_LITERAL_TOKEN = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^\]-]*)[^\]]*\]|\[\w+\]|(.)')
_DECIMAL_CONTEXT = Context(prec=400, rounding=ROUND_HALF_UP)


def format_number(value: float, number_format: str) -> str:
    """Return `value` as displayed, with English decimal and grouping separators.

    Raises:
        ValueError: `number_format` is unsupported, or `value` exceeds a spreadsheet's precision.
    """
    number = Decimal(f"{value:.{_MAX_DIGITS}g}")
    if abs(number) >= 10**_MAX_DIGITS:
        raise ValueError(f"is a number of over {_MAX_DIGITS} digits, which a spreadsheet rounds")
    if number_format.lower() in ("general", "@"):
        return f"{number:f}"
    sections = number_format.split(";")
    section_index = 1 if number < 0 else 2 if number == 0 else 0
    match = _FORMAT.fullmatch(sections[section_index if section_index < len(sections) else 0])
    if not match:
        raise ValueError(f"is a number in the format {number_format!r}, which is not read")
    prefix, suffix, decimals = match["before"], match["after"], match["places"] or ""
    is_percent = any(token[4] == "%" for token in _LITERAL_TOKEN.finditer(prefix + suffix))
    rounded = _DECIMAL_CONTEXT.quantize(
        abs(number) * (100 if is_percent else 1), Decimal(10) ** -len(decimals)
    )
    integer_part, _, fraction = f"{rounded:f}".partition(".")
    integer_part = integer_part.lstrip("0").zfill(match["whole"].count("0"))
    if "," in match["whole"]:
        integer_part = re.sub(r"\B(?=(\d{3})+$)", ",", integer_part)
    point = "." + fraction.rstrip("0").ljust(decimals.count("0"), "0") if decimals else ""
    sign = "-" if number < 0 and rounded and len(sections) == 1 else ""
    return sign + _render_literal(prefix) + integer_part + point + _render_literal(suffix)


def _render_literal(number_format: str) -> str:
    return "".join("".join(groups) for groups in _LITERAL_TOKEN.findall(number_format))
