"""A digest of the operator's settings that affect scores. It is the suffix of a fingerprint."""

import hashlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from eval_pipeline.formats.documents import Document
from eval_pipeline.judges.providers import PROVIDERS
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.transport.secrets import redact_secrets

# These are deny lists, so that a new setting closes the gate until it is listed here.
_IGNORED_SECTIONS = frozenset({"agents", "api", "logging", "output", "storage", "visualization"})
_IGNORED_KEYS = frozenset(
    {
        "timeout", "retries", "num_retries", "concurrency", "max_threads", "rate_limit_share",
        "max_repeats", "max_shards", "max_cost", "min_interval_minutes",
        "cache_enabled", "cache_dir", "cache_base_dir",
        "api_key_path", "api_key_env", "ssl_verify", "ssl_cert_file",
    }
)  # fmt: skip
_VERBATIM_KEYS = frozenset({"metrics_metadata", "prices"})
_MODEL_VARIABLES = frozenset(
    {"AZURE_DEPLOYMENT_NAME"}
    | {name for provider in PROVIDERS.values() for name in provider.url_variables}
)


def compute_scoring_digest(system: Document | None, plugins: Sequence[str]) -> str:
    """Hash the judges, metric options, prices, token limit and plugin source.

    Rate limits, exports and API keys are excluded, so changing them keeps a pass valid.

    Args:
        system: The operator's system config, if any.
        plugins: The modules and `.py` files that register metrics.

    Returns:
        The digest, or "" if the operator configures nothing that decides a score.
    """
    data = system.data if system else {}
    config = _select_keys({key: data[key] for key in data.keys() - _IGNORED_SECTIONS})
    if not (config or plugins):
        return ""
    # Reading the config exports its `environment`, so those variables count only as written.
    names = _MODEL_VARIABLES.difference(config.get("environment", ()))
    has_judge = bool(config.keys() & {"llm", "llm_pool"})
    variables = {name: os.environ[name] for name in names if has_judge and os.environ.get(name)}
    sources = [
        hashlib.sha256(path.read_bytes()).hexdigest()
        for plugin in plugins
        for path in _iter_source_files(plugin)
    ]
    return compute_digest(
        [_convert_to_strings(redact_secrets(config)), variables, plugins, sources]
    )


def join_fingerprint(deployed: str, scoring_digest: str) -> str:
    """Append `scoring_digest`, if any, to the fingerprint of the resources and manifest."""
    return f"{deployed}+{scoring_digest}" if scoring_digest else deployed


def split_fingerprint(fingerprint: str) -> tuple[str, str]:
    """Return the two arguments of `join_fingerprint`."""
    deployed, _, scoring_digest = fingerprint.partition("+")
    return deployed, scoring_digest


def _select_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    selected = {
        key: item if key in _VERBATIM_KEYS else _select_keys(item)
        for key, item in value.items()
        if key not in _IGNORED_KEYS
    }
    return {key: item for key, item in selected.items() if item not in ({}, None)}


def _convert_to_strings(value: Any) -> Any:
    """YAML scalars are subclasses of the built-in types, which msgspec does not encode."""
    if isinstance(value, dict):
        return {f"{key}": _convert_to_strings(item) for key, item in value.items()}
    return list(map(_convert_to_strings, value)) if isinstance(value, list) else "".join(f"{value}")


def _iter_source_files(plugin: str) -> Iterator[Path]:
    """A plugin that does not exist has no source here; loading it reports the error."""
    if plugin.endswith(".py"):
        yield from filter(Path.is_file, [Path(plugin)])
    elif spec := importlib.util.find_spec(plugin.partition(".")[0]):
        for directory in spec.submodule_search_locations or ():
            yield from sorted(Path(directory).rglob("*.py"))
        if spec.has_location and spec.origin:
            yield from filter(Path.is_file, [Path(spec.origin)])
