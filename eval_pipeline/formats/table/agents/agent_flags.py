"""Resolves `--api`, `--model` and `--api-key-env`, which can differ between URL agents."""

import dataclasses
import os
from collections.abc import Sequence
from urllib.parse import urlsplit

from eval_pipeline.formats.agent_specs import AgentSpec, parse_named_values
from eval_pipeline.formats.inputs import API_KEY_VARIABLE, Inputs
from eval_pipeline.formats.validation import ErrorCollector

_FLAGS = {"api": "--api", "route": "--model", "api_key_env": "--api-key-env"}


def resolve_agent_inputs(specs: Sequence[AgentSpec], inputs: Inputs) -> list[Inputs]:
    """Return the inputs of each of `specs`, with its own value of each `NAME=VALUE` flag.

    An agent that a named `--api-key-env` omits gets `""`, which means no key.

    Raises:
        InputError: A flag names no URL agent, or one key would be sent to several hosts.
    """
    url_specs = [spec for spec in specs if spec.is_url]
    errors, overrides = ErrorCollector(), [dict[str, str | None]() for _ in specs]
    for field, flag in _FLAGS.items() if url_specs else ():
        pairs = parse_named_values(getattr(inputs, field) or "")
        values = dict(pairs)
        if len(values) < len(pairs):
            errors.append(f"{flag}: an agent has more than one value")
        errors += [
            f"{flag}: no --agent NAME=URL has the name {name!r}"
            for name in values
            if all(name != spec.name for spec in url_specs)
        ]
        for spec, override in zip(specs, overrides, strict=True) if values else ():
            override[field] = values.get(spec.name or "", "" if field == "api_key_env" else None)
    variable = inputs.api_key_env or (os.environ.get(API_KEY_VARIABLE) and API_KEY_VARIABLE)
    hosts = sorted({_get_host(str(spec.target)) for spec in url_specs})
    if variable and len(hosts) > 1 and not parse_named_values(variable):
        errors.append(
            f"one API key would be sent to each of {', '.join(hosts)}; name each agent's "
            "variable, as --api-key-env NAME=VARIABLE"
        )
    errors.raise_if_any()
    return [dataclasses.replace(inputs, **override) for override in overrides]  # type: ignore[arg-type]


def _get_host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:  # reported when the agent is built
        return ""
