"""Converts the lists and dictionaries that pandas and NumPy print into JSON text."""

import ast
import json
import re
import warnings

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<string>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")
      | (?P<number>-?[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?)
      | (?P<constant>True|False|None|nan)
      | (?P<dtype>,\s*+dtype=(?:\w++|'[^']*+')(?=\)))
      | (?P<wrapper>array\(|np\.\w++\()
      | (?P<punctuation>[][{}(),:])
    )""",
    re.VERBOSE,
)
_CONSTANTS = {"True": "true", "False": "false", "None": "null", "nan": "null"}
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


def convert_python_literal(text: str) -> str | None:
    """Return the JSON text of the list or dictionary that `text` prints, or None if it is not one.

    NumPy separates items with whitespace alone, which Python would read as one concatenated
    string. Here they are separate items. An array that NumPy shortened with `...` yields None.
    """
    if not text.startswith(("[", "{")):
        return None
    parts: list[str] = []
    stack: list[tuple[str, str]] = []  # the expected closing character, and its JSON
    position, end = 0, len(text.rstrip())
    is_after_value = False
    while position < end:
        if not (token := _TOKEN.match(text, position)) or (parts and not stack):
            return None
        kind = token.lastgroup or ""
        source, has_space = token[kind], token.start(kind) > position
        position = token.end()
        if kind == "dtype":
            continue
        if source in ("]", "}", ")"):
            closer, json_closer = stack.pop()
            if source != closer:
                return None
            if parts[-1] == ",":
                parts.pop()
            parts.append(json_closer)
            is_after_value = True
        elif source in (",", ":"):
            if not is_after_value:
                return None
            parts.append(source)
            is_after_value = False
        else:
            if is_after_value:
                if not has_space:
                    return None
                parts.append(",")
            is_after_value = kind not in ("wrapper", "punctuation")
            if kind == "wrapper":
                stack.append((")", ""))
            elif kind == "punctuation":
                stack.append((_CLOSERS[source], "}" if source == "{" else "]"))
                parts.append("{" if source == "{" else "[")
            elif (scalar := _convert_scalar(kind, source)) is None:
                return None
            else:
                parts.append(scalar)
    return None if stack else "".join(parts)


def _convert_scalar(kind: str, source: str) -> str | None:
    if kind == "constant":
        return _CONSTANTS[source]
    if kind == "number":
        return f"{source}0" if source.endswith(".") else source
    if "\\" not in source:
        return json.dumps(source[1:-1])
    # `repr` writes no unknown escape, such as `\d`, so a warning means that this is other text.
    with warnings.catch_warnings(action="error"):
        try:
            return json.dumps(ast.literal_eval(source))
        except SyntaxError, ValueError:
            return None


def normalize_json_text(text: str) -> str:
    """Return `text`, converted to JSON if it is a Python literal and not already JSON."""
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return convert_python_literal(text) or text
    return text
