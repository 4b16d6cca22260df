"""Validates documents against pydantic models, and reports each error with its location."""

import difflib
import functools
import re
import typing
from collections.abc import Iterable, Iterator
from decimal import Decimal
from types import GenericAlias
from typing import Annotated, Any
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from eval_pipeline.formats.documents import Document, KeyPath
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.formats.yaml_tree import resolve_scalar_types
from eval_pipeline.metrics.assertions import AMOUNT_PATTERN
from eval_pipeline.model import InputError
from eval_pipeline.runtime.interpreter import pause_gc

MAX_CASES = 1_000_000
MAX_REPORTED_ERRORS = 1000  # reported per file; each takes about 1 kB
_THRESHOLD = re.compile(r"0(\.[0-9]{1,50})?|1(\.0{1,50})?")


class StrictModel(pydantic.BaseModel):
    """A mapping that rejects unknown keys."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)


class LenientModel(pydantic.BaseModel):
    """An externally defined mapping. Unknown keys are ignored."""

    model_config = pydantic.ConfigDict(extra="ignore", frozen=True, defer_build=True)


def validate_threshold(text: str) -> str:
    """Return `text`. Raises ValueError unless it is a decimal from 0 to 1."""
    if not _THRESHOLD.fullmatch(text):
        raise ValueError(f"must be a decimal from 0 to 1, such as 0.85, not {text!r}")
    return text


def parse_amount(value: object) -> Decimal:
    """Return `value` as US dollars. Raises ValueError if it is not a valid amount."""
    if not AMOUNT_PATTERN.fullmatch(str(value)):
        raise ValueError(f"must be an amount in dollars, such as 0.01, not {value!r}")
    return Decimal(str(value))


def validate_http_url(text: str) -> str:
    """Return `text`. Raises ValueError unless it is an HTTP(S) URL that cannot contain a secret."""
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\x00-\x20\x7f]", text):
        raise ValueError("must be an http:// or https:// URL")
    has_other_query = url.query and not re.fullmatch(r"api-version=[\w.-]+", url.query)
    if url.username or url.password or has_other_query or url.fragment:
        raise ValueError(
            "must have no user, password or query other than api-version; pass a key by "
            "environment variable"
        )
    return text


NonEmptyString = Annotated[str, Field(min_length=1)]
Amount = Annotated[Decimal, BeforeValidator(parse_amount)]
Url = Annotated[str, AfterValidator(validate_http_url)]
Threshold = Annotated[str, AfterValidator(validate_threshold)]
FreeForm = Annotated[dict[str, Any], BeforeValidator(resolve_scalar_types)]


def validate[T](document: Document, schema: type[T]) -> T:
    """Return `document.data` as an instance of `schema`. Raises InputError if it is invalid."""
    try:
        with pause_gc():
            return typing.cast(
                T, _get_adapter(typing.cast(Any, schema)).validate_python(document.data)
            )
    except pydantic.ValidationError as error:
        raise InputError(_format_errors(document, schema, error)) from None


def validate_cases[T](document: Document, schema: type[T]) -> list[T]:
    """Validate a list of `schema` item by item, stopping after MAX_REPORTED_ERRORS errors.

    Raises:
        InputError: The document is not a list, exceeds MAX_CASES, or has an invalid item.
    """
    if not isinstance(document.data, list):
        raise InputError(document.format_error((), _MESSAGES_BY_ERROR_TYPE["list_type"]))
    if len(document.data) > MAX_CASES:
        raise InputError(f"{document.source}: more than the limit of {MAX_CASES:,} cases")
    errors = ErrorCollector()
    cases = validate_items(document, enumerate(document.data), schema, errors)
    errors.raise_if_any()
    return list(cases.values())


def validate_items[T](
    document: Document, items: Iterable[tuple[int, Any]], schema: type[T], errors: list[str]
) -> dict[int, T]:
    """Return the valid `items` of the list `document` as instances of `schema`, by index.

    The others' messages are added to `errors`. Validation stops at MAX_REPORTED_ERRORS of them.
    """
    validate_item = _get_adapter(typing.cast(Any, schema)).validator.validate_python
    instances = {}
    with pause_gc():
        for index, item in items:
            if len(errors) >= MAX_REPORTED_ERRORS:
                break
            try:
                instances[index] = validate_item(item)
            except pydantic.ValidationError as error:
                errors += _format_errors(document, GenericAlias(list, schema), error, index)
    return instances


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a message suffix that suggests the choice closest to `word`, or an empty string."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1, cutoff=0.7)
    return f"; did you mean {choices_by_lowercase[matches[0]]!r}?" if matches else ""


def is_list(data: object) -> bool:
    """Return whether `data` is a parsed list, in memory or spooled."""
    return isinstance(data, list | SpooledList)


def find_duplicates(document: Document, key: str) -> Iterator[str]:
    """Yield an error for each mapping in the list whose `key` duplicates an earlier value."""
    first_indexes: dict[str, int] = {}
    for index, item in enumerate(document.data if is_list(document.data) else ()):
        name = item.get(key) if isinstance(item, dict) else None
        if isinstance(name, str) and name and first_indexes.setdefault(name, index) != index:
            yield document.format_error(
                (index, key), f"{name!r} is already the {key} of [{first_indexes[name]}]"
            )


class ErrorCollector(list[str]):
    """A list of error messages, so that the errors of several steps are reported together.

    As a context manager, it suppresses an InputError and appends its messages.
    """

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, InputError):
            self.extend(error.problems)
        return isinstance(error, InputError)

    def raise_if_any(self) -> None:
        if self:
            raise InputError(self)


@functools.cache
def _get_adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(schema)


_MESSAGES_BY_ERROR_TYPE = {
    "missing": "is required",
    "string_too_short": "must not be empty",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "list_type": "must be a list",
    "tuple_type": "must be a list",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
}


def _format_errors(
    document: Document, schema: Any, error: pydantic.ValidationError, *path_prefix: int
) -> list[str]:
    if error.error_count() > 100 * MAX_REPORTED_ERRORS:  # pydantic cannot list only some errors
        return [document.format_error(path_prefix, f"has {error.error_count():,} invalid values")]
    details = error.errors(include_url=False)[:MAX_REPORTED_ERRORS]
    return [
        _format_error(document, schema, (*path_prefix, *detail["loc"]), detail)
        for detail in details
    ]


def _format_error(document: Document, schema: Any, key_path: KeyPath, detail: Any) -> str:
    kind = detail["type"]
    if kind == "extra_forbidden":
        message = "unknown key" + format_suggestion(
            str(key_path[-1]), _list_allowed_keys(schema, key_path[:-1])
        )
    elif kind == "string_type":
        message = "has no value" if detail["input"] is None else "must be text; put it in quotes"
    elif kind == "too_short" and detail["ctx"]["min_length"] == 1:
        message = "must not be empty"
    else:
        message = _MESSAGES_BY_ERROR_TYPE.get(kind) or detail["msg"].removeprefix("Value error, ")
    if isinstance(detail["input"], str) and ":\xa0" in detail["input"]:
        message += "; there is a no-break space after a colon, so retype it"
    return document.format_error(key_path, message.replace("Input should", "must"))


def _list_allowed_keys(schema: Any, key_path: KeyPath) -> list[str]:
    """Return the keys that `schema` allows in the mapping at `key_path`."""
    if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel):
        fields = {field.alias or name: field for name, field in schema.model_fields.items()}
        if not key_path:
            return list(fields)
        field = fields.get(str(key_path[0]))
        return _list_allowed_keys(field.annotation, key_path[1:]) if field else []
    remaining_path = key_path[1:] if typing.get_origin(schema) in (list, tuple, dict) else key_path
    return [
        key
        for argument in typing.get_args(schema)
        for key in _list_allowed_keys(argument, remaining_path)
    ]
