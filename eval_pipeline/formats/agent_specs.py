"""Parses the `agent` option, which holds one agent or several named ones."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from eval_pipeline.model import InputError

type AgentTarget = str | Callable[..., Any]
type AgentOption = AgentTarget | Sequence[AgentTarget] | Mapping[str, AgentTarget]

# A name has neither `:` nor `/`, so the `=` in a URL's query or a directory is not a separator.
_NAME = re.compile(r"\w[\w.-]*")


class AgentSpec(NamedTuple):
    """One value of `--agent`. `name` is None unless it was given."""

    name: str | None
    target: AgentTarget

    @property
    def is_url(self) -> bool:
        return isinstance(self.target, str) and "://" in self.target


def parse_agent_specs(option: AgentOption | None) -> list[AgentSpec]:
    """Return the agents in `option`: `[NAME=]SPEC`, a callable, a list of them, or a mapping.

    Raises:
        InputError: `option` is an empty collection, or a mapping with an invalid name.
    """
    if option is None:
        return []
    if isinstance(option, Mapping):
        for name in option:
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise InputError(
                    f"--agent: the name {name!r} must consist of letters, digits, `_`, `.` and `-`"
                )
        specs = [AgentSpec(name, _convert_path(target)) for name, target in option.items()]
    else:
        values = option if isinstance(option, list | tuple) else [option]
        specs = [_parse_spec(_convert_path(value)) for value in values]
    if not specs:
        raise InputError("--agent is empty")
    return specs


def map_agent_targets(
    option: AgentOption | None, convert: Callable[[str], str]
) -> AgentOption | None:
    """Return `option` with `convert` applied to each SPEC that is text. Raises InputError."""
    specs = parse_agent_specs(option)
    targets = [convert(target) if isinstance(target, str) else target for _, target in specs]
    if isinstance(option, Mapping):
        return dict(zip(option, targets, strict=True))
    values = [f"{s.name}={t}" if s.name else t for s, t in zip(specs, targets, strict=True)]
    return values[0] if len(values) == 1 else values or None


def parse_named_values(text: str) -> list[tuple[str, str]]:
    """Return the pairs in `NAME=VALUE,NAME=VALUE`, or an empty list for any other text."""
    specs = [_parse_spec(item.strip()) for item in text.split(",")]
    pairs = [(name, str(value)) for name, value in specs if name]
    return pairs if len(pairs) == len(specs) else []


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_spec(value: Any) -> AgentSpec:
    name, separator, target = value.partition("=") if isinstance(value, str) else ("", "", "")
    return (
        AgentSpec(name, target) if separator and _NAME.fullmatch(name) else AgentSpec(None, value)
    )
