"""Builders and loaders of Lightspeed files for tests."""

import textwrap
from pathlib import Path

import pytest
import yaml

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.model import InputError

ROOT = Path(__file__).parents[3]
KEYWORDS = "custom:keywords_eval"


def make_turn(id="t", **fields):
    """Return a turn that passes offline, and also live with an echo agent."""
    passing = {"query": "hello", "response": "hello", "expected_keywords": [["hello"]]}
    return {"turn_id": id, **passing, "turn_metrics": [KEYWORDS], **fields}


def make_conversation(id="c", *turns, **fields):
    return {"conversation_group_id": id, "turns": list(turns) or [make_turn()], **fields}


def make_http_agent(url="http://127.0.0.1:1", **fields):
    return {"type": "http_api", "api_base": url, "endpoint_type": "query", **fields}


def write_lightspeed_files(system=None, data=None):
    """Write each file, from YAML text or a value, and return the options that name them."""
    options = {}
    for option, name, content in (
        ("system_config", "system.yaml", system),
        ("eval_data", "data.yaml", [make_conversation()] if data is None else data),
    ):
        if content is not None:
            text = textwrap.dedent(content) if isinstance(content, str) else dump_yaml(content)
            Path(name).write_text(text, "utf-8")
            options[option] = name
    return options


def dump_yaml(content):
    return yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False)


def build_lightspeed_flags(system=None, data=None):
    options = write_lightspeed_files(system, data).items()
    return [
        argument for name, path in options for argument in ("--" + name.replace("_", "-"), path)
    ]


def load_lightspeed_suite(system=None, data=None, **options):
    [suite] = load_suites(Inputs(**write_lightspeed_files(system, data), **options))
    return suite


def get_lightspeed_error(system=None, data=None, **options):
    with pytest.raises(InputError) as raised:
        load_lightspeed_suite(system, data, **options)
    return str(raised.value)


def write_script(name, body):
    Path(name).write_text(f"#!/bin/sh\n{body}\n")
    Path(name).chmod(0o755)
    return name


def get_result_rows(evaluated):
    return [(r.trial.case, r.turn, r.status) for r in evaluated.record.get_chunk(0).results]
