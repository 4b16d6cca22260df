"""Parses a manifest. A large one's cases are kept in a temporary file, not in memory."""

import os
from dataclasses import dataclass
from itertools import islice
from typing import Any

from eval_pipeline.formats.documents import Document, parse_json, read_document
from eval_pipeline.formats.input_file import InputFile
from eval_pipeline.formats.list_files import is_json_path
from eval_pipeline.formats.list_stream import MAX_BATCH_ITEMS
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.formats.validation import MAX_CASES
from eval_pipeline.model import InputError

MAX_PARSED_BYTES = 2**20  # the parsed cases take about 20 times the size of their text
_LIST_KEY = "conversations"  # of a Lightspeed dataset that has metadata


@dataclass(frozen=True, kw_only=True)
class _SpooledJsonDocument(Document):
    file: InputFile

    def load_verbatim_data(self) -> Any:
        """Return the list of cases, which is the file's root, with each number's source text."""
        from eval_pipeline.formats.json_stream import JsonListParser

        with self.file.open_binary() as stream:
            parser = JsonListParser(self.file, stream, None, keep_number_text=True)
            return SpooledList(item for _, item, _ in parser.iter_items())


def is_large_manifest(path: str) -> bool:
    """Return whether `read_manifest` would spool the cases of `path`."""
    return os.path.isfile(path) and os.path.getsize(path) > MAX_PARSED_BYTES


def read_manifest(path: str) -> Document:
    """Return the JSON or YAML manifest at `path`. Its list may be a SpooledList.

    Raises:
        InputError: The file is unreadable or malformed, or has more than MAX_CASES.
    """
    if not is_large_manifest(path):
        return read_document(path)
    return _spool_cases(InputFile(path), is_json_path(path))


def parse_manifest(source: str, content: bytes) -> Document:
    """Like `read_manifest`, for the JSON `content` whose name in errors is `source`."""
    if len(content) <= MAX_PARSED_BYTES:
        return parse_json(source, content)
    return _spool_cases(InputFile(source, content), is_json=True)


def _spool_cases(file: InputFile, is_json: bool) -> Document:
    from eval_pipeline.formats.json_stream import JsonListParser
    from eval_pipeline.formats.yaml_stream import StreamLineFinder, YamlListParser

    with file.open_binary() as stream:
        parser = (JsonListParser if is_json else YamlListParser)(file, stream, _LIST_KEY)
        items = SpooledList(item for _, item, _ in islice(parser.iter_items(), MAX_CASES + 1))
    if len(items) > MAX_CASES:
        raise InputError(f"{file.path}: more than the limit of {MAX_CASES:,} cases")
    data = parser.envelope
    if items:
        data = items if isinstance(data, list) else data | {_LIST_KEY: items}
    find_line = StreamLineFinder(file, _LIST_KEY, MAX_BATCH_ITEMS).find_line
    if is_json:
        return _SpooledJsonDocument(file.path, data, find_line, file=file)
    return Document(file.path, data, find_line)
