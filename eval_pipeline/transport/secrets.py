"""Keeps credentials out of everything that is stored or displayed."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from eval_pipeline.model import Credential, InputError
from eval_pipeline.model.transcript import CREDENTIAL_MARK
from eval_pipeline.transport.secret_variables import iter_secret_variables

MIN_LENGTH_IN_ERRORS = 4
MIN_LENGTH_IN_REPLIES = 12  # shorter keys are placeholders such as `EMPTY`, and occur in real text
_SECRET_KEY = re.compile(
    r"(^|[_-])(api[_-]?key|key|secret|pass(word|wd|phrase)?|pwd|pat|token|auth(orization)?"
    r"|credentials?|cookie)$"
    r"|(apiKey|Secret|Password|Token)$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_REFERENCE = "$secret"

_secrets: list[str] = []  # longest first, so that a secret that contains another is removed whole
_secrets_lock = threading.Lock()
_concealed: dict[str, str] = {}


SecretState = tuple[list[str], dict[str, str]]
"""The registered secrets, and the concealed ones by key path."""


def export_secrets() -> SecretState:
    """Return this process's secrets, for `import_secrets` in a child process. Never store them."""
    return list(_secrets), dict(_concealed)


def import_secrets(state: SecretState) -> None:
    """Register the secrets of the parent process, and make its references valid here."""
    registered, concealed = state
    with _secrets_lock:
        _secrets[:] = sorted({*_secrets, *registered}, key=len, reverse=True)
    _concealed.update(concealed)


def register_secret(secret: str) -> str:
    """Register `secret`, so that `scrub_secrets` removes it, and return it."""
    if secret not in _secrets:
        in_json = json.dumps(secret)[1:-1]  # some services also escape `/` or `=`
        forms = secret, in_json, in_json.replace("/", "\\/"), in_json.replace("=", "\\u003d")
        with _secrets_lock:
            _secrets[:] = sorted({*_secrets, *forms}, key=len, reverse=True)
    return secret


def register_environment_secrets(environment: Mapping[str, str] = os.environ) -> None:
    """Register every credential in `environment`, so that `scrub_secrets` removes it."""
    for _, value in iter_secret_variables(environment):
        register_secret(value)


def scrub_secrets(text: str, min_length: int = MIN_LENGTH_IN_ERRORS) -> str:
    """Replace each registered secret of at least `min_length` characters in `text`.

    An error can precede any evaluation, so for errors the environment is read again. For replies,
    which are the hot path, `export_environment` has read it.
    """
    if min_length == MIN_LENGTH_IN_ERRORS:
        register_environment_secrets()
    for secret in tuple(_secrets):
        if len(secret) >= min_length:
            text = text.replace(secret, CREDENTIAL_MARK)
    return text


def scrub_struct[S: msgspec.Struct](struct: S) -> S:
    """Return `struct` with the secrets in all its strings replaced; itself if it has none."""
    if not _secrets:
        return struct
    text = msgspec.json.encode(struct, enc_hook=repr).decode()
    if (scrubbed := scrub_secrets(text, MIN_LENGTH_IN_REPLIES)) == text:
        return struct
    return msgspec.json.decode(scrubbed, type=type(struct))


def resolve_credential(credential: Credential) -> str:
    """Read, register and return the value of `credential`.

    Raises:
        InputError: It is missing, or is not valid in a header. The message omits the value.
    """
    if credential.file:
        source = f"the key file {credential.file}"
        try:
            value = Path(credential.file).read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise InputError(f"{source} cannot be read ({type(error).__name__})") from None
    else:
        source = f"the environment variable {credential.env}"
        value = os.environ.get(credential.env or "", "").strip()
    if not value:
        raise InputError(f"{source} is empty or not set")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{source} holds characters that cannot be sent in a header")
    return register_secret(value)


def conceal_secrets(value: Any, key_prefix: str) -> Any:
    """Return a copy of `value` with each secret replaced by a reference valid in this process.

    `key_prefix` must be the same each time that one file is read, and differ between files.
    """

    def create_reference(secret: str, path: str) -> Any:
        _concealed[path] = register_secret(secret)
        return {_REFERENCE: path}

    return _replace_items(value, _is_secret, create_reference, key_prefix)


def reveal(value: Any) -> Any:
    """Restore the secrets in settings, such as `request.agent.settings`.

    Args:
        value: Settings, or a part of them, in which secrets were replaced by references.

    Returns:
        A copy of `value` with the secret values.

    Raises:
        InputError: Another process read a secret, and it was not stored.
    """
    return _replace_items(value, _is_reference, _resolve_reference)


def mask_references(value: Any) -> Any:
    """Return concealed settings with each reference replaced by CREDENTIAL_MARK, for display."""
    return _replace_items(value, _is_reference, lambda *_: CREDENTIAL_MARK)


def redact_secrets(value: Any) -> Any:
    """Return a copy of `value` with each secret replaced by CREDENTIAL_MARK, for display."""
    return _replace_items(value, _is_secret, lambda *_: CREDENTIAL_MARK)


def export_environment(environment: Mapping[str, Any]) -> None:
    """Set a suite's environment variables, skipping secrets that this process has not read."""
    for name, value in environment.items():
        with contextlib.suppress(InputError):
            os.environ[name] = reveal(value)
    register_environment_secrets()


def _replace_items(
    value: Any,
    predicate: Callable[[object, Any], bool],
    replace: Callable[[Any, str], Any],
    path: str = "",
    key: object = None,
) -> Any:
    """Copy `value`, with `replace(item, path)` for each item where `predicate(key, item)`."""
    if predicate(key, value):
        return replace(value, path)
    if isinstance(value, list):
        return [
            _replace_items(item, predicate, replace, f"{path}[{n}]", n)
            for n, item in enumerate(value)
        ]
    if isinstance(value, dict):
        return {
            k: _replace_items(item, predicate, replace, f"{path}.{k}", k)
            for k, item in value.items()
        }
    return value


def _is_secret(key: object, value: object) -> bool:
    if key is None or not (isinstance(value, str) and value):
        return False
    return bool(_SECRET_KEY.search(str(key)) or _PASSWORD_IN_URL.search(value))


def _is_reference(_: object, value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {_REFERENCE}


def _resolve_reference(reference: Any, _: str) -> str:
    if (key_path := reference[_REFERENCE]) not in _concealed:
        raise InputError(f"{key_path} is a secret and was not stored; pass the system config again")
    return _concealed[key_path]
