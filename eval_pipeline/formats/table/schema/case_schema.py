"""Generates the JSON Schema of a case from the fields that the table reader accepts."""

from eval_pipeline.formats.table.schema.columns import HEADERS_BY_FIELD, MAX_TURNS, QUESTION_FIELDS
from eval_pipeline.formats.table.schema.messages import MEDIA_PART_TYPES, ROLES, TEXT_PART_TYPES
from eval_pipeline.formats.table.schema.row_parser import CASE_FIELDS
from eval_pipeline.model import Json


def _refer_to(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def _build_list(items: Json, **keywords: int) -> Json:
    return {"type": "array", "items": items, **keywords}


def _build_integer(minimum: int) -> Json:
    return {"type": "integer", "minimum": minimum, "maximum": 999_999_999}


_TEXT = {"type": ["string", "number", "boolean"]}
_TEXTS = {"anyOf": [_TEXT, _build_list(_TEXT)]}
_NAMES = {"anyOf": [{"type": "string"}, _build_list({"type": "string"})]}
_BOOLEAN = {"enum": [True, False, "yes", "no", "true", "false"]}
_DECIMAL = {"type": ["number", "string"], "pattern": r"\d"}
_MAPPING = {"type": "object"}

FIELD_SCHEMAS: dict[str, tuple[Json, str]] = {
    "input": (_TEXT, "The question sent to the agent."),
    "turns": (
        _build_list({"anyOf": [_TEXT, _refer_to("Turn")]}, minItems=1),
        "Questions or cases, asked in order as one conversation.",
    ),
    "messages": (
        _build_list(_refer_to("Message"), minItems=1),
        "OpenAI chat messages: history and a question, or a recorded conversation.",
    ),
    "goal": (_TEXT, "What a simulated user wants to achieve."),
    "persona": (_TEXT, "Who the simulated user is."),
    "max_turns": (
        _build_integer(1) | {"maximum": MAX_TURNS},
        "The most messages that the simulated user sends.",
    ),
    "expected": (_TEXTS, "The correct answer, or a list of acceptable answers."),
    "contains": (_TEXTS, "Strings that the reply must contain."),
    "not_contains": (_TEXTS, "Strings that the reply must not contain."),
    "refusal": (_BOOLEAN, "Whether the reply must be a refusal."),
    "tools": (_NAMES, "Tools that must be called without an error."),
    "expected_tool_calls": (
        _build_list(_refer_to("ExpectedCall")),
        "Calls that must be made and succeed.",
    ),
    "ordered": (_BOOLEAN, "Whether expected_tool_calls must be made in order."),
    "write_tools": (_NAMES, "Tools whose every successful call must be in expected_tool_calls."),
    "forbidden_tools": (_NAMES, "Tools that must never be called."),
    "max_tool_calls": (_build_integer(0), "The most tool calls allowed."),
    "expected_state": (_MAPPING | {"minProperties": 1}, "What the final state must include."),
    "regex": (_TEXT, "A pattern that must match part of the reply."),
    "json_schema": (_MAPPING, "A JSON Schema that the reply must be valid against."),
    "number": (_DECIMAL, "The value of the reply's last number."),
    "tolerance": (_DECIMAL | {"minimum": 0}, "The largest allowed difference from number."),
    "rubric": (_TEXTS, "Criteria that a judge applies to the reply."),
    "max_latency_ms": (_build_integer(1), "The latency limit."),
    "max_cost_usd": (_DECIMAL | {"minimum": 0}, "The cost limit."),
    "extra_checks": (
        _build_list(_refer_to("ExtraCheck")),
        "Checks by metric id and options. A manifest cannot have them.",
    ),
    "response": ({}, "A recorded reply."),
    "contexts": ({"type": ["string", "array"]}, "The documents retrieved for a recorded reply."),
    "tool_calls": (_build_list(_refer_to("ToolCall")), "The calls of a recorded reply."),
    "state": (_MAPPING, "The final state after a recorded reply."),
    "latency_ms": ({"type": "number", "minimum": 0}, "The latency of a recorded reply."),
    "repeat": (_build_integer(0), "Tells apart the recorded tries of one case."),
    "required": (_BOOLEAN, "Whether the suite can pass only if this case does."),
    "id": (_TEXT, "The case's name."),
    "conversation": (_TEXT, "Rows with the same value are the turns of one case."),
    "turn": (_TEXT, "The position of this row in its conversation."),
    "tag": (_TEXTS, "Labels for filters and breakdowns."),
    "masked_fields": (_NAMES, "Fields with a masked value. The case cannot pass while it is set."),
}
"""The schema and description of each field's value."""

_TOOL_NAME = {"type": "string", "pattern": r"\S"}
_NAMED = {"type": "object", "required": ["name"], "properties": {"name": _TOOL_NAME}}
_PART = {
    "type": ["string", "object"],
    "required": ["type"],
    "properties": {"type": {"enum": [*TEXT_PART_TYPES, "refusal", *MEDIA_PART_TYPES]}},
}
_STRUCTURES = {
    "ExpectedCall": {
        "type": ["string", "object"],
        "required": ["name"],
        "properties": {"name": _TOOL_NAME, "arguments": {"type": ["object", "string", "null"]}},
        "additionalProperties": False,
    },
    "ExtraCheck": {
        "type": "object",
        "required": ["metric"],
        "properties": {
            "metric": {"type": "string"},
            "threshold": {"type": ["number", "null"], "minimum": 0, "maximum": 1},
            "options": _MAPPING,
            "expected": _MAPPING,
        },
        "additionalProperties": False,
    },
    "ToolCall": {
        "anyOf": [
            _TOOL_NAME,
            _NAMED,
            *(
                {"type": "object", "required": [key], "properties": {key: _NAMED}}
                for key in ("function", "custom")
            ),
        ],
        "properties": {"is_error": {"type": ["boolean", "null"]}},
    },
    "Message": {
        "type": "object",
        "required": ["role"],
        "properties": {
            "role": {"enum": list(ROLES)},
            "tool_calls": {"type": ["array", "null"], "items": _refer_to("ToolCall")},
            "is_error": {"type": ["boolean", "null"]},
        },
        "if": {"properties": {"role": {"enum": ["tool", "function"]}}},
        "else": {"properties": {"content": {"not": _MAPPING, "items": _PART}}},
    },
}


def build_case_definitions() -> Json:
    """Return the `$defs` of a schema whose cases refer to `#/$defs/Case`."""
    fields = {
        field: {
            "description": FIELD_SCHEMAS[field][1],
            "anyOf": [FIELD_SCHEMAS[field][0], {"type": "null"}],
        }
        for field in HEADERS_BY_FIELD
    }
    properties = {
        name: _refer_to(field) for field, names in HEADERS_BY_FIELD.items() for name in names
    }
    turn_names = [
        name
        for field in HEADERS_BY_FIELD
        if field not in CASE_FIELDS
        for name in HEADERS_BY_FIELD[field]
    ]
    case = {
        "type": "object",
        "properties": properties | {"name": _refer_to("id")},
        "anyOf": _require_any(QUESTION_FIELDS),
    }
    turn = {
        "type": "object",
        "properties": {name: properties[name] for name in turn_names},
        "anyOf": _require_any(("input",)),
        "additionalProperties": False,
    }
    return {"Case": case, "Turn": turn, **_STRUCTURES, **fields}


def _require_any(fields: tuple[str, ...]) -> list[Json]:
    return [{"required": [name]} for field in fields for name in HEADERS_BY_FIELD[field]]
