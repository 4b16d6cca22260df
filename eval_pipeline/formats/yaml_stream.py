"""Parses the items of a YAML document's long list one at a time, and finds their lines."""

from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import yaml
from yaml import events

from eval_pipeline.formats import yaml_tree
from eval_pipeline.formats.documents import (
    MAX_FILE_BYTES,
    KeyPath,
    describe_yaml_error,
    require_single_document,
)
from eval_pipeline.formats.input_file import MAX_STREAMED_FILE_BYTES, InputFile
from eval_pipeline.model import InputError

ListItem = tuple[KeyPath, Any, int]
"""The key path of a list, one of its items, and the item's approximate size in bytes."""

_LineNode = tuple[int, list[Any] | dict[str, Any] | None]
"""A line number, with the nodes of a list's items or the (key line, node) pairs of a mapping."""


class YamlListParser(yaml_tree.TreeBuilder):
    """Parses a document whose root is a list, or a mapping that has a list under `list_key`.

    Attributes:
        envelope: The document with that list emptied. It is set once `iter_items` is exhausted.
    """

    def __init__(self, file: InputFile, stream: BinaryIO, list_key: str) -> None:
        self._file, self._list_key = file, list_key
        self._reader = _LimitedReader(file.path, stream)
        super().__init__(yaml.CSafeLoader(self._reader), [])  # type: ignore[arg-type]
        self.envelope: Any = None

    def iter_items(self) -> Iterator[ListItem]:
        """Yield the list's items. Raises InputError unless the file is one valid document."""
        document_count = 0
        try:
            while (event := self._get_event()) is not None:
                if isinstance(event, events.DocumentStartEvent):
                    self._anchors.clear()
                    if (root := (yield from self._parse_root(self._get_event()))) is not None:
                        self.envelope, document_count = root, document_count + 1
        except (yaml.MarkedYAMLError, yaml.reader.ReaderError) as error:
            with self._file.open_binary() as stream:
                self._errors.append(describe_yaml_error(error, stream))
        if self._errors:
            raise InputError(f"{self._file.path}:{line}: {text}" for line, text in self._errors)
        require_single_document(self._file.path, document_count)

    def _parse_root(self, event: Any) -> Generator[ListItem, None, Any]:
        if type(event) is events.SequenceStartEvent:
            yield from self._parse_list(())
            return []
        if type(event) is not events.MappingStartEvent:
            return self.build_node(event, 0)
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(key_event := self._get_event()) is not events.MappingEndEvent:
            if type(key_event) is not events.ScalarEvent:
                raise yaml_tree.make_error(key_event, yaml_tree.KEY_ERROR)
            key, event = key_event.value, self._get_event()
            value: Any = []
            if key == self._list_key and type(event) is events.SequenceStartEvent:
                yield from self._parse_list((key,))
            else:
                value = self.build_node(event, 1)
            if key == "<<" or key in explicit:
                self._add_special_entry(key_event, value, explicit, merged)
            else:
                explicit[key] = value
        return merged | explicit

    def _parse_list(self, key_path: KeyPath) -> Iterator[ListItem]:
        item_count = 0
        while type(event := self._get_event()) is not events.SequenceEndEvent:
            if (item_count := item_count + 1) > yaml_tree.MAX_LIST_LENGTH:
                raise yaml_tree.make_error(event, yaml_tree.LIST_LENGTH_ERROR)
            # The alias limit applies to each item, and the file size limit to all of them.
            initial_node_count, self._aliased_node_count = self._node_count, 0
            self._reader.byte_count = 0
            item = self.build_node(event, len(key_path) + 1)
            if self._node_count * yaml_tree.CHARACTERS_PER_NODE > 4 * MAX_STREAMED_FILE_BYTES:
                raise yaml_tree.make_error(event, "the file expands to too many values")
            item_bytes = (self._node_count - initial_node_count) * yaml_tree.CHARACTERS_PER_NODE
            if not self._errors and self.envelope is None:
                yield key_path, item, item_bytes


