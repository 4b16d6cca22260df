"""What a model's name says about the requests that it accepts."""

import re

REASONING_TOKEN_ALLOWANCE = 8192
"""Added to a default token limit, because reasoning counts toward the limit."""

_START = r"(?<![a-z0-9])"
_OPENAI_REASONING = re.compile(_START + r"(o[134](?![a-z0-9])|gpt-[5-9])", re.IGNORECASE)
# These reason only on request, and accept `temperature` otherwise.
_OPENAI_OPTIONAL_REASONING = re.compile(r"gpt-5\.[1-4](?![0-9])", re.IGNORECASE)
_OTHER_REASONING = re.compile(
    _START + r"(gpt-oss|gemini-(2\.5|[3-9]|flash|pro)|deepseek[-.](r[1-9]|v[4-9])|qwq|qwen-?[3-9]"
    r"|grok-(3-mini|[4-9])|magistral|glm-(4\.[5-9]|[5-9])|minimax-m|kimi-k(2\.[5-9]|[3-9])"
    r"|claude-[a-z]+-[5-9]|thinking|reason(er|ing))",
    re.IGNORECASE,
)


def is_reasoning_model(*names: str | None) -> bool:
    """Whether any of a model's `names` belongs to a family that generates reasoning tokens."""
    text = " ".join(filter(None, names))
    return bool(_OPENAI_REASONING.search(text) or _OTHER_REASONING.search(text))


def requires_max_completion_tokens(*names: str | None) -> bool:
    """Whether any of a model's `names` is of a family that requires `max_completion_tokens`."""
    return any(_OPENAI_REASONING.search(name) for name in names if name)


def requires_default_temperature(name: str) -> bool:
    """Whether the model `name` accepts only the default `temperature` unless reasoning is off."""
    return bool(_OPENAI_REASONING.search(name) and not _OPENAI_OPTIONAL_REASONING.search(name))
