"""Parses YAML so that each scalar keeps its source text until the type of its field is known.

PyYAML's constructor would convert the id `007` to 7 and the keyword `no` to False, accept a
duplicate key, and expand aliases without limit. This module builds the tree from parser events.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml
from yaml import ScalarEvent, events

MAX_DEPTH = 100
MAX_LIST_LENGTH = 1_000_000
MAX_ALIASED_NODES = 5_000_000
CHARACTERS_PER_NODE = 64  # so that aliases of one long string count toward the limit
LIST_LENGTH_ERROR = f"a list has more than the limit of {MAX_LIST_LENGTH:,} items"
KEY_ERROR = "a key must be plain text; quote a value that starts with {"

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_BOOLEANS = {
    spelling: word in ("true", "yes", "on")
    for word in ("true", "false", "yes", "no", "on", "off")
    for spelling in (word, word.title(), word.upper())
}
_TYPED_FIRST_CHARACTERS = frozenset(
    {*"0123456789+-.", *(word[:1] for word in (*_NULLS, *_BOOLEANS))}
)
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+|[0-9](?=[eE]))([eE][-+]?[0-9]{1,2})?")
_TEXT_TAGS = (None, "!", "tag:yaml.org,2002:str")


class UnquotedScalar(str):
    """An unquoted scalar's source text. `value` is its YAML number or boolean interpretation."""

    value: bool | int | float


def resolve_scalar_types(tree: Any) -> Any:
    """Replace each UnquotedScalar with its `value`, for settings that have no declared type."""
    if isinstance(tree, UnquotedScalar):
        return tree.value
    if isinstance(tree, dict):
        return {key: resolve_scalar_types(item) for key, item in tree.items()}
    return [resolve_scalar_types(item) for item in tree] if isinstance(tree, list) else tree


def as_text(tree: Any) -> Any:
    """Replace each UnquotedScalar with its source text, for values that are compared as text."""
    if isinstance(tree, UnquotedScalar):
        return str(tree)
    if isinstance(tree, dict):
        return {key: as_text(item) for key, item in tree.items()}
    return [as_text(item) for item in tree] if isinstance(tree, list) else tree


def load_all(content: bytes, errors: list[tuple[int, str]]) -> Iterator[Any]:
    """Yield each document's tree. Duplicate keys go to `errors`; other errors raise YAMLError."""
    parser = yaml.CSafeLoader(content)
    builder = TreeBuilder(parser, errors)
    while (event := parser.get_event()) is not None:
        if isinstance(event, events.DocumentStartEvent):
            yield builder.build_document()


def build_line_finder(content: bytes) -> LineFinder:
    return LineFinder(list(yaml.compose_all(content, Loader=yaml.CSafeLoader)))


class LineFinder:
    def __init__(self, documents: list[yaml.Node]) -> None:
        self._documents = documents
        self._get_pairs = functools.cache(
            lambda node: {p[0].value: p for p in reversed(node.value)}
        )

    def find_line(self, document_index: int, path: Sequence[str | int]) -> int:
        """Return the line number of `path`, or of its longest prefix that exists."""
        node = self._documents[document_index]
        line = node.start_mark.line
        for segment in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(segment, int):
                node = node.value[segment]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                if not (pair := self._get_pairs(node).get(segment)):
                    break
                line, node = pair[0].start_mark.line, pair[1]
        return int(line) + 1


class TreeBuilder:
    """Builds values from the events of `parser`. Duplicate keys go to `errors`."""

    def __init__(self, parser: Any, errors: list[tuple[int, str]]) -> None:
        self._get_event = parser.get_event
        self._errors = errors
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its size and its height
        self._node_count = self._aliased_node_count = self._max_depth = 0

    def build_document(self) -> Any:
        self._anchors.clear()
        return self.build_node(self._get_event(), 0)

    def build_node(self, event: Any, depth: int) -> Any:
        kind, initial_node_count = type(event), self._node_count
        if kind is ScalarEvent:
            value, height = event.value, 0
            self._node_count += 1 + len(value) // CHARACTERS_PER_NODE
            if event.tag or (not event.style and value[:1] in _TYPED_FIRST_CHARACTERS):
                value = _parse_scalar(event)
        elif kind is events.AliasEvent:
            return self._resolve_alias(event, depth)
        elif depth >= MAX_DEPTH:
            raise make_error(event, f"nested more than {MAX_DEPTH} levels deep")
        else:
            self._node_count += 1
            outer_max_depth, self._max_depth = self._max_depth, depth + 1
            is_list = kind is events.SequenceStartEvent
            value = self._build_sequence(depth + 1) if is_list else self._build_mapping(depth + 1)
            height, self._max_depth = self._max_depth - depth, max(self._max_depth, outer_max_depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._node_count - initial_node_count, height
        return value

    def _build_sequence(self, depth: int) -> list[Any]:
        items: list[Any] = []
        while type(event := self._get_event()) is not events.SequenceEndEvent:
            if len(items) == MAX_LIST_LENGTH:
                raise make_error(event, LIST_LENGTH_ERROR)
            items.append(self.build_node(event, depth))
        return items

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := self._get_event()) is not events.MappingEndEvent:
            if type(event) is not ScalarEvent:
                raise make_error(event, KEY_ERROR)
            key, value = event.value, self.build_node(self._get_event(), depth)
            if key == "<<" or key in explicit:
                self._add_special_entry(event, value, explicit, merged)
            else:
                explicit[key] = value
        return merged | explicit if merged else explicit

    def _add_special_entry(
        self, key_event: Any, value: Any, explicit: dict[str, Any], merged: dict[str, Any]
    ) -> None:
        """Add a mapping entry whose key is `<<` or is already in `explicit`."""
        key = key_event.value
        if key == "<<" and not key_event.style:
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise make_error(key_event, "only mappings can be merged with <<")
                merged |= {name: item for name, item in source.items() if name not in merged}
        elif key in explicit:
            self._errors.append((get_line_number(key_event), f"the key {key!r} is repeated"))
        else:
            explicit[key] = value

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise make_error(event, f"*{event.anchor} has no anchor; quote text that starts with *")
        value, size, height = self._anchors[event.anchor]
        self._node_count += size
        self._aliased_node_count += size
        self._max_depth = max(self._max_depth, depth + height)
        if self._aliased_node_count > MAX_ALIASED_NODES:
            raise make_error(event, f"aliases expand to more than {MAX_ALIASED_NODES:,} values")
        if depth + height > MAX_DEPTH:
            raise make_error(event, f"nested more than {MAX_DEPTH} levels deep")
        return value


def _parse_scalar(event: Any) -> Any:
    text = event.value
    if event.tag not in _TEXT_TAGS and not event.tag.startswith("tag:yaml.org,2002:"):
        raise make_error(event, f"{event.tag} is read as a YAML tag; quote text that starts with !")
    if event.style or len(text) > 32 or (event.tag and event.tag in _TEXT_TAGS):
        return text
    if text in _NULLS:
        return None
    value: bool | int | float
    if text in _BOOLEANS:
        value = _BOOLEANS[text]
    elif _INTEGER.fullmatch(text):
        value = int(text)
    elif _FLOAT.fullmatch(text):
        value = float(text)
    else:
        return text
    unquoted = UnquotedScalar(text)
    unquoted.value = value
    return unquoted


def get_line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1


def make_error(event: Any, message: str) -> yaml.YAMLError:
    """Return an error with `message`, located at the start of `event`."""
    return yaml.MarkedYAMLError(problem=message, problem_mark=event.start_mark)
