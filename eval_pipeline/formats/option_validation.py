"""Validates the values of `Inputs`, and rejects the options that an input format does not use."""

from collections.abc import Callable
from typing import Any

from eval_pipeline.formats.cron import parse_schedule
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.requirements import parse_tag_thresholds
from eval_pipeline.formats.traces.days import parse_day
from eval_pipeline.formats.validation import (
    MAX_CASES,
    ErrorCollector,
    parse_amount,
    validate_threshold,
)
from eval_pipeline.model import InputError

MAX_CONCURRENCY = 4096
_OPTIONS_BY_FORMAT = {
    "EvalSuite files": ("suite", "manifest", "endpoint"),
    "Lightspeed files": ("conv_ids",),
    "tables": ("agent", "column", "sheet"),
    "traces": ("day", "sample", "start_date"),
}


def reject_inapplicable_flags(inputs: Inputs, format_name: str) -> None:
    """Raise InputError for flags that do not apply to `format_name`, rather than ignore them."""
    inapplicable = [
        name
        for other, names in _OPTIONS_BY_FORMAT.items()
        if other != format_name
        for name in names
    ]
    inapplicable += {
        "EvalSuite files": ["tags", "metrics"],
        "Lightspeed files": ["judge", "api", "route", "api_key_env", "max_tokens"],
        "traces": [
            "tags",
            "api",
            "route",
            "api_key_env",
            "max_tokens",
            "repeat",
            "timeout",
            "simulator",
            "state",
        ],
    }.get(format_name, [])
    errors = [
        f"{format_flag(name)} does not apply to {format_name}"
        for name in inapplicable
        if getattr(inputs, name)
    ]
    if format_name == "EvalSuite files" and inputs.agent:
        errors.append(
            "--agent takes a table: a .csv, .tsv, .xlsx, .jsonl or .parquet file, or a JSON or "
            "YAML list of cases. Lightspeed data goes in --eval-data"
        )
    if inputs.eval_data and (inputs.files or inputs.traces or inputs.frame is not None):
        errors.append("--eval-data cannot be combined with other files")
    if errors:
        raise InputError(errors)


def _make_range_validator(minimum: float, maximum: float) -> Callable[[Any], None]:
    def validate_value(value: float) -> None:
        if not minimum <= value <= maximum:
            raise ValueError(f"must be from {minimum:,} to {maximum:,}, not {value}")

    return validate_value


_OPTION_VALIDATORS: dict[str, Callable[[Any], object]] = {
    "pass_threshold": lambda value: validate_threshold(str(value)),
    "max_cost": parse_amount,
    "day": parse_day,
    "start_date": parse_day,
    "sample": _make_range_validator(1, MAX_CASES),
    "schedule": parse_schedule,
    "concurrency": _make_range_validator(1, MAX_CONCURRENCY),
    "workers": _make_range_validator(1, 256),
    "shards": _make_range_validator(1, 1000),
    "repeat": _make_range_validator(1, 1000),
    "timeout": _make_range_validator(0.001, 86_400),
    "max_tokens": _make_range_validator(1, 10_000_000),
    "margin": _make_range_validator(0, 1),
    "max_regressions": _make_range_validator(0, MAX_CASES),
    "tag_threshold": parse_tag_thresholds,
}


def validate_options(inputs: Inputs) -> None:
    """Raise InputError that lists each option of `inputs` that is empty or invalid."""
    # An empty value is usually an unset shell variable. Using the default would evaluate something
    # that the user did not intend.
    empty_options = [
        name for name, value in vars(inputs).items() if isinstance(value, str) and not value
    ]
    errors = ErrorCollector(f"{format_flag(name)} is empty" for name in empty_options)
    for name, validate_value in _OPTION_VALIDATORS.items():
        try:
            if (value := getattr(inputs, name)) is not None:
                validate_value(value)
        except ValueError as error:
            errors.append(f"{format_flag(name)}: {error}")
    errors.raise_if_any()


def format_flag(name: str) -> str:
    """Return the command-line flag of the `Inputs` field `name`."""
    return "--" + name.replace("_", "-")
