"""Decodes OTLP JSON into spans that keep only the attributes which an evaluation uses."""

import base64
import codecs
import json
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from eval_pipeline.formats.documents import MAX_FILE_BYTES, sanitize_json
from eval_pipeline.formats.traces.conventions import USED_KEYS, USED_PREFIXES, get_span_kind
from eval_pipeline.formats.traces.span import Span
from eval_pipeline.model import InputError

_HAS_IS_REMOTE_FLAG, _IS_REMOTE_FLAG = 0x100, 0x200
_ENTRY_KINDS = 2, 5, "2", "5", "SPAN_KIND_SERVER", "SPAN_KIND_CONSUMER"
_ERROR_CODES = 2, "2", "STATUS_CODE_ERROR"
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_MAX_TIME_NS = 2**63 - 1


class _Message(msgspec.Struct, rename="camel", gc=False):
    """A protobuf message in its JSON mapping."""


class _Value(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: _ValueList | None = None
    kvlist_value: _AttributeList | None = None


class _ValueList(_Message):
    values: list[_Value] | None = None


class _Attribute(_Message):
    key: str = ""
    value: _Value | None = None


class _AttributeList(_Message):
    values: list[_Attribute] | None = None


class _Event(_Message):
    name: str = ""
    attributes: list[_Attribute] | None = None


class _Status(_Message):
    code: int | str | None = None
    message: str | None = None


class _Span(_Message):
    trace_id: str
    span_id: str
    start_time_unix_nano: int | float | str
    end_time_unix_nano: int | float | str
    parent_span_id: str | None = None
    name: str | None = None
    kind: int | str | None = None
    flags: int | None = None
    attributes: list[_Attribute] | None = None
    dropped_attributes_count: int | None = None
    events: list[_Event] | None = None
    status: _Status | None = None


class _ScopeSpans(_Message):
    spans: list[_Span] | None = None


class _ResourceSpans(_Message):
    scope_spans: list[_ScopeSpans] | None = None
    instrumentation_library_spans: list[_ScopeSpans] | None = None  # the name before OTLP 0.15


class _Request(_Message, forbid_unknown_fields=True):
    resource_spans: list[_ResourceSpans] | None = None
    batches: list[_ResourceSpans] | None = None  # Grafana Tempo's name for `resourceSpans`
    resource_logs: Any = None  # a collector can write all signals to one file
    resource_metrics: Any = None


_Document = _Request | list[_Request]
_DECODER: msgspec.json.Decoder[_Document] = msgspec.json.Decoder(_Document, strict=False)


def iter_spans(stream: IO[bytes], location: str) -> Iterator[Span]:
    """Yield the spans of `stream`: JSON Lines of export requests, or one JSON document.

    Raises:
        InputError: The content is not OTLP JSON. The message names `location` and the line.
    """
    for line_number, content in iter_documents(stream, location):
        yield from parse_spans(content, location, line_number)


def parse_spans(content: bytes, location: str, line_number: int) -> Iterator[Span]:
    """Yield the spans of one JSON document. Raises InputError if it is not OTLP JSON."""
    document = _decode_document(content, location, line_number)
    try:
        for request in document if isinstance(document, list) else [document]:
            for resource in request.resource_spans or request.batches or ():
                for scope in resource.scope_spans or resource.instrumentation_library_spans or ():
                    yield from map(_convert_span, scope.spans or ())
    except ValueError as error:
        raise InputError(f"{location}:{line_number}: {error}") from None


def iter_documents(stream: IO[bytes], location: str) -> Iterator[tuple[int, bytes]]:
    """Yield each JSON document's line number and content. Raises InputError if it is too large."""
    line_number, is_first = 0, True
    while content := stream.readline(MAX_FILE_BYTES + 1):
        line_number += 1
        content = content.removeprefix(codecs.BOM_UTF8)
        if not content or content.isspace():
            continue
        if is_first and not content.rstrip().endswith((b"}", b"]")):  # an indented document
            content += stream.read(MAX_FILE_BYTES + 1)
        is_first = False
        if len(content) > MAX_FILE_BYTES:
            raise InputError(
                f"{location}:{line_number}: a JSON document is larger than "
                f"{MAX_FILE_BYTES // 2**20} MiB; write one export request on each line"
            )
        yield line_number, content


def _decode_document(content: bytes, location: str, line_number: int) -> _Document:
    try:
        try:
            return _DECODER.decode(content)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # An SDK that truncates a value can leave a lone surrogate, which only `json` accepts.
            value = sanitize_json(json.loads(content.decode().rstrip()), 0)
            document: _Document = msgspec.convert(value, _Document, strict=False)
            return document
    except msgspec.ValidationError as error:
        message = f"not OTLP JSON with resourceSpans[].scopeSpans[].spans[]: {error}"
    except json.JSONDecodeError as error:
        line_number += error.lineno - 1
        message = f"invalid or truncated JSON at column {error.colno}: {error.msg}"
    except UnicodeDecodeError:
        message = "not UTF-8 text; export the traces as OTLP JSON, uncompressed or gzipped"
    except RecursionError:
        message = "the JSON is nested too deeply"
    except ValueError as error:
        message = f"invalid JSON: {error}"
    raise InputError(f"{location}:{line_number}: {message}")


def _convert_span(span: _Span) -> Span:
    attributes, error = _convert_attributes(span.attributes), None
    for event in span.events or ():
        if event.name == _DETAILS_EVENT:
            attributes = _convert_attributes(event.attributes) | attributes
        elif event.name == "exception":
            error = _convert_attributes(event.attributes).get("exception.message")
    if span.status and span.status.code in _ERROR_CODES:
        error = str(span.status.message or error or attributes.get("error.type") or "error")
    else:
        error = str(attributes.get("error.type") or "") or None
    parent_id = _parse_id(span.parent_span_id, 8, "parentSpanId") if span.parent_span_id else ""
    flags, start_ns = span.flags or 0, _parse_time(span.start_time_unix_nano, "startTimeUnixNano")
    return Span(
        _parse_id(span.trace_id, 16, "traceId"),
        _parse_id(span.span_id, 8, "spanId"),
        parent_id if parent_id.strip("0") else None,
        bool(flags & _IS_REMOTE_FLAG) if flags & _HAS_IS_REMOTE_FLAG else span.kind in _ENTRY_KINDS,
        span.name or "",
        get_span_kind(attributes),
        start_ns,
        max(start_ns, _parse_time(span.end_time_unix_nano, "endTimeUnixNano")),
        error,
        span.dropped_attributes_count or 0,
        attributes,
    )


def _convert_attributes(attributes: list[_Attribute] | None) -> dict[str, Any]:
    return {
        attribute.key: attribute.value.string_value or _convert_value(attribute.value)
        for attribute in attributes or ()
        if attribute.value
        and (attribute.key in USED_KEYS or attribute.key.startswith(USED_PREFIXES))
    }


def _convert_value(value: _Value | None) -> Any:
    if value is None:
        return None
    if value.int_value is not None:
        if not -(2**63) <= value.int_value < 2**63:
            raise ValueError("intValue is outside the range of a 64-bit integer")
        return value.int_value
    if value.array_value:
        return [_convert_value(item) for item in value.array_value.values or ()]
    if value.kvlist_value:
        return {item.key: _convert_value(item.value) for item in value.kvlist_value.values or ()}
    scalars = value.string_value, value.double_value, value.bool_value
    return next((scalar for scalar in scalars if scalar is not None), None)


def _parse_id(text: str, byte_count: int, field: str) -> str:
    """Return the lowercase hexadecimal form. Protobuf's own JSON mapping writes base64."""
    if not text:
        raise ValueError(f"{field} is empty")
    if text.endswith("=") and len(decoded := base64.urlsafe_b64decode(text)) == byte_count:
        return decoded.hex()
    return text.lower()


def _parse_time(value: int | float | str, field: str) -> int:
    try:
        if 0 <= (time_ns := int(value)) <= _MAX_TIME_NS:
            return time_ns
    except ValueError, OverflowError:
        pass
    raise ValueError(f"{field} must be nanoseconds since 1970, not {str(value)[:40]!r}")
