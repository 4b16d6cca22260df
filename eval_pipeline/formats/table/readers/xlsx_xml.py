"""Streams the XML parts of an XLSX archive in bounded memory."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat
from zipfile import ZipFile

MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
"""The prefix of SpreadsheetML's tags, as expat spells them."""

_CHUNK_BYTES = 2**16
_MAX_DEPTH = 100
_MAX_NAME_COUNT = 10_000  # expat keeps every distinct tag, attribute name and prefix
_MAX_NAMESPACE_LENGTH = 500  # expat copies the namespace into each tag
_MAX_MARKUP_COUNT = 2_000_000  # tags and attributes in one element; Excel's styles reach 1,300,000


def iter_elements(archive: ZipFile, part: str, *tags: str) -> Iterator[Element]:
    """Yield each element of `part` that has one of `tags`, complete. All else is discarded.

    Raises:
        ValueError: `part` has a DTD or exceeds a limit.
        expat.ExpatError: `part` is not well-formed.
    """
    builder = TreeBuilder()
    document = builder.start("document", {})
    names: dict[str, str] = {}
    parser = expat.ParserCreate(namespace_separator="}", intern=names)
    parser.buffer_text = True
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.StartDoctypeDeclHandler = _reject_dtd
    parser.StartNamespaceDeclHandler = _validate_namespace
    markup_count = 0
    with archive.open(part) as source:
        while chunk := source.read(_CHUNK_BYTES):
            parser.Parse(chunk)
            closed = _detach_closed_elements(document, part, tags)
            markup_count = (0 if closed else markup_count) + chunk.count(b"<") + chunk.count(b"=")
            if markup_count > _MAX_MARKUP_COUNT:
                raise ValueError(f"{part} has more in one row or element than a workbook can hold")
            if len(names) > _MAX_NAME_COUNT:
                raise ValueError(f"{part} has more than {_MAX_NAME_COUNT:,} distinct XML names")
            yield from _select_elements(closed, tags)
    parser.Parse(b"", True)
    yield from _select_elements([document], tags)


def _detach_closed_elements(parent: Element, part: str, tags: tuple[str, ...]) -> list[Element]:
    """Only an element's last child can still be open."""
    closed: list[Element] = []
    for _ in range(_MAX_DEPTH):
        if parent.tag in tags or not len(parent):
            return closed
        closed += parent[:-1]
        del parent[:-1]
        parent = parent[0]
    raise ValueError(f"{part} is nested more than {_MAX_DEPTH} levels deep")


def _select_elements(roots: list[Element], tags: tuple[str, ...]) -> Iterator[Element]:
    for root in roots:
        if root.tag in tags:
            yield root
        elif len(root):
            yield from (element for element in root.iter() if element.tag in tags)


def _reject_dtd(*_: object) -> None:
    raise ValueError("a DTD is not allowed")


def _validate_namespace(_: str | None, uri: str | None) -> None:
    if uri and len(uri) > _MAX_NAMESPACE_LENGTH:
        raise ValueError(f"an XML namespace is longer than {_MAX_NAMESPACE_LENGTH} characters")
