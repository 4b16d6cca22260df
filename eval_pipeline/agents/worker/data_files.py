"""Digests of the data files, such as prompts, that a function agent reads from its project."""

import contextlib
import os
import re
import stat
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .sources import compute_file_digest, is_project_file

MAX_FILE_BYTES = 32 * 2**20
MAX_VERSION_COUNT = 2  # one change during a run is an edit; more suggest another program's state

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_DOTENV_NAME = re.compile(r"^\.env(\.|$)|\.env$")
_DOTENV_LINE = re.compile(r"""^[ \t]*(?:export )?(\w+)[ \t]*=[ \t]*["']?([^\s"']+)""", re.MULTILINE)
# Hidden files, modules (which have their own digests), runtime state, and credentials, whose
# renewal is a common reason to resume.
_EXCLUDED_PATH = re.compile(
    r"/\.|/(logs?|caches?|__pycache__|secrets?|credentials?|token|api_?keys?)(/|$|\.\w+$)"
    r"|[._-](log|cache|token|secret|key)(\.\w+)?$"
    r"|\.(pyc?|db|duckdb|sqlite3?|lock|pid|tmp|pem|crt)(-\w+)?$",
    re.IGNORECASE,
)


class DataFileMonitor:
    """Turns the audit events in EVENTS into digests of the files under `root_directories`.

    Args:
        root_directories: The project's directories.
        report_digests: Receives digests by path. A file that the agent writes, or that changes
            repeatedly, has the digest None.
        report_variables: Receives the variables in each `.env` file that the agent reads.
    """

    EVENTS = frozenset(("open", "os.rename", "os.remove", "os.truncate"))

    def __init__(
        self,
        root_directories: Iterable[str],
        report_digests: Callable[[dict[str, str | None]], None],
        report_variables: Callable[[dict[str, str]], None],
    ) -> None:
        prefixes = {os.path.join(directory, "") for directory in root_directories} - {os.sep}
        self._prefixes = sorted(prefixes, key=len, reverse=True)
        self._report_digests, self._report_variables = report_digests, report_variables
        self._file_stats: dict[str, tuple[int, int]] = {}
        self._versions: dict[str, set[str]] = {}
        self._mutable_paths: set[str] = set()
        self._thread_state = threading.local()

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Process one audit event, before its operation takes place."""
        if getattr(self._thread_state, "is_handling", False):  # computing a digest opens the file
            return
        self._thread_state.is_handling = True
        try:
            # An exception would abort the agent's operation. A descriptor raises TypeError.
            with contextlib.suppress(OSError, TypeError, ValueError):
                for path in arguments[: 2 if event == "os.rename" else 1]:
                    path = os.path.abspath(os.fsdecode(path))
                    if event == "open" and not arguments[2] & _WRITE_FLAGS:
                        self._record_read(path)
                    elif self._is_tracked(path):
                        self._mark_mutable(path)
        finally:
            self._thread_state.is_handling = False

    def _is_tracked(self, path: str) -> bool:
        prefix = next(filter(path.startswith, self._prefixes), None)
        if prefix is None or path in self._mutable_paths:
            return False
        return not _EXCLUDED_PATH.search(path, len(prefix) - 1) and is_project_file(path)

    def _record_read(self, path: str) -> None:
        is_dotenv = _DOTENV_NAME.search(os.path.basename(path))
        if not (is_dotenv or self._is_tracked(path)):
            return
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            return
        if self._file_stats.get(path) == (file_stat := (status.st_size, status.st_mtime_ns)):
            return
        if is_dotenv:
            text = Path(path).read_text("utf-8-sig", "replace")
            self._report_variables(dict(_DOTENV_LINE.findall(text)))
        elif digest := compute_file_digest(path):
            versions = self._versions.setdefault(path, set())
            versions.add(digest)
            if len(versions) > MAX_VERSION_COUNT:
                self._mark_mutable(path)
            else:
                self._report_digests({path: digest})
        self._file_stats[path] = file_stat

    def _mark_mutable(self, path: str) -> None:
        self._report_digests({path: None})
        self._mutable_paths.add(path)
