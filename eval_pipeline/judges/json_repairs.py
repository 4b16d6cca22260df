"""Read a judge's nearly valid JSON, rejecting any repair that changes its content."""

import json
import re
from collections.abc import Iterator
from typing import Any

from eval_pipeline.model import Json
from eval_pipeline.model.text import replace_surrogates

MAX_REPAIR_LENGTH = 16_000
"""Characters. The repair library's running time is not linear in every input."""

_BRACE = re.compile(r"[{}]")
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_KEY_END = re.compile(r"""["'\u201d]\s*+:""")
_KEY_NAME = re.compile(r"[\w -]+")
_MISSING_OR_SPLIT_VALUE = re.compile(r"""["']\s*+:\s*+(?:[,}\]]|[-.0-9]++\s*+,\s*+[0-9])""")
_UNICODE_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}")
_BACKSLASHES = re.compile(r"\\++[nrt]?")
_TOKEN = re.compile(r"""[\w.+-]+|[^\s,"']""")


def repair_object(text: str, start: int) -> tuple[Json, int] | None:
    """Read the malformed JSON object whose opening brace is `text[start]`.

    A repair may change only quotes, commas, escapes and whitespace.

    Returns:
        The object and the index after its closing brace. None if the object is truncated,
        ambiguous or longer than MAX_REPAIR_LENGTH.
    """
    import json_repair

    if (end := _find_closing_brace(text, start)) is None:
        return None
    source = text[start:end]
    unescaped = _ESCAPE.sub("", source)
    if unescaped.count('"') % 2:  # the brace is inside an unterminated string
        return None
    if _MISSING_OR_SPLIT_VALUE.search(unescaped):
        return None
    try:
        value = replace_surrogates(json_repair.loads(source, skip_json_loads=True))
        if not isinstance(value, dict):
            return None
        # Unescaped quotes can make a key part of another string, which hides a second score.
        keys = list(_iter_keys(value))
        if len(_KEY_END.findall(unescaped)) > len(keys) or not all(map(_KEY_NAME.fullmatch, keys)):
            return None
        if _tokenize_content(source) != _tokenize_content(json.dumps(value, ensure_ascii=False)):
            return None
    except ValueError, RecursionError:
        return None
    return value, end


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, start, start + MAX_REPAIR_LENGTH):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return None


def _iter_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _iter_keys(item)


def _tokenize_content(source: str) -> list[str]:
    """The words, numbers, brackets and colons of `source`, independent of quoting and escaping."""
    ascii_source = "".join(c if c.isascii() else _encode_character(c) for c in source)
    lowered = _UNICODE_ESCAPE.sub(lambda escape: escape[0].lower(), ascii_source)
    return [_normalize_token(token) for token in _TOKEN.findall(_BACKSLASHES.sub(" ", lowered))]


def _encode_character(character: str) -> str:
    return '"' if character in "\u201c\u201d" else json.dumps(character)[1:-1]


def _normalize_token(token: str) -> str:
    try:
        return repr(float(token))
    except ValueError:
        return {"True": "true", "False": "false", "None": "null"}.get(token, token)
