"""Reads YAML and JSON into documents that can report the line number of each value."""

import contextlib
import functools
import io
import itertools
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import yaml

from eval_pipeline.formats import yaml_tree
from eval_pipeline.model import InputError
from eval_pipeline.model.base import Location
from eval_pipeline.model.text import replace_surrogates
from eval_pipeline.runtime.interpreter import pause_gc

KeyPath = Sequence[str | int]

MAX_FILE_BYTES = 256 * 2**20
MAX_JSON_OBJECTS = 5_000_000
MIN_CACHED_YAML_BYTES = 2**20
_is_cache_retained = ContextVar("is_cache_retained", default=False)
_HINTS_BY_PATTERN = {
    rb"(?m)^```": "remove the Markdown fence",
    rb"(?m)^ *\t": "indent with spaces, not tabs",
    rb"\xc2\xa0": "there is a no-break space here; retype it",
}
_NAMING_KEYS = "name", "conversation_group_id", "turn_id"


@dataclass(frozen=True)
class Document:
    """A parsed value with the source location that its error messages cite."""

    source: str  # a path, URL or resource name
    data: Any
    find_line: Callable[[KeyPath], int | None] = lambda key_path: None
    root: KeyPath = ()  # the key path of `data` within the parsed file
    json_content: bytes | None = field(default=None, repr=False)  # the file, if it is JSON

    def load_verbatim_data(self) -> Any:
        """Return `data` with each number's source text, so that 1.10 does not become 1.1."""
        if self.json_content is None:  # a YAML scalar has its text already
            return self.data
        data = sanitize_json(json.loads(self.json_content, parse_float=msgspec.Raw))
        return functools.reduce(lambda node, segment: node[segment], self.root, data)

    def get_subdocument(self, *key_path: str | int) -> Document:
        """Return the document for the value at `key_path`."""
        data = functools.reduce(lambda node, segment: node[segment], key_path, self.data)
        return replace(self, data=data, root=(*self.root, *key_path))

    def format_error(self, key_path: KeyPath, message: str) -> str:
        """Return `message` prefixed with the file, line and key path.

        For example, `suite.yaml:12: spec.cases[2] (greeting).maxCostUsd: <message>`.
        """
        line = self.find_line((*self.root, *key_path))
        path, node = "".join(map(_format_path_segment, self.root)), self.data
        for segment in key_path:
            path += _format_path_segment(segment)
            try:
                node = node[segment]
            except LookupError, TypeError:
                node = None
            if isinstance(segment, int) and isinstance(node, dict):
                names = [node[key] for key in _NAMING_KEYS if isinstance(node.get(key), str)]
                path += f" ({names[0][:60]})" if names and names[0] else ""
        location = f"{self.source}:{line}" if line else self.source
        return ": ".join(filter(None, (location, path.lstrip("."), message)))


