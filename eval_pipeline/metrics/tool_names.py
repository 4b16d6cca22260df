"""Matches called tools with the names in `forbidden_tools` and `write_tools`."""

import re
import unicodedata
from collections.abc import Iterable

_NAMESPACE_SEPARATOR = re.compile(r"__|[./:]")
_WORD_SEPARATOR = re.compile(r"[\W_]+")


class ToolNameSet:
    """A set of tool names that errs toward a match, since a missed one is a false pass.

    Letter case and word separators are ignored, so `deleteOrder` matches `delete_order`. So is a
    namespace that only one of two names has: `delete` matches `mcp__db__delete`, but `db.delete`
    does not match `cache.delete`.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._paths_by_name: dict[str, list[list[str]]] = {}
        for path in map(_split_name, names):
            self._paths_by_name.setdefault(path[-1], []).append(path)

    def __contains__(self, name: str) -> bool:
        path = _split_name(name)
        return any(
            all(a == b for a, b in zip(reversed(path), reversed(other), strict=False))
            for other in self._paths_by_name.get(path[-1], ())
        )


def _split_name(name: str) -> list[str]:
    """Return the normalized namespaces of `name`, followed by the tool's own name."""
    parts = _NAMESPACE_SEPARATOR.split(unicodedata.normalize("NFKC", name).casefold())
    return [word for part in parts if (word := _WORD_SEPARATOR.sub("", part))] or [name]
