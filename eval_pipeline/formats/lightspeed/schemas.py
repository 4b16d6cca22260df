"""Generates JSON Schemas for editors. Run this module with an output directory to write them."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from eval_pipeline.formats.evalsuite.cases import CaseSpec
from eval_pipeline.formats.lightspeed.dataset import (
    Conversation,
    DatasetWithMetadata,
    RecordedCall,
    TurnSpec,
)
from eval_pipeline.formats.lightspeed.system import SystemConfig
from eval_pipeline.formats.lightspeed.tenant import ALLOWED_KEYS
from eval_pipeline.formats.table.schema.case_schema import build_case_definitions
from eval_pipeline.model import Json


class _JsonSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Json:
        return {k: v for k, v in super().default_schema(schema).items() if v is not None}


class _YamlSchemaGenerator(_JsonSchemaGenerator):
    def str_schema(self, schema: Any) -> Json:
        """Also accept numbers and booleans: editors type an unquoted `7`, which is read as text."""
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}


def generate_schemas() -> dict[str, str]:
    """Return the JSON text of each schema, by file name."""
    data_type: Any = list[Conversation] | DatasetWithMetadata
    manifest = _generate_schema(
        "EvalSuite manifest", list[CaseSpec] | data_type, _JsonSchemaGenerator
    )
    for model in Conversation, TurnSpec:
        definition = manifest["$defs"][model.__name__]
        definition["properties"] = {
            k: v for k, v in definition["properties"].items() if k in ALLOWED_KEYS
        }
    del manifest["$defs"][RecordedCall.__name__]
    case_definitions = build_case_definitions()
    case_list: Json = {"type": "array", "items": {"$ref": "#/$defs/Case"}}
    manifest["anyOf"].append(
        case_list | {"items": case_list["items"] | {"unevaluatedProperties": False}}
    )
    manifest["$defs"] |= case_definitions | {"extra_checks": {"not": {}}}
    documents = {
        "cases": {
            "$schema": GenerateJsonSchema.schema_dialect,
            "title": "Cases",
            "description": "A list of cases, or the one case on a line of a JSONL file.",
            "anyOf": [case_list, case_list["items"]],
            "$defs": case_definitions,
        },
        "system-config": _generate_schema("System config", SystemConfig, _YamlSchemaGenerator),
        "eval-data": _generate_schema("Evaluation data", data_type, _YamlSchemaGenerator),
        "manifest": manifest,
    }
    return {f"{name}.schema.json": json.dumps(d, indent=2) + "\n" for name, d in documents.items()}


def _generate_schema(title: str, root_type: Any, generator: type[GenerateJsonSchema]) -> Json:
    schema = TypeAdapter(root_type).json_schema(schema_generator=generator)
    return {"$schema": generator.schema_dialect, **schema, "title": title}


if __name__ == "__main__":
    for file_name, text in generate_schemas().items():
        Path(sys.argv[1], file_name).write_text(text)
