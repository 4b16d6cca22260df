"""The allow list of URLs that a tenant's runs may call.

Run pods have network access to every tenant, so the allow list is what isolates tenants.
"""

import re
from collections.abc import Sequence

_ORIGIN_PATTERN = re.compile(r"https?://([a-z0-9.*-]|\{platform\}|\{namespace\})+(:([0-9]+|\*))?")
_PATH_PATTERN = r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*/?"


def validate_url_pattern(text: str) -> str:
    """Return `text`. Raise ValueError unless it is a scheme, a host and an optional port."""
    if not _ORIGIN_PATTERN.fullmatch(text):
        raise ValueError(
            f"{text!r} is not a scheme, host and port such as http://*.tenants-{{platform}}.svc:8080"
        )
    return text


def is_url_allowed(url: str, patterns: Sequence[str], namespace: str, platform: str) -> bool:
    """Return whether `url` matches one of `patterns`.

    `*` matches a port, or characters within one label of the host. `{namespace}` and `{platform}`
    are replaced with the arguments of those names.
    """
    for pattern in patterns:
        origin = re.escape(
            pattern.replace("{platform}", platform).replace("{namespace}", namespace)
        )
        origin = re.sub(r":\\\*$", ":[0-9]+", origin).replace(r"\*", "[a-z0-9-]+")
        if re.fullmatch(origin + _PATH_PATTERN, url):
            return True
    return False