def read_bytes(path: Location) -> bytes:
    """Return the file's content. Raises InputError if it is unreadable or over MAX_FILE_BYTES."""
    try:
        with open(path, "rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
            content = b"" if is_too_large else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:  # an invalid path, such as one with a NUL byte
        raise InputError(f"{path!r}: {error}") from None
    if is_too_large or len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return content


def read_documents(path: Location) -> list[Document]:
    """Return the file's non-empty documents. A `.json` file is parsed as JSON, others as YAML.

    Raises:
        InputError: The file is unreadable or malformed.
    """
    if Path(path).suffix.lower() == ".json":
        return [parse_json(str(path), read_bytes(path))]
    return parse_yaml(str(path), read_bytes(path))


def read_document(path: Location) -> Document:
    """Return the file's only document. Raises InputError unless it has exactly one valid one."""
    documents = read_documents(path)
    require_single_document(path, len(documents))
    return documents[0]


def require_single_document(path: Location, document_count: int) -> None:
    """Raise InputError unless `document_count` is 1."""
    if document_count != 1:
        description = f"has {document_count} documents, not one" if document_count else "is empty"
        raise InputError(f"{path}: the file {description}")


def parse_yaml(source: str, content: bytes) -> list[Document]:
    """Return the non-empty documents in `content`. Raises InputError if it is malformed."""
    is_large = len(content) >= MIN_CACHED_YAML_BYTES
    trees, errors = _load_trees_cached(content) if is_large else _load_trees(content)
    if is_large and not _is_cache_retained.get():
        _load_trees_cached.cache_clear()
    if errors:
        raise InputError(f"{source}:{line}: {message}" for line, message in errors)
    line_finder = _LazyLineFinder(content)
    return [
        Document(source, tree, functools.partial(line_finder.find_line, index))
        for index, tree in enumerate(trees)
        if tree is not None
    ]


def _load_trees(content: bytes) -> tuple[list[Any], list[tuple[int, str]]]:
    """Return the tree of each YAML document, and the line number and message of each error."""
    trees: list[Any] = []
    errors: list[tuple[int, str]] = []
    try:
        with pause_gc():
            trees = list(yaml_tree.load_all(content, errors))
    except (yaml.MarkedYAMLError, yaml.reader.ReaderError) as error:
        errors.append(describe_yaml_error(error, io.BytesIO(content)))
    return trees, errors


def describe_yaml_error(
    error: yaml.MarkedYAMLError | yaml.reader.ReaderError, file: BinaryIO
) -> tuple[int, str]:
    """Return the line number and message for `error`. `file` is the source, at offset 0."""
    if isinstance(error, yaml.reader.ReaderError):
        line = 1
        while block := file.read(min(2**20, error.position - file.tell())):
            line += block.count(b"\n")
        return line, f"{error.reason}; save the file as UTF-8 text"
    mark, context_mark = error.problem_mark, error.context_mark
    context = f" ({error.context} from line {context_mark.line + 1})" if context_mark else ""
    line = mark.line + 1 if mark else 1
    hint = _get_syntax_hint(file, line, context_mark.line + 1 if context_mark else line)
    return line, f"not valid YAML: {error.problem}{context}{hint}"


# One entry, so that memory does not grow with the number of files in the project.
_load_trees_cached = functools.lru_cache(maxsize=1)(_load_trees)


@contextlib.contextmanager
def retain_yaml_cache(seconds: float) -> Iterator[None]:
    """Cache the last large YAML file parsed in this context, until `seconds` after it exits.

    The next parse of a large file outside the context also clears the cache.
    """
    token = _is_cache_retained.set(True)
    try:
        yield
    finally:
        _is_cache_retained.reset(token)
        if _load_trees_cached.cache_info().currsize:
            timer = threading.Timer(seconds, _load_trees_cached.cache_clear)
            timer.daemon = True
            timer.start()


def parse_json(source: str, content: bytes) -> Document:
    """Parse `content`. Raises InputError if it is malformed, repeats a key or exceeds a limit."""
    build_object = JsonObjectBuilder(source).build_object
    with translate_json_errors(source), pause_gc():
        data = sanitize_json(json.loads(content, object_pairs_hook=build_object))
    find_line = functools.partial(_LazyLineFinder(content).find_line, 0)
    return Document(source, data, find_line, json_content=content)


class JsonObjectBuilder:
    """Provides an `object_pairs_hook` for the JSON text named `source`."""

    def __init__(self, source: str) -> None:
        self._source, self.object_count = source, 0

    def build_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Return `pairs` as a dict. Raises InputError for a repeated key or too many objects."""
        self.object_count += 1
        if self.object_count > MAX_JSON_OBJECTS:
            raise InputError(f"{self._source}: more than the limit of {MAX_JSON_OBJECTS:,} objects")
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            name = next((f" in {mapping[k]!r}" for k in _NAMING_KEYS if k in mapping), "")
            raise InputError(f"{self._source}: the key {key!r} is repeated{name}")
        return mapping


@contextlib.contextmanager
def translate_json_errors(source: str) -> Iterator[None]:
    """Convert the errors from parsing the JSON text named `source` to InputError."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}:{error.lineno}: not valid JSON: {_describe_json_error(error)}"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: {error.reason}; save the file as UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{source}: nested more than {yaml_tree.MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise InputError(f"{source}: not valid JSON: {error}") from None


def sanitize_json(value: Any, depth: int = 0) -> Any:
    """Return parsed JSON without lone surrogates. Raises RecursionError if nested too deeply."""
    if depth > yaml_tree.MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {
            replace_surrogates(key): sanitize_json(item, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list):
        return [sanitize_json(item, depth + 1) for item in value]
    return replace_surrogates(value)


def _get_syntax_hint(file: BinaryIO, *lines: int) -> str:
    """Return a hint about an invisible character or Markdown fence near `lines`."""
    text = b"".join(itertools.islice(file, max(0, min(lines) - 2), max(lines)))
    return next(
        (f"; {cause}" for pattern, cause in _HINTS_BY_PATTERN.items() if re.search(pattern, text)),
        "",
    )


def _describe_json_error(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not after:
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    hint = _get_syntax_hint(io.BytesIO(after[:3].encode(errors="replace")), 1)
    return f"{error.msg} (column {error.colno}){hint}"


class _LazyLineFinder:
    """Finds line numbers lazily: the file is parsed a second time only to report an error."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    @functools.cached_property
    def _finder(self) -> yaml_tree.LineFinder | None:
        try:
            with pause_gc():
                return yaml_tree.build_line_finder(self._content)
        except yaml.YAMLError:  # some valid JSON is not valid YAML
            return None

    def find_line(self, document_index: int, key_path: KeyPath) -> int | None:
        return self._finder.find_line(document_index, key_path) if self._finder else None


def _format_path_segment(segment: str | int) -> str:
    return f"[{segment}]" if isinstance(segment, int) else f".{segment}"
