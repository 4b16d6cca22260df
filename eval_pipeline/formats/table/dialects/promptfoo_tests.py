"""Parses one promptfoo test, from a row or a record, into a question, checks and labels."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from eval_pipeline.formats.table.dialects.column_paths import MISSING, resolve_path
from eval_pipeline.formats.table.dialects.promptfoo_assertions import (
    combine_checks,
    parse_number,
    translate_assertion,
)
from eval_pipeline.formats.table.dialects.promptfoo_syntax import parse_assertion, render_template
from eval_pipeline.formats.table.readers.cells import UnreadableCell, format_cell
from eval_pipeline.formats.table.schema.structured_cells import convert_to_json
from eval_pipeline.model import InputError, Json

MAX_TAG_LENGTH = 80
_RECORD_KEYS = frozenset(
    {"vars", "assert", "description", "threshold", "metadata", "options", "providerOutput"}
)
_UNSUPPORTED_KEYS = "provider", "providers", "prompts", "assertScoringFunction", "$ref"
_KEY_BY_HEADER = {
    f"__{key}".lower(): key
    for key in ("description", "threshold", "providerOutput", "prefix", "suffix", "metric")
}
_THRESHOLD_HEADER = re.compile(r"__config:__expected([1-9][0-9]{0,3})?:threshold")


class ParsedTest(NamedTuple):
    question: Any
    variables: Json
    used_variables: set[str]
    output: Any  # the recorded reply
    fields: Json  # `checks`, `description`, `extra_tags` and `metadata`, where present


class TestParser:
    """Parses the tests of a table whose column names are `headers`.

    Args:
        source: The file's name, for messages.
        headers: The column names.
        is_record: Whether the tests are records, in which `vars` and `assert` are nested values.

    Raises:
        InputError: A column that starts with `__` is unknown, or a name is repeated.
    """

    def __init__(self, source: str, headers: Sequence[str], is_record: bool) -> None:
        self._headers = [name for name in headers if name]
        is_nested = is_record and ("vars" in headers or "assert" in headers)
        self._record_keys = _RECORD_KEYS.union(_UNSUPPORTED_KEYS) if is_nested else frozenset()
        seen_names: set[str] = set()
        for name in self._headers:
            if name in seen_names:
                raise InputError(f"{source}: the column {name!r} is repeated")
            seen_names.add(name)
            if name.startswith("__") and not (
                name.lower().startswith(("__expected", "__metadata:", "__index_level_"))
                or name.lower() in _KEY_BY_HEADER
                or _THRESHOLD_HEADER.fullmatch(name)
            ):
                raise InputError(f"{source}: the promptfoo column {name!r} is not supported")
        keys = {name.lower() for name in headers}
        self.has_outputs = "__provideroutput" in keys or (is_nested and "provideroutput" in keys)
        self.has_assertions = "assert" in keys or any(k.startswith("__expected") for k in keys)

    def list_variables(self, records: Iterable[Json]) -> list[str]:
        """Return the names of the variables. `records` is read only if they are nested."""
        names = dict.fromkeys(
            name
            for name in self._headers
            if not name.startswith("__") and name not in self._record_keys
        )
        if "vars" in self._record_keys and "vars" in self._headers:
            for record in records:
                if isinstance(variables := record["vars"], dict):
                    names |= dict.fromkeys(variables)
                elif variables:  # `parse_tests` reports it
                    names["input"] = None
        return list(names)

    def parse_tests(self, record: Json, question: str) -> Iterator[ParsedTest]:
        """Yield the test in `record`, or one for each item if its question is a list of texts.

        Args:
            record: The row's values by header.
            question: The variable or template of the question.

        Raises:
            ValueError: The test cannot be translated. The message starts with the location.
        """
        test = self._build_test(record)
        values = test["vars"].get(question)
        is_expanded = isinstance(values, list) and not any(isinstance(v, dict) for v in values)
        for value in values if is_expanded and values else [values]:
            yield _parse_test(test, test["vars"] | {question: value}, question)

    def _build_test(self, record: Json) -> Json:
        """Return the test in the form of a record. Each assertion is paired with its location."""
        test = {key: record[key] for key in self._record_keys if record.get(key) is not None}
        for key in _UNSUPPORTED_KEYS:
            if key in test:
                raise ValueError(f"{key}: this option is not supported")
        for key, kind in ("vars", dict), ("metadata", dict), ("options", dict), ("assert", list):
            if not isinstance(value := test.get(key, kind()), kind):
                expected = "list" if kind is list else "mapping"
                raise ValueError(f"{key}: must be a {expected}, not {format_cell(value)[:60]!r}")
            test[key] = kind(value)
        assertions = [(f"assertion {n}", item) for n, item in enumerate(test["assert"], 1)]
        for key, value in test["options"].items():
            if key in ("prefix", "suffix"):
                test[key] = value
            elif value is not None:
                raise ValueError(f"options: the option {key!r} is not supported")
        thresholds = {}
        for name, value in record.items():
            if not name.startswith("__"):
                if name not in self._record_keys and value is not None:
                    test["vars"].setdefault(name, value)
                continue
            location = f"column {name!r}"
            with _prefix_errors(location):
                if isinstance(cell := format_cell(value), UnreadableCell):
                    raise ValueError(cell)
                if not cell:
                    continue
                if name.lower().startswith("__expected"):
                    assertions.append((location, parse_assertion(str(cell))))
                elif name.lower().startswith("__metadata:"):
                    test["metadata"] |= _parse_metadata(name.partition(":")[2], cell)
                elif match := _THRESHOLD_HEADER.fullmatch(name):
                    thresholds[int(match[1] or 1) - 1] = location, cell
                elif key := _KEY_BY_HEADER.get(name.lower(), ""):
                    test[key] = value if key in ("prefix", "suffix") else cell
        for index, (location, cell) in thresholds.items():
            if index >= len(assertions):
                raise ValueError(f"{location}: the row has no assertion {index + 1}")
            assertions[index][1]["threshold"] = cell
        return test | {"assert": assertions}


@contextlib.contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from None


def _parse_metadata(key: str, cell: str) -> Json:
    if not key.endswith("[]"):
        return {key: str(cell)}
    return {key[:-2]: [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", cell)]}


def _parse_test(test: Json, variables: Json, question_source: str) -> ParsedTest:
    used_variables: set[str] = set()

    def get_variable(path: str) -> str:
        name, *segments = path.split(".")
        used_variables.add(name)
        value = resolve_path(variables.get(name, MISSING), segments)
        if value is MISSING or value is None:
            raise ValueError(f"the test has no variable {path!r}")
        if isinstance(value, list | dict):
            raise ValueError(f"the variable {path!r} must be text to be used in a template")
        if isinstance(text := format_cell(value), UnreadableCell):
            raise ValueError(f"the variable {path!r}: {text}")
        return _reject_file_reference(text)

    with _prefix_errors("the question"):
        question = variables.get(question_source)
        if "{{" in question_source:
            question = render_template(question_source, get_variable)
        elif type(question) is str:
            question = _render_question(_reject_file_reference(question), variables, get_variable)
        if question and (test.get("prefix") or test.get("suffix")):
            if isinstance(question, list | dict | UnreadableCell):
                raise ValueError("must be text to have a prefix or suffix")
            prefix, suffix = test.get("prefix") or "", test.get("suffix") or ""
            question = f"{prefix}{format_cell(question)}{suffix}"
    checks = []
    for location, assertion in test["assert"]:
        with _prefix_errors(location):
            checks.append(translate_assertion(assertion, get_variable))
    with _prefix_errors("threshold"):
        combined = combine_checks(checks, parse_number("the value", test.get("threshold")))
    with _prefix_errors("metadata"):
        metadata = convert_to_json(test["metadata"])
    fields = {
        "checks": combined,
        "description": str(format_cell(test.get("description"))),
        "extra_tags": list(_iter_tags(test["metadata"])),
        "metadata": metadata,
    }
    fields = {key: value for key, value in fields.items() if value}
    return ParsedTest(question, variables, used_variables, test.get("providerOutput"), fields)


def _render_question(text: str, variables: Json, get_variable: Any) -> str:
    """Substitute the test's other variables. Any other braces are part of the question."""
    return re.sub(
        r"\{\{\s*+(\w++)\s*+\}\}", lambda m: get_variable(m[1]) if m[1] in variables else m[0], text
    )


def _reject_file_reference(text: str) -> str:
    if text.lstrip().startswith(("file://", "package:")):
        raise ValueError(f"the file reference {text[:80]!r} is not supported")
    return text


def _iter_tags(metadata: Json) -> Iterator[str]:
    """Yield `KEY:VALUE` for each short scalar. The values of `tags` need no prefix."""
    for key, values in metadata.items():
        for value in values if isinstance(values, list) else [values]:
            text = "" if isinstance(value, dict | list) else format_cell(value)
            if 0 < len(text) <= MAX_TAG_LENGTH and text.isprintable():
                yield text if key in ("tag", "tags") else f"{key}:{text}"
