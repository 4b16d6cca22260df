"""The operator's settings: the `eval_pipeline` section of the system config."""

from typing import Annotated

from pydantic import Field

from eval_pipeline.agents.chat import DEFAULT_MAX_TOKENS
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.validation import (
    Amount,
    LenientModel,
    StrictModel,
    format_suggestion,
    validate,
)
from eval_pipeline.model import InputError, Price

SETTINGS_SECTION = "eval_pipeline"


class ModelPrice(StrictModel):
    """US dollars per million tokens."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    max_tokens_per_call: Annotated[int, Field(ge=1)] | None = None


class Settings(StrictModel):
    prices: dict[str, ModelPrice] = {}
    max_tokens: Annotated[int, Field(ge=1)] = DEFAULT_MAX_TOKENS
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 60.0
    retries: Annotated[int, Field(ge=0)] = 3
    rate_limit_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    concurrency: Annotated[int, Field(ge=1)] | None = None
    # Limits on the values that an EvalSuite may request.
    max_repeats: Annotated[int, Field(ge=1)] = 10
    max_shards: Annotated[int, Field(ge=1)] = 8
    max_cost: Amount | None = None
    min_interval_minutes: Annotated[int, Field(ge=1)] = 1

    def build_price_table(self) -> dict[str, Price]:
        """Return `prices` as the model's Price objects, by model name."""
        return {model: Price(**dict(price)) for model, price in self.prices.items()}


class _SettingsContainer(LenientModel):
    eval_pipeline: Settings | None = None


def read_settings(system: Document | None) -> Settings:
    """Return the `eval_pipeline` section, or its defaults. Raises InputError if it is invalid."""
    if system is None:
        return Settings.model_construct()
    section = validate(system, _SettingsContainer).eval_pipeline
    for key in system.data.keys() - {SETTINGS_SECTION}:
        if key in Settings.model_fields:
            raise InputError(system.format_error([key], f"belongs under `{SETTINGS_SECTION}:`"))
        if hint := format_suggestion(key, [SETTINGS_SECTION]):
            raise InputError(system.format_error([key], f"unknown key{hint}"))
    return section or Settings.model_construct()
