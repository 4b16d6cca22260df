"""Rewrites the cells that DeepEval, Ragas, Inspect and MT-Bench write differently from us."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from eval_pipeline.formats.table.dialects.multiple_choice import translate_choices
from eval_pipeline.formats.table.readers.cells import ListCell, UnreadableCell, format_cell
from eval_pipeline.formats.table.readers.header import normalize_header
from eval_pipeline.formats.table.readers.rows import Row, Table
from eval_pipeline.formats.table.schema.structured_cells import load_cell_value
from eval_pipeline.formats.validation import ErrorCollector

type Cells = dict[str, str]

_MESSAGE_LIST = re.compile(r"\[\s*\{")
_OBJECT_LIST = re.compile(r"\[\s*[A-Z]\w*\(")  # the repr of Python objects
_STRING_LIST = re.compile(r"""\[\s*(["']|np\.str_\()""")
_SOURCE_MARKER = re.compile(r"deepeval_source=.*?,deepeval_context=", re.DOTALL)
_ARGUMENT_KEYS = "input_parameters", "inputParameters", "arguments", "args"
_DESCRIPTIVE_KEYS = frozenset({"name", "type", "description", "reasoning", "output", "turn"})
_DEFINITION_KEYS = frozenset({"function", "parameters", "input_schema"})


def translate_rows(table: Table, rows: Iterator[Row], has_only_text: bool) -> Iterator[Row]:
    """Yield `rows` with their cells in our schema.

    Args:
        table: The table, whose headers identify the tool that wrote it.
        rows: Its rows, which are changed in place.
        has_only_text: Whether the format has no lists, so that `expected` has them as text.

    Raises:
        InputError: Some cells have no translation. It is raised after the last row.
    """
    keys = {field: normalize_header(header) for field, header in table.columns.items()}
    has_deepeval_columns = (
        keys.get("response") == "actualoutput" or keys.get("expected") == "expectedoutput"
    )
    has_joined_contexts = keys.get("contexts") == "retrievalcontext" or (
        keys.get("contexts") == "context" and has_deepeval_columns
    )
    # Each step runs on the rows that have a cell for its field.
    candidates: list[tuple[str, bool, Callable[[Cells], None]]] = [
        ("expected", has_only_text, _parse_answer_list),
        ("expected", keys.get("expected") == "groundtruths", _drop_empty_answer_list),
        ("choices", True, translate_choices),
        ("input", "messages" not in keys, _move_input_messages),
        ("turns", keys.get("expected") == "reference", _distribute_references),
        ("messages", keys.get("messages") == "turns", _translate_turn_tools),
        ("contexts", has_joined_contexts, _split_contexts),
        ("tools", keys.get("tools") == "tools", lambda cells: _drop_definitions(table, cells)),
        ("tools", True, _translate_expected_tools),
        ("tool_calls", keys.get("tool_calls") == "toolscalled", _translate_called_tools),
        ("expectations", True, _translate_expectations),
    ]
    steps = [(field, step) for field, applies, step in candidates if applies and field in keys]
    errors = ErrorCollector()
    with errors:
        for row in rows:
            for field, step in steps:
                if field in row.cells and not isinstance(row.cells[field], UnreadableCell):
                    try:
                        step(row.cells)
                    except ValueError as error:
                        errors.append(table.format_error(row.number, field, str(error)))
            if not errors:
                yield row
    errors.raise_if_any()


def _load_list(cell: str) -> list[Any]:
    """Return the list in `cell`, or an empty list if it has none."""
    with contextlib.suppress(ValueError):
        return list(load_cell_value(cell, list, ""))
    return []


def _parse_answer_list(cells: Cells) -> None:
    """Only strings are alternatives, since `[1, 2, 3]` is usually the answer itself."""
    if _STRING_LIST.match(cells["expected"]):
        items = _load_list(cells["expected"])
        if items and all(isinstance(item, str) for item in items):
            cells["expected"] = format_cell(items)


def _drop_empty_answer_list(cells: Cells) -> None:
    if cells["expected"] == "[]":
        del cells["expected"]


def _move_input_messages(cells: Cells) -> None:
    if _MESSAGE_LIST.match(cells["input"]):
        items = _load_list(cells["input"])
        if items and all(isinstance(item, dict) and "role" in item for item in items):
            cells["input_messages"] = format_cell(items)
            del cells["input"]
        elif items and isinstance(items[0], dict) and items[0].get("type") == "human":
            raise ValueError("is a multi-turn Ragas sample, which is not supported; use messages")


def _distribute_references(cells: Cells) -> None:
    """MT-Bench has one reference for each turn, which may be empty."""
    references, questions = cells.get("expected"), _load_list(cells["turns"])
    if not isinstance(references, ListCell) or any(isinstance(q, dict) for q in questions):
        return
    if len(questions) > 1:
        if len(references.value) != len(questions):
            raise ValueError(
                f"has {len(questions)} turns, but reference has {len(references.value)} items"
            )
        pairs = zip(questions, references.value, strict=True)
        cells["turns"] = format_cell([{"input": q, "expected": answer} for q, answer in pairs])
        del cells["expected"]


def _split_contexts(cells: Cells) -> None:
    cell = cells["contexts"]
    if isinstance(cell, ListCell):
        items = list(cell.items)
    elif cell == "[]" or _STRING_LIST.match(cell):
        return
    else:
        items = cell.split("|")
    texts = [item[m.end() :] if (m := _SOURCE_MARKER.match(item)) else item for item in items]
    cells["contexts"] = format_cell(texts) or "[]"


def _list_tool_objects(cell: str) -> list[dict[str, Any]]:
    """Return the items of a list that has a mapping, each as a mapping."""
    items = _load_list(cell) if cell.startswith("[") else []
    if not any(isinstance(item, dict) for item in items):
        return []
    return [item if isinstance(item, dict) else {"name": item} for item in items]


def _drop_definitions(table: Table, cells: Cells) -> None:
    """In a chat log, `tools` lists what the model was offered and not what it must call."""
    tools = _list_tool_objects(cells["tools"])
    if tools and all("name" not in t or not _DEFINITION_KEYS.isdisjoint(t) for t in tools):
        if any("type" in tool or "name" in tool for tool in tools):
            del cells["tools"]
            warning = f"{table.source}: column 'tools' has tool definitions, which are not checks"
            table.warnings.extend([] if warning in table.warnings else [warning])


def _get_arguments(tool: dict[str, Any]) -> Any:
    return next((tool[key] for key in _ARGUMENT_KEYS if tool.get(key) is not None), None)


def _translate_expected_tools(cells: Cells) -> None:
    if not (tools := _list_tool_objects(cells["tools"])):
        if _MESSAGE_LIST.match(cells["tools"]) or _OBJECT_LIST.match(cells["tools"]):
            load_cell_value(cells["tools"], list, '[{"name": "lookup"}]')  # raises the syntax error
        return
    for number, tool in enumerate(tools, 1):
        if not (isinstance(tool.get("name"), str) and tool["name"].strip()):
            raise ValueError(f"tool {number} has no name")
        if unknown := sorted(tool.keys() - _DESCRIPTIVE_KEYS - set(_ARGUMENT_KEYS)):
            raise ValueError(f"tool {number} has the unknown key {unknown[0]!r}")
    cells["tools"] = format_cell(list(dict.fromkeys(tool["name"] for tool in tools)))
    if any(map(_get_arguments, tools)):
        if "expected_tool_calls" in cells:
            raise ValueError("has arguments, so expected_tool_calls must be empty")
        calls = [{"name": tool["name"], "arguments": _get_arguments(tool)} for tool in tools]
        cells["expected_tool_calls"] = format_cell(calls)


def _convert_call(tool: dict[str, Any]) -> dict[str, Any]:
    return {"arguments": _get_arguments(tool), "result": tool.get("output")} | tool


def _translate_turn_tools(cells: Cells) -> None:
    """Give each call of a DeepEval turn an assistant message of its own, before the turn's text."""
    messages: list[Any] = []
    for turn in _load_list(cells["messages"]):
        tools = format_cell(turn.get("tools_called")) if isinstance(turn, dict) else ""
        for call in map(_convert_call, _list_tool_objects(tools)):
            call["id"] = str(len(messages))
            messages.append({"role": "assistant", "tool_calls": [call]})
            result = format_cell(call["result"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
        messages.append(turn)
    if messages:
        cells["messages"] = format_cell(messages)


def _translate_called_tools(cells: Cells) -> None:
    cell = cells["tool_calls"]
    if tools := _list_tool_objects(cell):
        cells["tool_calls"] = format_cell(list(map(_convert_call, tools)))
    elif re.fullmatch(r"[\w.-]++(\s*+[;,|]\s*+[\w.-]++)*+", cell):
        cells["tool_calls"] = format_cell(re.findall(r"[\w.-]+", cell))


def _translate_expectations(cells: Cells) -> None:
    """Add DeepEval's required and prohibited behaviors to the rubric."""
    expectations = load_cell_value(cells.pop("expectations"), dict, '{"must": ["Be polite"]}')
    lines = [cells["rubric"]] if "rubric" in cells else []
    for key, value in expectations.items():
        if key in ("must", "must_not", "mustNot") and isinstance(value, list):
            label = "Required" if key == "must" else "Prohibited"
            lines += [f"{label} behavior: {format_cell(item)}" for item in value]
        elif value is not None:
            raise ValueError(f"the option {key!r} is not supported")
    if lines:
        cells["rubric"] = "\n".join(lines)
