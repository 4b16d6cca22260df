"""Escape text for files that users open in a spreadsheet."""

_FORMULA_STARTS = ("=", "+", "-", "@")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    # Some spreadsheets strip leading whitespace before they parse a cell.
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text