class _LimitedReader:
    """Raises InputError once `byte_count`, which is reset for each item, is over the limit."""

    def __init__(self, path: str, stream: BinaryIO) -> None:
        self._path, self._stream, self.byte_count = path, stream, 0

    def read(self, size: int) -> bytes:
        block = self._stream.read(size)
        self.byte_count += len(block)
        if self.byte_count > MAX_FILE_BYTES:
            limit = f"the limit of {MAX_FILE_BYTES // 2**20} MiB"
            raise InputError(f"{self._path}: a single value is larger than {limit}")
        return block


class StreamLineFinder:
    """Finds line numbers with a second parser, which runs only as far as the lookups require.

    It keeps the last `window_size` items of the list. A lookup of an earlier item restarts it.
    """

    def __init__(self, file: InputFile, list_key: str, window_size: int) -> None:
        self._file, self._list_key, self._window_size = file, list_key, window_size
        self._restart_parser()

    def find_line(self, key_path: KeyPath) -> int | None:
        """Return the line of `key_path` or its longest existing prefix, or None if unknown."""
        list_depth = int(bool(key_path) and key_path[0] == self._list_key)
        index = key_path[list_depth] if len(key_path) > list_depth else None
        if not isinstance(index, int):
            for _ in self._indexes:  # the root is complete only at the end of the document
                pass
            return _find_node_line(self._root, key_path) if self._root else None
        if self._items and index < next(iter(self._items)):
            self._restart_parser()
        if index not in self._items and index not in self._indexes:
            return None
        return _find_node_line(self._items[index], key_path[list_depth + 1 :])

    def _restart_parser(self) -> None:
        self._items: dict[int, _LineNode] = {}
        self._anchors: dict[str, _LineNode] = {}
        self._root: _LineNode | None = None
        self._indexes = self._iter_indexes()

    def _iter_indexes(self) -> Iterator[int]:
        """Parse the file, and yield the index of each item once it is in `_items`."""
        with self._file.open_binary() as stream:
            self._get_event = yaml.CSafeLoader(stream).get_event
            try:
                while (event := self._get_event()) is not None:
                    if isinstance(event, events.CollectionStartEvent):
                        self._root = yield from self._parse_root(event)
                        return
            except yaml.YAMLError:  # some valid JSON is not valid YAML
                return

    def _parse_root(self, root_event: Any) -> Generator[int, None, _LineNode]:
        entries: dict[str, Any] = {}
        if type(root_event) is events.SequenceStartEvent:
            yield from self._parse_list()
            return yaml_tree.get_line_number(root_event), None
        while type(key_event := self._get_event()) is events.ScalarEvent:
            event, node = self._get_event(), (0, None)
            if key_event.value == self._list_key and type(event) is events.SequenceStartEvent:
                yield from self._parse_list()
            else:
                node = self._build_node(event)  # type: ignore[assignment]
            entries.setdefault(key_event.value, (yaml_tree.get_line_number(key_event), node))
        return yaml_tree.get_line_number(root_event), entries

    def _parse_list(self) -> Iterator[int]:
        index = 0
        while type(event := self._get_event()) is not events.SequenceEndEvent:
            self._items[index] = self._build_node(event)
            self._items.pop(index - self._window_size, None)
            yield index
            index += 1

    def _build_node(self, event: Any) -> _LineNode:
        kind, line = type(event), yaml_tree.get_line_number(event)
        if kind is events.AliasEvent:
            return self._anchors.get(event.anchor, (line, None))
        children: Any = None
        if kind is events.SequenceStartEvent:
            children = []
            while type(item_event := self._get_event()) is not events.SequenceEndEvent:
                children.append(self._build_node(item_event))
        elif kind is events.MappingStartEvent:
            children = {}
            while type(key_event := self._get_event()) is events.ScalarEvent:
                entry = yaml_tree.get_line_number(key_event), self._build_node(self._get_event())
                children.setdefault(key_event.value, entry)
        if event.anchor:
            self._anchors[event.anchor] = line, children
        return line, children


def _find_node_line(node: _LineNode, key_path: KeyPath) -> int:
    line, children = node
    for segment in key_path:
        if isinstance(children, list) and isinstance(segment, int):
            line, children = children[segment]
        elif isinstance(children, dict):
            if segment not in children:
                break
            line, (_, children) = children[segment]
    return line
