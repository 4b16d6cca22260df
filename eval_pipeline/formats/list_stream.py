"""Reads a document's long list in batches, so that a large file is never wholly in memory."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eval_pipeline.formats.documents import Document, KeyPath, read_document
from eval_pipeline.formats.input_file import InputFile, is_large_file
from eval_pipeline.model.base import Location

MAX_BATCH_ITEMS = 500
MAX_BATCH_BYTES = 4 * 2**20


class ListStream:
    """A YAML or JSON file whose root is a list, or a mapping that has a list under `list_key`.

    Attributes:
        envelope: The document with that list emptied, or the whole document if it has no such
            list. It is set once `iter_batches` is exhausted.
    """

    envelope: Document

    def __init__(self, path: Location, list_key: str) -> None:
        self._path, self._list_key = path, list_key

    def iter_batches(self) -> Iterator[Document]:
        """Yield consecutive parts of the list. Each one's `data` maps list indexes to items.

        Raises:
            InputError: The file is unreadable or malformed, or has several documents.
        """
        return self._stream_file() if is_large_file(self._path) else self._split_document()

    def _split_document(self) -> Iterator[Document]:
        self.envelope = document = read_document(self._path)
        if isinstance(document.data, list):
            self.envelope = dataclasses.replace(document, data=[])
        elif isinstance(document.data, dict) and type(document.data.get(self._list_key)) is list:
            self.envelope = dataclasses.replace(document, data=document.data | {self._list_key: []})
            document = document.get_subdocument(self._list_key)
        else:
            return
        for start in range(0, len(document.data), MAX_BATCH_ITEMS):
            items = enumerate(document.data[start : start + MAX_BATCH_ITEMS], start)
            yield dataclasses.replace(document, data=dict(items))

    def _stream_file(self) -> Iterator[Document]:
        from eval_pipeline.formats.json_stream import JsonListParser
        from eval_pipeline.formats.yaml_stream import StreamLineFinder, YamlListParser

        file = InputFile(self._path)
        is_json = Path(file.path).suffix.lower() == ".json"
        finder = StreamLineFinder(file, self._list_key, MAX_BATCH_ITEMS)
        with file.open_binary() as stream:
            parser = (JsonListParser if is_json else YamlListParser)(file, stream, self._list_key)
            items: dict[int, Any] = {}
            root: KeyPath = ()
            batch_bytes = 0
            for index, (root, item, item_bytes) in enumerate(parser.iter_items()):
                items[index] = item
                batch_bytes += item_bytes
                if len(items) >= MAX_BATCH_ITEMS or batch_bytes >= MAX_BATCH_BYTES:
                    yield Document(file.path, items, finder.find_line, root)
                    items, batch_bytes = {}, 0
        if items:
            yield Document(file.path, items, finder.find_line, root)
        self.envelope = Document(file.path, parser.envelope, finder.find_line)
