"""Validates JSON against a JSON Schema, with a timeout and without network access."""

import difflib
import functools
import json
import time
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from itertools import islice
from typing import Any

import referencing
import referencing.jsonschema
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing.exceptions import Unresolvable

from eval_pipeline.metrics.json_values import format_path, format_value
from eval_pipeline.metrics.patterns import TIMEOUT_SECONDS, Matcher, find_pattern_error
from eval_pipeline.metrics.registry import MetricError

MAX_COMPARED_ERRORS = 20
MAX_MESSAGE_LENGTH = 400
_ANNOTATIONS = (
    "$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$defs", "definitions",
    "title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly",
    "then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum",
    "contentEncoding", "contentMediaType", "contentSchema",
)  # fmt: skip
_REFERENCES = frozenset({"$ref", "$dynamicRef", "$recursiveRef"})
# The matcher and the CPU deadline of the current validation. Validators are shared by samples.
_limits: ContextVar[tuple[Matcher, float]] = ContextVar("limits")


def find_violation(schema: Any, instance: Any) -> str | None:
    """Return the most relevant reason why `instance` violates the valid `schema`, or None.

    Raises:
        MetricError: Validation exceeded the timeout or the recursion limit.
    """
    validator = compile_schema(json.dumps(schema))
    token = _limits.set((Matcher(), time.thread_time() + TIMEOUT_SECONDS))
    try:
        error = best_match(islice(validator.iter_errors(instance), MAX_COMPARED_ERRORS))
    except RecursionError:
        raise MetricError("the schema's `$ref` or the JSON is nested too deeply") from None
    finally:
        _limits.reset(token)
    if error is None:
        return None
    message = error.message
    if len(message) > MAX_MESSAGE_LENGTH:
        message = f"{format_value(error.instance)} violates `{error.validator}`"
    return f"{format_path(('$', *error.absolute_path))}: {message}"


