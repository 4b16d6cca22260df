"""Decides whether a function returned reply fields, or structured output with the same keys."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from eval_pipeline.agents.reply_parser import REPLY_FIELDS, TEXT_KEYS
from eval_pipeline.model import Turn
from eval_pipeline.model.text import parse_json


def select_output(outcome: dict[str, str], turn: Turn) -> dict[str, str]:
    """Return `outcome`, with its whole `output` as the text if the schema of `turn` describes it.

    `{"answer": "Paris", "confidence": 0.9}` is structured output if the schema names more of its
    keys than of any JSON in the `answer`, and names each reply field that it has.
    """
    schemas = [c.options.get("schema") for c in turn.checks if c.metric == "assert:json_schema"]
    if not (schemas and "output" in outcome):
        return outcome
    names = set(_iter_property_names(schemas))
    output = _parse_object(outcome["output"])
    keys = {key for key, value in output.items() if value is not None or key in names}
    if keys.intersection(REPLY_FIELDS) - names:
        return outcome
    text = next((output[key] for key in TEXT_KEYS if output.get(key) is not None), None)
    inner = _parse_object(text) if isinstance(text, str) else text
    if len(keys & names) <= len(names.intersection(inner if isinstance(inner, dict) else ())):
        return outcome
    return {"parts": msgspec.json.encode({"text": outcome["output"]}).decode()}


def _parse_object(text: str) -> dict[str, Any]:
    """Return the JSON object between the outermost braces of `text`, or else an empty one."""
    with contextlib.suppress(ValueError, RecursionError):
        return dict(parse_json(text[text.index("{") : text.rindex("}") + 1]))
    return {}


def _iter_property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        for keyword in "properties", "required":
            if isinstance(names := schema.get(keyword), dict | list):
                yield from (name for name in names if isinstance(name, str))
        schema = list(schema.values())
    for item in schema if isinstance(schema, list) else ():
        yield from _iter_property_names(item)
