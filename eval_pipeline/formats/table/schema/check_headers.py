"""Classify a header that is not a field's name, so that no check is dropped or misread."""

import re
from collections.abc import Mapping, Sequence

from eval_pipeline.formats.table.readers.header import is_probable_typo, normalize_header

_MODAL = "(must|should|expect(ed|s)?)"
_CONTAIN = "(to)?(contain|include|mention|say)s?"
_STRINGS = "(key)?(word|string|phrase|term|text)s?"
_SYNONYMS = {
    "not_contains": (
        f"({_MODAL}|do(es)?)?(not|n['\u2019]?t|never){_CONTAIN}({_STRINGS})?"
        f"|(forbid(den)?|banned|prohibited|disallowed)({_STRINGS})?"
    ),
    "contains": f"{_MODAL}{_CONTAIN}({_STRINGS})?|(required|expected)?key(word|phrase)s?",
    "tools": "(expect(ed)?|required)tool(s|names?)?",
    "expected_tool_calls": "(expect(ed)?|required)((tool|function)?calls?|actions)",
    "forbidden_tools": (
        "(forbid(den)?|banned|prohibited|disallowed|blocked|denied)(tool|function)(s|calls?|names?)?"
    ),
    "expected_state": "expect(ed)?(final|end)state",
    "number": "expect(ed)?number",
    "refusal": f"{_MODAL}(to)?refus(e|al)",
    "expected": (
        "(expect(ed)?|correct|right|gold(en)?|ideal)(answer|response|output|reply|result)s?"
    ),
}
"""Each pattern matches a whole normalized header that means exactly its field."""

_NEGATION = (
    "forbid|banned|prohibit|disallow|unexpected|unwanted|blocked|denied|(black|block|deny)list"
)
_FORBIDDEN_TOOLS = re.compile(f"(?=.*(tool|call|function))(?=.*({_NEGATION}|not|never|^no))")
_CHECK_HEADER = re.compile(
    f"{_NEGATION}|expect|^(must|should|assert)|contain(?!er|ment)|keyword|refus|regex|rubric|jsonschema"
    "|^(not?|never|dont|donot|doesnot)(to)?(includ|mention|say|tool|call|match|equal)"
    "|(not|never)(to)?(be)?(call|invok)"
    "|(correct|right|gold(en)?|ideal|wrong)(answer|response|output)"
    "|^(max|min)(imum)?(tool|call|latency|cost|token|length|word|char|time|duration|step|score)"
    "|^(allowed|required|write)(tool|word|string|phrase|term)|(latency|cost)(limit|budget|ceiling)"
    "|^(tolerance|inorder|required|criteria|equals|pattern|startswith|endswith|(in|ex)cludes)$"
)
_DATA_HEADERS = frozenset({"orderid"})  # one letter from `ordered`
_UNIT_SUFFIXES = {"max_latency_ms": "ms", "max_cost_usd": "usd"}


def suggest_field(header: str, names: Mapping[str, Sequence[str]]) -> str | None:
    """Return the field of `names` that `header` is a synonym or a one-letter typo of, if any."""
    from rapidfuzz.distance import OSA

    normalized = normalize_header(header).rstrip("0123456789")
    if normalized in _DATA_HEADERS:
        return None
    for field, pattern in _SYNONYMS.items():
        if re.fullmatch(pattern, normalized):
            return field
    for field, field_names in names.items():
        # A prefix, as in `icontains`, or another unit would change the check's meaning.
        candidates = (
            name for name in map(normalize_header, field_names) if name[0] == normalized[:1]
        )
        has_same_unit = normalized.endswith(_UNIT_SUFFIXES.get(field, ""))
        if has_same_unit and any(OSA.distance(normalized, name) <= 1 for name in candidates):
            return field
    return None


def is_check_header(header: str, names: Mapping[str, Sequence[str]]) -> bool:
    """Whether `header` describes a check, or resembles one of `names`."""
    if normalize_header(header) in _DATA_HEADERS:
        return False
    is_similar = any(is_probable_typo(header, field_names) for field_names in names.values())
    return is_similar or bool(_CHECK_HEADER.search(normalize_header(header)))


def is_forbidden_tools_header(header: str) -> bool:
    """Whether `header` describes tools that must not be called."""
    return bool(
        _FORBIDDEN_TOOLS.match(normalize_header(header))
        and _CHECK_HEADER.search(normalize_header(header))
    )
