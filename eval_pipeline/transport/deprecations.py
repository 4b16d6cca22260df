"""The dates on which providers withdraw models. scripts/update_deprecations.py writes the data."""

import functools
from datetime import date
from pathlib import Path

import msgspec

_MODEL_VENDORS = "openai", "anthropic", "gemini", "bedrock", "mistral", "xai"


def find_deprecation_date(model: str, provider: str = "") -> date | None:
    """Return the date on which `provider` withdraws `model`, or None if none is known.

    Without `provider`, it is the prefix of `model` if that names one, else the model's vendor.
    """
    dates, model = _load_dates(), model.lower()
    prefix, _, rest = model.partition("/")
    if rest and prefix in dates and provider in ("", prefix):
        provider, model = prefix, rest
    candidates = (
        dates.get(name, {}).get(model) for name in ([provider] if provider else _MODEL_VENDORS)
    )
    return next(filter(None, candidates), None)


@functools.cache
def _load_dates() -> dict[str, dict[str, date]]:
    content = Path(__file__).with_suffix(".json").read_bytes()
    return msgspec.json.decode(content, type=dict[str, dict[str, date]])
