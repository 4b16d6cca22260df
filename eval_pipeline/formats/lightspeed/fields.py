"""Field types and validators shared by the system config and the evaluation data."""

import difflib
import os
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from eval_pipeline.formats.documents import Document, KeyPath
from eval_pipeline.formats.validation import StrictModel, format_suggestion, validate_http_url
from eval_pipeline.formats.yaml_tree import UnquotedScalar
from eval_pipeline.model import InputError
from eval_pipeline.transport.secrets import conceal_secrets

# Minimum difflib ratios for a typo. Metric ids share a family prefix, so theirs is higher.
KEY_TYPO_SIMILARITY, ID_TYPO_SIMILARITY = 0.82, 0.9


class Section(StrictModel):
    """A section of the system config. A key with no value takes its default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        null_keys = [
            key for key, value in data.items() if value is None and key in cls.model_fields
        ]
        defaulted_keys = [key for key in null_keys if cls.model_fields[key].default is not None]
        return {key: value for key, value in data.items() if key not in defaulted_keys}


def wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def resolve_exact_scalars(tree: Any) -> Any:
    """Type the scalars whose text round-trips, like `3` and `true`. `1.10` and `no` stay text."""
    if isinstance(tree, UnquotedScalar):
        return tree.value if str(tree.value).lower() == tree.lower() else str(tree)
    if isinstance(tree, dict):
        return {key: resolve_exact_scalars(item) for key, item in tree.items()}
    return [resolve_exact_scalars(item) for item in tree] if isinstance(tree, list) else tree


def format_typo_hint(word: str, choices: Iterable[str], min_similarity: float) -> str:
    """Return a suggestion if `word` is at least `min_similarity` like a choice, or else "".

    Lightspeed ignores unknown names, so callers reject only probable typos.
    """
    return format_suggestion(
        word, difflib.get_close_matches(word.lower(), choices, cutoff=min_similarity)
    )


def conceal_settings(value: Any, document: Document, key_path: KeyPath) -> Any:
    """Return `value` with each secret replaced by a reference to its location in `document`."""
    dotted_path = ".".join(map(str, (*document.root, *key_path)))
    return conceal_secrets(value, f"{os.path.abspath(document.source)}: {dotted_path}")


def expand_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(os.path.expandvars(path)))


def validate_api_base(url: str, document: Document, key_path: KeyPath) -> str:
    """Validate an `api_base` URL and strip its trailing slashes. Raises InputError.

    Called only for agents and models in use, because unused ones may contain a placeholder.
    """
    try:
        return validate_http_url(url).rstrip("/")
    except ValueError as error:
        raise InputError(document.format_error((*key_path, "api_base"), str(error))) from None


def resolve_certificate(path: str | None, document: Document, key_path: KeyPath) -> str | None:
    """Return the absolute path of `ssl_cert_file`. Raises InputError if it does not exist."""
    if path and not os.path.isfile(path := expand_path(path)):
        raise InputError(
            document.format_error((*key_path, "ssl_cert_file"), f"{path} does not exist")
        )
    return path or None


def _reject_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _normalize_names(names: list[str]) -> list[str]:
    if not (stripped := [name.strip() for name in names if name.strip()]):
        raise ValueError("must contain at least one name")
    return list(dict.fromkeys(stripped))


def _validate_metric_id(text: str) -> str:
    if ":" not in text:
        raise ValueError(f"must be a metric id such as custom:keywords_eval, not {text!r}")
    return text


OneOrMore = BeforeValidator(wrap_string_in_list, json_schema_input_type=str | list[str])
NonBlankString = Annotated[str, AfterValidator(_reject_blank)]
NameList = Annotated[list[str], OneOrMore, AfterValidator(_normalize_names)]
MetricId = Annotated[str, AfterValidator(_validate_metric_id)]
LiteralMapping = Annotated[dict[str, Any], BeforeValidator(resolve_exact_scalars)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63)]
PositiveInt = Annotated[int, Field(ge=1, lt=2**63)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
