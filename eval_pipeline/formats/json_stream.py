"""Parses the items of a JSON document's long list one at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from eval_pipeline.formats.documents import (
    MAX_FILE_BYTES,
    JsonObjectBuilder,
    KeyPath,
    sanitize_json,
    translate_json_errors,
)
from eval_pipeline.formats.input_file import InputFile
from eval_pipeline.formats.yaml_stream import ListItem
from eval_pipeline.model import InputError

BLOCK_BYTES = 2**20
_MAX_TOKEN_LENGTH = 32  # an error or a number this near the buffer's end may be a truncation
_WHITESPACE = re.compile(r"[ \t\n\r]*")


class JsonListParser:
    """Parses a document whose root is a list, or an object that has a list under `list_key`.

    With `keep_number_text`, each number is a `msgspec.Raw` of its source text.

    Attributes:
        envelope: The document with that list emptied. It is set once `iter_items` is exhausted.
    """

    def __init__(
        self,
        file: InputFile,
        stream: BinaryIO,
        list_key: str | None,
        *,
        keep_number_text: bool = False,
    ) -> None:
        self._path, self._stream, self._list_key = file.path, stream, list_key
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        self._text_decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
        self._builder = JsonObjectBuilder(file.path)
        parse_number = msgspec.Raw if keep_number_text else None
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._builder.build_object,
            parse_float=parse_number,
            parse_int=parse_number,
        )
        self._buffer, self._index, self._is_exhausted = "", 0, False
        self._line_offset = self._column_offset = 0  # of the start of the buffer
        self.envelope: Any = None

    def iter_items(self) -> Iterator[ListItem]:
        """Yield the list's items. Raises InputError if the file is malformed."""
        with translate_json_errors(self._path):
            try:
                yield from self._parse_root()
                if self._peek_character():
                    raise self._make_error("Extra data")
            except json.JSONDecodeError as error:
                error.colno += self._column_offset if error.lineno == 1 else 0
                error.lineno += self._line_offset
                raise

    def _parse_root(self) -> Iterator[ListItem]:
        if self._peek_character() == "[":
            yield from self._parse_list(())
            self.envelope = []
        elif self._peek_character() == "{":
            pairs: list[tuple[str, Any]] = []
            for _ in self._iter_members("}"):
                if self._peek_character() != '"':
                    raise self._make_error("Expecting property name enclosed in double quotes")
                key = self._parse_value(1)[0]
                if self._peek_character() != ":":
                    raise self._make_error("Expecting ':' delimiter")
                self._index += 1
                is_list = key == self._list_key and self._peek_character() == "["
                if is_list:
                    yield from self._parse_list((key,))
                pairs.append((key, [] if is_list else self._parse_value(1)[0]))
            self.envelope = self._builder.build_object(pairs)
        else:
            self.envelope = self._parse_value(0)[0]

    def _parse_list(self, key_path: KeyPath) -> Iterator[ListItem]:
        for _ in self._iter_members("]"):
            yield key_path, *self._parse_value(len(key_path) + 1)

    def _iter_members(self, closing_bracket: str) -> Iterator[None]:
        """Consume a container's brackets and commas, and yield at the start of each member."""
        self._index += 1
        if self._peek_character() != closing_bracket:
            yield
            while (character := self._peek_character()) != closing_bracket:
                if character != ",":
                    raise self._make_error("Expecting ',' delimiter")
                if self._peek_character(1) == closing_bracket:
                    container = "array" if closing_bracket == "]" else "object"
                    raise self._make_error(f"Illegal trailing comma before end of {container}")
                self._index += 1
                yield
        self._index += 1

    def _parse_value(self, depth: int) -> tuple[Any, int]:
        """Consume the next value, and return it with its length in characters."""
        self._peek_character()
        while True:
            self._builder.object_count = 0
            complete_length = len(self._buffer) - _MAX_TOKEN_LENGTH
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._index)
                if self._is_exhausted or end < complete_length:
                    start, self._index = self._index, end
                    return sanitize_json(value, depth), end - start
            except json.JSONDecodeError as error:
                is_truncated = error.pos >= complete_length or error.msg.startswith("Unterminated")
                if self._is_exhausted or not is_truncated:
                    raise
            self._extend_buffer()

    def _peek_character(self, offset: int = 0) -> str:
        """Return the first non-space character at least `offset` ahead, or "" at the end.

        If `offset` is 0, the spaces are consumed.
        """
        while True:
            spaces = _WHITESPACE.match(self._buffer, self._index + offset)
            assert spaces
            end = spaces.end()
            self._index = self._index if offset else end
            if self._is_exhausted or end < len(self._buffer) - _MAX_TOKEN_LENGTH:
                return self._buffer[end : end + 1]
            self._extend_buffer()

    def _extend_buffer(self) -> None:
        """Drop the consumed text, and read at least as much as remains, to keep time linear."""
        consumed, remaining = self._buffer[: self._index], self._buffer[self._index :]
        if len(remaining) > MAX_FILE_BYTES:
            limit = f"the limit of {MAX_FILE_BYTES // 2**20} MiB"
            raise InputError(f"{self._path}: a single value is larger than {limit}")
        if line_count := consumed.count("\n"):
            self._line_offset, self._column_offset = self._line_offset + line_count, 0
        self._column_offset += len(consumed) - consumed.rfind("\n") - 1
        block = self._stream.read(max(BLOCK_BYTES, len(remaining)))
        self._is_exhausted = not block
        try:
            self._buffer, self._index = remaining + self._text_decoder.decode(block, not block), 0
        except UnicodeDecodeError as error:
            line = self._line_offset + remaining.count("\n") + 1
            line += error.object.count(b"\n", 0, error.start)
            message = f"{error.reason}; save the file as UTF-8 text"
            raise InputError(f"{self._path}:{line}: {message}") from None

    def _make_error(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._buffer, self._index)
