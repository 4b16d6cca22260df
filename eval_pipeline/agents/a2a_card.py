"""Selects the interface to call from an A2A agent card."""

import logging
from typing import Any, NamedTuple

import msgspec
import yarl

CARD_PATH = "/.well-known/agent-card.json"
JSON_RPC, REST = "JSONRPC", "HTTP+JSON"
_SUPPORTED = (JSON_RPC, "1"), (REST, "1"), (JSON_RPC, "0")  # binding and major version, best first

log = logging.getLogger(__name__)


class Interface(NamedTuple):
    """Where and how to call an agent. A legacy interface speaks version 0.3 of the protocol."""

    url: str
    binding: str = JSON_RPC
    is_legacy: bool = False
    tenant: str = ""


class _CardInterface(msgspec.Struct, rename="camel"):
    url: str
    protocol_binding: str = JSON_RPC
    protocol_version: str = "1.0"
    tenant: str = ""


class _LegacyInterface(msgspec.Struct):
    url: str
    transport: str


class _Card(msgspec.Struct, rename="camel"):
    supported_interfaces: list[_CardInterface] = []
    # Version 0.3:
    url: str | None = None
    preferred_transport: str | None = None
    additional_interfaces: list[_LegacyInterface] | None = None


def select_interface(card_body: Any, base_url: str) -> Interface:
    """Return the card's best interface, always at the scheme, host and port of `base_url`.

    Raises:
        ValueError: `card_body` is not an agent card, or has no supported interface.
    """
    card = msgspec.convert(card_body, _Card)
    legacy = [_LegacyInterface(card.url, card.preferred_transport or JSON_RPC)] if card.url else []
    legacy += card.additional_interfaces or ()
    offered = card.supported_interfaces or [
        _CardInterface(entry.url, entry.transport, "0.3") for entry in legacy
    ]
    for binding, major_version in _SUPPORTED:
        for entry in offered:
            entry_version = (entry.protocol_version or "1").partition(".")[0]
            if (entry.protocol_binding.upper(), entry_version) == (binding, major_version):
                url = _confine_url(entry.url, base_url)
                return Interface(url, binding, major_version == "0", entry.tenant)
    names = ", ".join(f"{entry.protocol_binding} {entry.protocol_version}" for entry in offered)
    raise ValueError(
        f"it offers {names or 'no interface'}; JSONRPC 1.0 or 0.3, or HTTP+JSON 1.0, is required"
    )


def _confine_url(card_url: str, base_url: str) -> str:
    """Another origin would receive the API key, and may be another deployment of the agent."""
    base = yarl.URL(base_url)
    base_path = base.raw_path.rstrip("/")
    target = base.with_path(f"{base_path}/", encoded=True).join(yarl.URL(card_url))
    is_same_origin = all(
        getattr(target, part) == getattr(base, part) for part in ("scheme", "host", "port")
    )
    path = target.raw_path
    if not (is_same_origin or f"{path}/".startswith(f"{base_path}/")):
        path = base_path + path  # a proxy serves the agent under `base_path`
    url = base.with_path(path, encoded=True)
    if not is_same_origin:
        log.warning(
            "the agent card names another origin (%s://%s:%s); calling %s instead",
            *(target.scheme, target.host, target.port, url),
        )
    return str(url.with_query({**target.query, **base.query}))
