"""Reads the items of a JSON or YAML file whose root is a list, one at a time."""

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from eval_pipeline.formats.input_file import InputFile
from eval_pipeline.model import InputError

LIST_SUFFIXES = ".json", ".yaml", ".yml"
_PREFIX_BYTES = 4096


def is_json_path(path: str) -> bool:
    return Path(path).suffix.lower() == ".json"


def iter_list_items(file: InputFile) -> Iterator[Any]:
    """Yield each item of `file`. Numbers keep their source text.

    Raises:
        InputError: The file is malformed, or its root is not a list.
    """
    from eval_pipeline.formats.json_stream import JsonListParser
    from eval_pipeline.formats.yaml_stream import YamlListParser

    with file.open_binary() as stream:
        parser = (
            JsonListParser(file, stream, None, keep_number_text=True)
            if is_json_path(file.path)
            else YamlListParser(file, stream, "")
        )
        for _, item, _ in parser.iter_items():
            yield item
    if not isinstance(parser.envelope, list):
        raise InputError(f"{file.path}: must be a list of cases, with no wrapper")


def read_first_item(path: str) -> Any:
    """Return the file's first item, or None unless the file starts with a valid list."""
    if _detect_root_type(path) is list:
        with contextlib.suppress(InputError):  # the reader of the whole file reports it
            return next(iter_list_items(InputFile(path)), None)
    return None


def has_mapping_root(path: str) -> bool:
    """Return whether the file's first document is a mapping."""
    return _detect_root_type(path) is dict


def _detect_root_type(path: str) -> type | None:
    """Return `list` or `dict` from the start of a regular file, or None for any other file."""
    if not Path(path).is_file():
        return None
    with contextlib.suppress(OSError, yaml.YAMLError), open(path, "rb") as stream:
        if is_json_path(path):
            prefix = stream.read(_PREFIX_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
            return {b"[": list, b"{": dict}.get(prefix[:1])
        for event in yaml.parse(stream, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                return list if isinstance(event, yaml.SequenceStartEvent) else dict
    return None
