"""Reads promptfoo's tests: rows with `__expected` columns, or records with `vars` and `assert`."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from eval_pipeline.formats.table.readers.cells import Grid, RawRow, format_cell
from eval_pipeline.formats.table.readers.header import ColumnSpec, format_headers
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import InputError, Json

_SPECIAL_HEADER = re.compile(
    r"__(expected[\w -]*|description|threshold|providerOutput|prefix|suffix|metadata:[^,;|\t]+)",
    re.IGNORECASE,
)
_QUESTION_VARIABLES = "message", "user_message", "user_query", "user_question", "user_prompt"
_LABEL_FIELDS = frozenset({"id", "tag", "response"})
_VARIABLE_NAMES = frozenset({
    "goal", "persona", "number", "tolerance", "rubric", "regex", "tools", "keywords", "forbidden",
    "refusal", "ordered", "required", "turn", "repeat",
})  # fmt: skip
"""Beside assertions, these headers are variables for templates, and not fields of our schema."""
_QUESTION, _TEST, _OUTPUT = "(question)", "assert", "providerOutput"


def find_test_header(
    source: str, grids: Sequence[Grid], spec: ColumnSpec, are_worksheets: bool
) -> tuple[Grid, RawRow] | None:
    """Return the grid and header of promptfoo's tests, or None if `grids` have no such header.

    Raises:
        InputError: Several worksheets have one.
    """
    matches = []
    for grid in grids:
        for number, cells in grid.header_candidates:
            texts = [cell.strip() for cell in cells if isinstance(cell, str)]
            has_question = not spec.list_missing_fields(spec.match_columns(texts))
            has_vars = "vars" in texts and (not has_question or "vars." in "".join(texts))
            has_record_keys = not number and (has_vars or "assert" in texts)
            if has_record_keys or any(map(_SPECIAL_HEADER.fullmatch, texts)):
                matches.append((grid, (number, [str(format_cell(cell)) for cell in cells])))
                break
            if has_question and len(texts) > 1:  # a header of our schema, so later rows are data
                break
    if are_worksheets and len(matches) > 1:
        descriptions = ", ".join(grid.description for grid, _ in matches)
        raise InputError(
            f"{source}: several worksheets fit ({descriptions}); choose one with --sheet"
        )
    return max(matches, key=lambda match: len(match[1][1]), default=None)


class PromptfooReader:
    """Presents promptfoo's tests as a table with a column for each variable.

    Args:
        source: The file's name, for messages.
        grid: The tests as they were read.
        header: The header of `grid`.
        spec: The columns of our schema, with the `--column` flags.

    Attributes:
        grid: The translated table.
        spec: `spec`, with the columns of the question and the assertions.
        used_headers: The columns that a translation has read. Complete after the last row.

    Raises:
        InputError: A column is not supported, or no variable is known to be the question.
    """

    def __init__(self, source: str, grid: Grid, header: RawRow, spec: ColumnSpec) -> None:
        from eval_pipeline.formats.table.dialects.promptfoo_tests import TestParser

        self._source, self._grid, self._header = source, grid, header
        self._parser = TestParser(source, header[1], is_record=not header[0])
        if self._parser.has_assertions:
            names = {
                field: [name for name in headers if name not in _VARIABLE_NAMES]
                for field, headers in spec.names.items()
            }
            spec = dataclasses.replace(spec, names=names | {"expected": [], "conversation": []})
        variables = self._parser.list_variables(record for _, record in self._iter_records())
        self._question = self._select_question(variables, spec)
        is_template = "{{" in self._question
        self._question_header = _QUESTION if is_template else self._question
        self._names = [*variables, *([_QUESTION] if is_template else []), _TEST]
        overrides = {"assert": _TEST} | dict(spec.overrides)
        overrides |= {"input": self._question_header} if self._question else {}
        if self._parser.has_outputs and "response" not in overrides:
            overrides["response"] = _OUTPUT
            self._names.append(_OUTPUT)
        self.spec = dataclasses.replace(spec, overrides=overrides)
        self.used_headers: set[str] = set()
        id_indexes = self.spec.match_columns(self._names).get("id", ())
        self._id_headers = [self._names[index] for index in id_indexes]
        description = f"promptfoo tests in {grid.description}"
        self.grid = Grid(description, [(header[0], self._names)], self._iter_rows)

    def _select_question(self, variables: list[str], spec: ColumnSpec) -> str:
        """Return the variable or template of the question, or "" if another field replaces it."""
        matches = spec.match_columns(variables)
        if "{{" in (override := spec.overrides.get("input", "")):
            return override
        if len(matches.get("input", ())) == 1:
            return variables[matches["input"][0]]
        if override or "input" in matches or not spec.list_missing_fields(matches):
            return ""  # `find_header` reports an ambiguous or missing column
        labels = {variables[i] for field in _LABEL_FIELDS for i in matches.get(field, ())}
        others = [name for name in variables if name not in labels]
        candidates = [name for name in others if name.lower() in _QUESTION_VARIABLES] or others
        if len(candidates) == 1:
            return candidates[0]
        if not others:
            raise InputError(f"{self._source}: the tests have no variable to use as the question")
        template = " ".join(f"{{{{{name}}}}}" for name in others[:2])
        raise InputError(
            f"{self._source}: which variable is the question? Pass --column input=VARIABLE, or "
            f"a template such as --column 'input={template}'; the variables are "
            f"{format_headers(others)}"
        )

    def _iter_records(self) -> Iterator[tuple[int, Json]]:
        header_row, names = self._header
        indexes = [index for index, name in enumerate(names) if name]
        keys = [names[index] for index in indexes]
        for number, values in self._grid.iter_rows(self._header, indexes):
            texts = list(map(format_cell, values))
            if any(texts) and not (header_row and texts == keys):
                yield number, dict(zip(keys, values, strict=True))

    def _iter_rows(self, _: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        names, errors = [self._names[index] for index in column_indexes], ErrorCollector()
        with errors:
            for number, record in self._iter_records():
                try:
                    tests = list(self._parser.parse_tests(record, self._question))
                except ValueError as error:
                    errors.append(f"{self._source}: row {number}, {error}")
                    continue
                for index, test in enumerate(tests):
                    self.used_headers.update(test.used_variables)
                    values: dict[str, Any] = test.variables | {
                        self._question_header: test.question,
                        _OUTPUT: test.output,
                        _TEST: msgspec.to_builtins(test.fields) or None,
                    }
                    for name in self._id_headers if index else ():
                        if case_id := format_cell(values.get(name)):
                            values[name] = f"{case_id} ({index + 1})"
                    yield number, [values.get(name) for name in names]
        errors.raise_if_any()
