"""The sections of the system config that describe judges."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from eval_pipeline.formats.lightspeed.fields import (
    MetricId,
    NonNegativeInt,
    PositiveInt,
    Seconds,
    Section,
)
from eval_pipeline.formats.validation import FreeForm, NonEmptyString
from eval_pipeline.model import Json
from eval_pipeline.model.suite import Strategy

_RESERVED_PARAMETERS = frozenset(
    {"model", "messages", "n", "timeout", "num_retries", "provider", "client"}
    | {"ssl_verify", "ssl_cert_file", "cache_enabled", "cache_dir"}
)


def _validate_parameters(parameters: Json) -> Json:
    if reserved := sorted(parameters.keys() & _RESERVED_PARAMETERS):
        raise ValueError(f"{', '.join(reserved)} cannot be set as a model parameter")
    temperature, limit = parameters.get("temperature"), parameters.get("max_completion_tokens")
    if temperature is not None and not (
        type(temperature) in (int, float) and 0 <= temperature <= 2
    ):
        raise ValueError(f"temperature must be a number from 0 to 2, not {temperature!r}")
    if limit is not None and not (type(limit) is int and limit >= 1):
        raise ValueError(f"max_completion_tokens must be a whole number above 0, not {limit!r}")
    return parameters


Parameters = Annotated[FreeForm, AfterValidator(_validate_parameters)]
Embedder = Literal[
    "openai", "gemini", "huggingface", "local", "azure", "hosted_vllm", "ollama",
    "openai_compatible", "vertex", "bedrock", "watsonx",
]  # fmt: skip


class CacheSection(Section):
    cache_enabled: bool = True
    cache_dir: str | None = None


class Llm(CacheSection):
    """The single judge, used when there is no `judge_panel`."""

    provider: NonEmptyString = "openai"
    model: NonEmptyString = "gpt-6-luna"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    max_tokens: PositiveInt = 512
    timeout: Seconds = 300
    num_retries: NonNegativeInt = 3
    ssl_verify: bool = True
    ssl_cert_file: str | None = None
    parameters: FreeForm = {}


class PoolDefaults(CacheSection):
    timeout: Seconds = 300
    num_retries: NonNegativeInt = 3
    parameters: Parameters = {"temperature": 0.0, "max_completion_tokens": 512}


class PoolModel(Section):
    provider: NonEmptyString
    description: str | None = None
    model: NonEmptyString | None = None
    timeout: Seconds | None = None
    ssl_verify: bool = True
    ssl_cert_file: str | None = None
    api_base: str | None = None
    api_key_path: NonEmptyString | None = None
    api_key_env: NonEmptyString | None = None
    parameters: Parameters = {}


class Pool(Section):
    """The models available as judges, by id."""

    defaults: PoolDefaults = Field(default_factory=PoolDefaults)
    models: dict[str, PoolModel] = {}


class JudgePanel(Section):
    """The models of `llm_pool` that act as judges. The first is the primary judge."""

    judges: Annotated[list[NonEmptyString], Field(min_length=1)]
    enabled_metrics: list[MetricId] | None = None
    aggregation_strategy: Strategy = "majority_vote"


class Embedding(CacheSection):
    """The embedding model that ragas:response_relevancy uses."""

    provider: Annotated[Embedder, BeforeValidator(lambda name: str(name).lower())] = "openai"
    model: NonEmptyString = "text-embedding-3-small"
    provider_kwargs: FreeForm | None = None
