"""The parts that an XLSX file's worksheets share: their names, strings and number formats.

No library reader fits. openpyxl builds an object for every style, 2.8 GB for 40 MiB of them.
python-calamine exposes no number format, and reads a formula with no result as an empty cell.
"""

import io
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH
from openpyxl.xml.constants import SHARED_STRINGS

from eval_pipeline.formats.documents import MAX_FILE_BYTES, read_bytes
from eval_pipeline.formats.input_file import MAX_BUFFERED_FILE_BYTES, is_large_file
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.formats.table.readers.xlsx_xml import MAIN, iter_elements

_RELATIONSHIP = "http://schemas.openxmlformats.org/package/2006/relationships}Relationship"
_RELATIONSHIP_ID = "http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_OVERRIDE = "http://schemas.openxmlformats.org/package/2006/content-types}Override"
_STYLES_PART = "xl/styles.xml"
_RUN, _TEXT = f"{MAIN}r", f"{MAIN}t"
_ESCAPE = re.compile("_x((?![dD][89a-fA-F])[0-9A-Fa-f]{4})_")
_MAX_ENTRY_COUNT = 100_000  # sheets, relationships or number formats
_MAX_STRING_COUNT = 6_000_000  # more cannot each have a cell within the size limit
_MAX_FORMAT_LENGTH = 255  # as in Excel


class SheetEntry(NamedTuple):
    name: str
    part: str
    is_visible: bool


def open_archive(path: str) -> ZipFile:
    """Open `path` as a ZIP archive. Raises ValueError if it is compressed unlike an XLSX."""
    # `read_bytes` reads small files and pipes, and rejects a file over MAX_FILE_BYTES.
    is_streamed = is_large_file(path) and os.path.getsize(path) <= MAX_FILE_BYTES
    archive = ZipFile(path if is_streamed else io.BytesIO(read_bytes(path)))
    for member in archive.infolist():
        # zipfile does not bound the output of its other decompressors.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise ValueError(f"{member.filename} is not compressed with Deflate")
    return archive


class Package:
    """A workbook's shared parts. Construction raises if one is damaged or exceeds a limit."""

    def __init__(self, archive: ZipFile) -> None:
        self.archive, self.epoch = archive, WINDOWS_EPOCH
        workbook = dict(self._read_relationships("").values())["officeDocument"]
        relationships = self._read_relationships(workbook)
        self.sheets: list[SheetEntry] = []
        for element in self._iter_limited(workbook, _MAX_ENTRY_COUNT, "sheet", "workbookPr"):
            if element.get("date1904") in ("1", "true"):
                self.epoch = MAC_EPOCH
            elif relationship_id := element.get(_RELATIONSHIP_ID):
                kind, part = relationships[relationship_id]
                is_visible = element.get("state", "visible") == "visible"
                if kind == "worksheet":
                    self.sheets.append(SheetEntry(element.attrib["name"], part, is_visible))
        if len({sheet.part for sheet in self.sheets}) < len(self.sheets):
            raise ValueError("two worksheets refer to the same part")

        has_styles = _STYLES_PART in archive.namelist()
        self.number_formats = self._read_formats(_STYLES_PART) if has_styles else []
        self.strings: Sequence[str] = []
        if strings_part := self._find_strings_part():
            is_large = archive.getinfo(strings_part).file_size > MAX_BUFFERED_FILE_BYTES
            self.strings = (SpooledList if is_large else list)(
                map(get_text, self._iter_limited(strings_part, _MAX_STRING_COUNT, "si"))
            )

    def _find_strings_part(self) -> str | None:
        for element in iter_elements(self.archive, "[Content_Types].xml", _OVERRIDE):
            if element.get("ContentType") == SHARED_STRINGS:
                return element.attrib["PartName"].lstrip("/")
        return None

    def _read_relationships(self, part: str) -> dict[str, tuple[str, str]]:
        """Return the kind and target of each of `part`'s relationships, by id."""
        directory, name = posixpath.split(part)
        source = posixpath.join(directory, "_rels", f"{name}.rels")
        relationships = {}
        for count, element in enumerate(iter_elements(self.archive, source, _RELATIONSHIP), 1):
            _check_count(source, count, _MAX_ENTRY_COUNT)
            target = posixpath.normpath(posixpath.join(directory, element.attrib["Target"]))
            kind = element.attrib["Type"].rpartition("/")[2]
            relationships[element.attrib["Id"]] = kind, target.lstrip("/")
        return relationships

    def _read_formats(self, part: str) -> list[str]:
        """Return the number format of each cell style. Fonts, fills and the like are skipped."""
        codes, format_ids = dict(BUILTIN_FORMATS), []
        for group in self._iter_limited(part, _MAX_ENTRY_COUNT, "numFmts", "cellXfs"):
            if group.tag == f"{MAIN}cellXfs":
                format_ids = [int(style.get("numFmtId", 0)) for style in group]
                continue
            for element in group:
                format_id, code = int(element.attrib["numFmtId"]), element.get("formatCode", "")
                codes[format_id] = code if len(code) <= _MAX_FORMAT_LENGTH else f"no. {format_id}"
            _check_count(part, len(codes), _MAX_ENTRY_COUNT)
        # The other built-in formats, mostly dates, vary by country.
        return [codes.get(format_id, f"no. {format_id}") for format_id in format_ids]

    def _iter_limited(self, part: str, max_count: int, *names: str) -> Iterator[Element]:
        tags = [MAIN + name for name in names]
        for count, element in enumerate(iter_elements(self.archive, part, *tags), 1):
            _check_count(part, count, max_count)
            yield element


def get_text(string: Element) -> str:
    """Return a string's text, plain or in runs of several fonts, without its phonetic guide."""
    runs = string, *(child for child in string if child.tag == _RUN)
    return unescape_text(
        "".join(child.text or "" for run in runs for child in run if child.tag == _TEXT)
    )


def unescape_text(text: str) -> str:
    """Decode the `_xHHHH_` escapes in `text`."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _check_count(part: str, count: int, max_count: int) -> None:
    if count > max_count:
        raise ValueError(f"{part} has more than {max_count:,} entries")
