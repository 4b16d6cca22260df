"""Reads a UTF-8 text file line by line."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import TextIO

from eval_pipeline.formats.documents import MAX_FILE_BYTES
from eval_pipeline.formats.input_file import InputFile
from eval_pipeline.model import InputError

WORD_JOINER = "\u2060"
_BLOCK_BYTES = 2**20


class TextFile(InputFile):
    """A text file. Construction raises InputError unless all of it is UTF-8 without NUL bytes."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.has_word_joiner = False
        decoder = codecs.getincrementaldecoder("utf-8")()
        line_number, line_length, has_nul = 1, 0, False
        with self.open_binary() as file:
            try:
                while block := file.read(_BLOCK_BYTES):
                    self.has_word_joiner |= WORD_JOINER in decoder.decode(block)
                    line_number += block.count(b"\n")
                    has_nul = has_nul or b"\0" in block
                    line_length = (
                        0 if b"\n" in block or b"\r" in block else line_length + len(block)
                    )
                    if line_length > MAX_FILE_BYTES:
                        limit = f"the limit of {MAX_FILE_BYTES // 2**20} MiB"
                        raise InputError(f"{path}:{line_number}: the line is longer than {limit}")
                decoder.decode(b"", final=True)
            except UnicodeDecodeError as error:
                line_number += error.object.count(b"\n", 0, error.start)
                message = "not UTF-8 text; save the file as UTF-8"
                raise InputError(f"{path}:{line_number}: {message}") from None
        if has_nul:
            raise InputError(f"{path}: not UTF-8 text (it has NUL bytes); save the file as UTF-8")

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Open the text, without a byte order mark and with LF line endings."""
        with self.open_binary() as file:
            # Invalid bytes mean that the file has changed, which `open_binary` reports on exit.
            text = io.TextIOWrapper(file, "utf-8-sig", errors="replace")
            try:
                yield text
            finally:
                text.detach()
