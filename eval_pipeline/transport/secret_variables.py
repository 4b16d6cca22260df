"""Recognizes the environment variables that hold credentials."""

import functools
import os
import re
from collections.abc import Iterator, Mapping

WEBHOOK_VARIABLE = "EVAL_PIPELINE_WEBHOOK_URL"
MIN_SECRET_LENGTH = 12
_MIN_RANDOM_LENGTH = 20
_SECRET_NAME = re.compile(
    r"API_?KEYS?(_|$)|(^|_)(TOKEN|SECRET|ACCESS_KEY|AUTH_KEY|MASTER_KEY|SUBSCRIPTION_KEY)(_|$)"
)
_AMBIGUOUS_NAME = re.compile(r"_(KEY|PAT|JWT|PASSWORD)$")  # SORT_KEY is no credential
_REFERENCE_NAME = re.compile(r"_(FILE|PATH|DIR|URL|URI|ENDPOINT|ENV|NAME|HEADER|ID|ARN|TYPE)$")
_PLACEHOLDER = re.compile(
    r"(?:[a-z]+[-_])*?(?:your|placeholder|no[-_]?key|not|none|unused|change[-_]?me|dummy)"
    r"(?:[-_][a-z]+)*",
    re.IGNORECASE,
)


def iter_secret_variables(environment: Mapping[str, str] = os.environ) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each credential in `environment`.

    Values that can occur in ordinary text are skipped: short ones, single words, paths, and
    placeholders such as `sk-no-key-required`.
    """
    if len(url := environment.get(WEBHOOK_VARIABLE, "").strip()) >= MIN_SECRET_LENGTH:
        yield WEBHOOK_VARIABLE, url
    for name in list(environment):
        if _is_candidate_name(name):
            value = environment.get(name, "").strip()
            if _is_secret_value(name, value):
                yield name, value


@functools.cache
def _is_candidate_name(name: str) -> bool:
    name = name.upper()
    is_match = _SECRET_NAME.search(name) or _AMBIGUOUS_NAME.search(name)
    return bool(is_match) and not _REFERENCE_NAME.search(name)


@functools.lru_cache(maxsize=256)
def _is_secret_value(name: str, value: str) -> bool:
    if len(value) < MIN_SECRET_LENGTH or not value.isascii() or len(value.split()) > 1:
        return False
    has_digit, is_long = bool(re.search(r"\d", value)), len(value) >= _MIN_RANDOM_LENGTH
    if value.startswith("/") and os.path.exists(value):
        return False
    if not _SECRET_NAME.search(name.upper()):
        return has_digit and is_long
    is_word = value.isalpha() and value[1:].islower() and not is_long
    return has_digit or not (is_word or (len(value) < 64 and _PLACEHOLDER.fullmatch(value)))
