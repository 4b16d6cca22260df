"""Parses promptfoo's text syntax: `__expected` cells, value lists, templates and patterns."""

import re
from collections.abc import Callable

from eval_pipeline.model import Json

SUPPORTED_TYPES = (
    "equals", "contains", "icontains", "contains-any", "contains-all", "icontains-any",
    "icontains-all", "starts-with", "regex", "is-json", "contains-json", "similar", "llm-rubric",
    "latency", "cost",
)  # fmt: skip
_OTHER_TYPES = frozenset({
    "agent-rubric", "answer-relevance", "assert-set", "bleu", "classifier", "contains-html",
    "contains-sql", "contains-xml", "context-faithfulness", "context-recall", "context-relevance",
    "conversation-relevance", "factuality", "finish-reason", "g-eval", "gleu", "guardrails",
    "is-html", "is-refusal", "is-sql", "is-valid-function-call", "is-valid-openai-function-call",
    "is-valid-openai-tools-call", "is-xml", "javascript", "levenshtein", "max-score", "meteor",
    "model-graded-closedqa", "model-graded-factuality", "moderation", "perplexity",
    "perplexity-score", "pi", "python", "rouge-l", "rouge-n", "rouge-s", "ruby", "search-rubric",
    "select-best", "skill-used", "tool-call-f1", "trace-error-spans", "trace-span-count",
    "trace-span-duration", "webhook", "word-count",
})  # fmt: skip
"""The other types of promptfoo 0.126."""
_ALIASES = {"grade": "llm-rubric", "fn": "javascript", "eval": "javascript"}
_CELL_MIN_SIMILARITY = 0.8  # in a YAML file, the default is 0.75
_ASSERTION = re.compile(
    r"(?P<negation>not-)?(?P<type>similar:(?:cosine|dot|euclidean)(?=[(:]|\Z)"
    r"|trajectory:[a-z-]++|[a-z][a-z0-9_-]*+)"
    r"(?P<space>\s*+)(?:\((?P<threshold>[^()]*+)\))?(?::(?P<value>.*))?",
    re.DOTALL | re.IGNORECASE,
)
_TYPE_LIKE = re.compile(r"(?:not|is|i?contains|ends|starts|llm|model|context)-[a-z-]+")
_LIST_ITEM = re.compile(r'[\s,]*+(?:"((?:\\["\\]|""|[^"])*+)"\s*+(?=,|\Z)|([^",][^,]*+)|\Z)')
_PLACEHOLDER = re.compile(r"\{\{\s*+(\w++(?:\.\w++)*+)\s*+\}\}|\{[{%#]")
_PATTERN_TOKEN = re.compile(r"\\k<\w++>|\\.|\[\^\]|\(\?<(?![=!])|.", re.DOTALL)
_UNICODE_SPACES = r"\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"


def parse_assertion(cell: str) -> Json:
    """Return the assertion in an `__expected` cell: `[not-]TYPE[(THRESHOLD)][:VALUE]`.

    Text that names no type is the value of `equals`.

    Raises:
        ValueError: The cell has a malformed type or threshold.
    """
    if not (match := _ASSERTION.fullmatch(cell)):
        return {"type": "equals", "value": cell}
    name, negation, value = match["type"], match["negation"] or "", match["value"]
    type_name = _ALIASES.get(name, name) if value is not None else name
    if name == "file" and (value or "").startswith("//"):
        raise ValueError(f"the file reference {cell[:80]!r} is not supported")
    if not _is_known_type(type_name) or match["space"] or negation not in ("", "not-"):
        is_misspelled = value is not None and (
            _is_known_type(name.lower().replace("_", "-").removeprefix("not-"))
            or _TYPE_LIKE.fullmatch(negation + name)
        )
        if is_misspelled:
            raise ValueError(
                f"unknown assertion type {cell.partition(':')[0]!r}; "
                "to compare the whole cell as text, start it with 'equals:'"
            )
        return {"type": "equals", "value": cell}
    assertion: Json = {"type": negation + type_name}
    if value is not None and value.strip():
        assertion["value"] = value.strip()
    if (threshold := match["threshold"]) is not None:
        assertion["threshold"] = threshold.strip()
    elif type_name.startswith("similar"):
        assertion["threshold"] = _CELL_MIN_SIMILARITY
    return assertion


def _is_known_type(name: str) -> bool:
    return name in SUPPORTED_TYPES or name in _OTHER_TYPES or ":" in name


def split_values(text: str) -> list[str]:
    """Split `text` on the commas outside double quotes. Raises ValueError for a stray quote."""
    values, position = [], 0
    while position < len(text):
        if not (match := _LIST_ITEM.match(text, position)):
            raise ValueError("a value that starts with a quote must end with one, before a comma")
        if match[1] is not None:
            values.append(re.sub(r'\\(["\\])|"(")', r"\1\2", match[1]))
        elif match[2]:
            values.append(match[2].strip())
        position = match.end()
    return values


def render_template(template: str, get_variable: Callable[[str], str]) -> str:
    """Replace each `{{name}}` in `template` with `get_variable(name)`.

    Raises:
        ValueError: `template` refers to a file, or has other Nunjucks syntax, such as a filter.
    """
    if template.startswith(("file://", "package:")):
        raise ValueError(f"the file reference {template[:80]!r} is not supported")

    def render_placeholder(match: re.Match[str]) -> str:
        if not match[1]:
            excerpt = template[match.start() : match.start() + 40]
            raise ValueError(f"the template {excerpt!r} is not supported; only {{{{name}}}} is")
        return get_variable(match[1])

    return _PLACEHOLDER.sub(render_placeholder, template)


def convert_pattern(pattern: str) -> str:
    """Return the Python pattern that matches what the JavaScript `pattern` does."""
    tokens = _PATTERN_TOKEN.findall(pattern)
    is_ascii = not {r"\w", r"\W", r"\d", r"\D", r"\b", r"\B"}.isdisjoint(tokens)
    parts, is_in_class = ["(?a)"] if is_ascii else [], False
    for token in tokens:
        if is_in_class:
            is_in_class = token not in ("]", "[^]")
            token = _UNICODE_SPACES + token if is_ascii and token == r"\s" else token
        elif token == "[":
            is_in_class = True
        elif is_ascii and token in (r"\s", r"\S"):
            token = f"(?u:{token})"
        elif token.startswith("\\k<"):
            token = f"(?P={token[3:-1]})"
        else:
            token = {"[^]": r"[\s\S]", "(?<": "(?P<"}.get(token, token)
        parts.append(token)
    return "".join(parts)
