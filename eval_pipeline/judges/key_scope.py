"""Decides which URLs may receive the credentials that a provider has in the environment."""

import os
import re
from urllib.parse import SplitResult, urlsplit

from eval_pipeline.judges.providers import Provider

_DEFAULT_PORTS = {"http": 80, "https": 443}
_API_SUFFIX = re.compile(r"(/openai)?(/v1(beta)?)?(/openai)?(/chat/completions|/messages)?$")


def is_provider_url(provider: Provider, url: str, *base_urls: str) -> bool:
    """Whether `url` is the provider's own service, or under a URL in its own variables.

    Args:
        provider: The provider whose credentials would be sent.
        url: The destination.
        base_urls: Further URLs that belong to `provider`.
    """
    parts = urlsplit(url)
    if parts.scheme == "https" and re.fullmatch(provider.host_pattern, parts.hostname or "-"):
        return True
    configured = [os.environ.get(name, "").strip() for name in provider.url_variables]
    return any(is_under_url(url, base) for base in (provider.url, *configured, *base_urls) if base)


def is_under_url(url: str, base_url: str) -> bool:
    """Whether `url` has the origin of `base_url`, and its path apart from the API version.

    The path counts because one gateway host can serve several accounts.
    """
    parts, base = urlsplit(url), urlsplit(base_url)
    prefix = _API_SUFFIX.sub("", base.path.rstrip("/"))
    is_inside = f"{parts.path}/".startswith(f"{prefix}/") and ".." not in parts.path
    return get_origin(parts) == get_origin(base) and is_inside


def get_origin(parts: SplitResult) -> tuple[str, str | None, int | None]:
    """Return the scheme, host and effective port."""
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)
