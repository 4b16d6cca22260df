"""Adds a project entry's file, line and suite to the errors about its options."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from eval_pipeline.formats.documents import Document
from eval_pipeline.model import InputError

FLAGS_FILE = "flags.json"
"""The temporary project file in which `dev` passes its flags. Errors about it name the flags."""

_FLAG_ERROR = re.compile(r"--(?P<flag>[a-z-]+): (?P<cause>.*)", re.DOTALL)
_NAMING_KEYS = "name", "suite", "files", "eval_data", "manifest", "traces"


def format_entry_error(entry: Document, key: str, cause: str) -> str:
    """Return text such as `eval-pipeline.yaml:7: suites[1].schedule: suite support: CAUSE`.

    An entry without a `name` is identified by its files. Without `key`, its first line is cited.
    """
    if Path(entry.source).name == FLAGS_FILE:
        return f"--{key.replace('_', '-')}: {cause}"
    name = next(filter(None, map(entry.data.get, _NAMING_KEYS)), "")
    name = ", ".join(map(str, name)) if isinstance(name, list | tuple) else name
    return entry.format_error([key] if key in entry.data else [], f"suite {name}: {cause}")


@contextlib.contextmanager
def locate_entry_errors(entry: Document) -> Iterator[None]:
    """Rewrite each `--FLAG: CAUSE` of an InputError in the block, if `entry` sets that option."""

    def locate_error(message: str) -> str:
        match = _FLAG_ERROR.fullmatch(message)
        if match and (key := match["flag"].replace("-", "_")) in entry.data:
            return format_entry_error(entry, key, match["cause"])
        return message

    try:
        yield
    except InputError as error:
        raise InputError(map(locate_error, error.problems)) from None
