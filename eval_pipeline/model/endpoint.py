"""Endpoints, credentials, token usage and prices."""

from decimal import Decimal

from eval_pipeline.model.base import Frozen


class Credential(Frozen, frozen=True):
    """Where to find a header's secret value at call time. The value itself is never stored."""

    header: str = "Authorization"
    prefix: str = "Bearer "
    env: str | None = None
    file: str | None = None


class Endpoint(Frozen, frozen=True):
    """An HTTP service. Endpoints with equal `url` and `name` share one rate limiter."""

    url: str
    name: str = ""  # the route or model behind the URL
    timeout: float = 60.0  # seconds for one attempt, reading the reply included
    retries: int = 3
    requests_per_minute: float | None = None
    verify_tls: bool = True
    ca_file: str | None = None
    credentials: tuple[Credential, ...] = ()
    stateful: bool = False  # an interrupted call may have had side effects, so it is not retried
    has_default_token_limit: bool = False  # no user-set limit, so it may be raised for reasoning


class Usage(Frozen, frozen=True):
    """Token counts. `input` excludes the tokens read from or written to a prompt cache."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
        )


class Price(Frozen, frozen=True):
    """US dollars per million tokens. A missing cache price leaves cached calls unpriced."""

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None
    max_tokens_per_call: int | None = None  # input and output together; bounds a call's cost


class Cost(Frozen, frozen=True):
    usd: Decimal
    priced_as: str  # the model id whose price was used