@functools.lru_cache(1024)
def compile_schema(text: str) -> Any:
    """Return the validator of the schema in the JSON `text`. Raises ValueError if it is invalid."""
    schema = json.loads(text)
    if not (isinstance(schema, dict) and schema):
        raise ValueError('must be a JSON Schema, such as {"type": "object"}')
    base: Any = Draft202012Validator
    # With `$schema`, a `$ref` to the root would use the stock class, which has no timeout.
    if (dialect := schema.pop("$schema", None)) is not None:
        base = validators.validator_for({"$schema": str(dialect)}, default=None)
        if base is None:
            raise ValueError(f"has the unknown `$schema` {dialect!r}")
    try:
        base.check_schema(schema)
    except SchemaError as error:
        location = format_path(("$", *error.absolute_path))
        raise ValueError(f"is not a valid JSON Schema: {location}: {error.message}") from None
    keywords = {*base.VALIDATORS, *_ANNOTATIONS}
    if schema and keywords.isdisjoint(schema):
        raise ValueError('has no JSON Schema keyword, such as "type", so any JSON would pass')
    specification = referencing.jsonschema.specification_with(base.ID_OF(base.META_SCHEMA))
    root = specification.create_resource(schema)
    pending = [(root, referencing.Registry().resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        if isinstance(resource.contents, dict):
            _validate_subschema(resource.contents, resolver, keywords)
            pending += (
                (child, resolver.in_subresource(child)) for child in resource.subresources()
            )
    return _extend_validator(base)(schema, registry=referencing.Registry())


def _validate_subschema(schema: dict[str, Any], resolver: Any, keywords: set[str]) -> None:
    for key in schema.keys() - keywords:
        if similar := difflib.get_close_matches(key, keywords, n=1, cutoff=0.8):
            raise ValueError(f"has the unknown keyword {key!r}; did you mean {similar[0]!r}?")
    for keyword in {"$ref", "$dynamicRef"} & schema.keys():
        try:
            resolver.lookup(schema[keyword])
        except Unresolvable:
            raise ValueError(
                f"`{keyword}` {schema[keyword]!r} is not in the schema; no remote one is fetched"
            ) from None
    for pattern in filter(None, [schema.get("pattern"), *schema.get("patternProperties", ())]):
        if error := find_pattern_error(pattern):
            raise ValueError(f"the pattern {pattern} {error}")
    schema.pop("$schema", None)


@functools.cache
def _extend_validator(base: Any) -> Any:
    """Replace the keywords whose stock implementation has unbounded time or inexact arithmetic."""

    def check_reference(
        keyword: str, validator: Any, reference: str, instance: Any, schema: Any
    ) -> Any:
        _check_deadline()
        return base.VALIDATORS[keyword](validator, reference, instance, schema)

    def check_additional(validator: Any, additional: Any, instance: Any, schema: Any) -> Any:
        if (patterns := schema.get("patternProperties")) and isinstance(instance, dict):
            instance = {
                key: item
                for key, item in instance.items()
                if not any(_has_match(pattern, key) for pattern in patterns)
            }
            schema = {"properties": schema.get("properties", {})}
        return base.VALIDATORS["additionalProperties"](validator, additional, instance, schema)

    overrides = {
        **{keyword: functools.partial(check_reference, keyword) for keyword in _REFERENCES},
        "unevaluatedProperties": _check_unevaluated_properties,
        "additionalProperties": check_additional,
        "pattern": _check_pattern,
        "patternProperties": _check_pattern_properties,
        "uniqueItems": _check_unique_items,
        "multipleOf": _check_multiple,
    }
    return validators.extend(base, {k: v for k, v in overrides.items() if k in base.VALIDATORS})


def _check_deadline() -> None:
    if time.thread_time() > _limits.get()[1]:
        raise MetricError(f"validation took over {TIMEOUT_SECONDS:g} s; simplify the schema")


def _check_unevaluated_properties(
    validator: Any, unevaluated: Any, instance: Any, schema: Any
) -> Iterator[ValidationError]:
    if not isinstance(instance, dict):
        return
    siblings = {key: value for key, value in schema.items() if key != "unevaluatedProperties"}
    evaluated_keys = set(_iter_evaluated_keys(validator, instance, siblings))
    for key in (key for key in instance if key not in evaluated_keys):
        if unevaluated is False:
            yield ValidationError(f"the unevaluated property {key!r} is not allowed")
        else:
            yield from validator.descend(instance[key], unevaluated, path=key)


def _iter_evaluated_keys(validator: Any, instance: dict[str, Any], schema: Any) -> Iterator[str]:
    """Yield the keys that `schema` evaluates, assuming that `instance` is valid against it."""
    if not isinstance(schema, dict):
        return
    _check_deadline()
    if "additionalProperties" in schema or "unevaluatedProperties" in schema:
        yield from instance
        return
    yield from schema.get("properties", ())
    for pattern in schema.get("patternProperties", ()):
        yield from (key for key in instance if _has_match(pattern, key))

    def is_valid(subschema: Any) -> bool:
        return next(validator.descend(instance, subschema), None) is None

    subschemas = [s for key, s in schema.get("dependentSchemas", {}).items() if key in instance]
    subschemas += schema.get("allOf", ())
    subschemas += filter(is_valid, [*schema.get("anyOf", ()), *schema.get("oneOf", ())])
    if "if" in schema:
        subschemas += map(schema.get, ("if", "then") if is_valid(schema["if"]) else ("else",))
    resolver = validator._resolver  # jsonschema has no public access to the current base URI
    for subschema in filter(None, subschemas):
        resource = referencing.jsonschema.DRAFT202012.create_resource(subschema)
        scoped = validator.evolve(_resolver=resolver.in_subresource(resource))
        yield from _iter_evaluated_keys(scoped, instance, subschema)
    for keyword in _REFERENCES & schema.keys() & validator.VALIDATORS.keys():
        resolved = (
            referencing.jsonschema.lookup_recursive_ref(resolver)
            if keyword == "$recursiveRef"
            else resolver.lookup(schema[keyword])
        )
        scoped = validator.evolve(_resolver=resolved.resolver)
        yield from _iter_evaluated_keys(scoped, instance, resolved.contents)


def _has_match(pattern: str, text: str) -> bool:
    return _limits.get()[0].search_pattern(pattern, text)


def _check_pattern(_: Any, pattern: str, instance: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _has_match(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern}")


def _check_pattern_properties(
    validator: Any, schemas: Any, instance: Any, _: Any
) -> Iterator[ValidationError]:
    for key, item in instance.items() if isinstance(instance, dict) else ():
        for pattern, schema in schemas.items():
            if _has_match(pattern, key):
                yield from validator.descend(item, schema, path=key, schema_path=pattern)


def _check_unique_items(
    _: Any, is_unique: bool, instance: Any, __: Any
) -> Iterator[ValidationError]:
    if is_unique and isinstance(instance, list):
        if len(set(map(_to_hashable, instance))) < len(instance):
            yield ValidationError(f"{instance!r} has repeated items")


def _check_multiple(_: Any, divisor: float, instance: Any, __: Any) -> Iterator[ValidationError]:
    """In binary floating point, 19.99 is not a multiple of 0.01."""
    if type(instance) in (int, float) and Fraction(repr(instance)) % Fraction(repr(divisor)):
        yield ValidationError(f"{instance!r} is not a multiple of {divisor}")


def _to_hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _to_hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_to_hashable, value))
    return type(value) is bool, value
