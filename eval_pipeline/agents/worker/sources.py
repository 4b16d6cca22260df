"""Digests of the project's modules: those outside the standard library and site-packages."""

import functools
import hashlib
import os
import sys
from pathlib import Path

_LIBRARY_DIRECTORIES = frozenset(("site-packages", "dist-packages"))
_EXCLUDED_PREFIXES = tuple(
    os.path.join(os.path.realpath(directory), "")
    for directory in (os.path.dirname(os.__file__), Path(__file__).parents[2])
)


def compute_digest(content: bytes) -> str:
    """Return a short, stable hash of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def compute_file_digest(path: str) -> str | None:
    """Return the digest of the file at `path`, or None if it cannot be read."""
    try:
        return compute_digest(Path(path).read_bytes())
    except OSError:
        return None


@functools.cache
def is_project_file(path: str) -> bool:
    """Return whether `path` is outside the standard library, site-packages and this package."""
    if not _LIBRARY_DIRECTORIES.isdisjoint(path.split(os.sep)):
        return False
    return not os.path.realpath(path).startswith(_EXCLUDED_PREFIXES)


class ModuleScanner:
    """Finds the project modules in `sys.modules`."""

    # Shared, because a module keeps the code that it was loaded with when its file is edited.
    # The spec identifies one load: `importlib.reload` replaces it.
    _loads: dict[str, tuple[object, str | None]] = {}

    def __init__(self) -> None:
        self._module_count = 0

    def scan_modules(self) -> dict[str, str]:
        """Return digests by path, or nothing if no module was imported since the last scan."""
        if len(sys.modules) == self._module_count:
            return {}
        modules = sys.modules.copy()
        self._module_count = len(modules)
        digests = {}
        for name, module in modules.items():
            try:  # `getattr` would trigger the import of a lazy module
                attributes = object.__getattribute__(module, "__dict__")
            except AttributeError:
                continue
            path, spec = attributes.get("__file__"), attributes.get("__spec__")
            if name in ("__main__", "__mp_main__") or not isinstance(path, str):
                continue
            if is_project_file(path):
                path = os.path.abspath(path)
                if path not in self._loads or self._loads[path][0] is not spec:
                    self._loads[path] = spec, compute_file_digest(path)
                if digest := self._loads[path][1]:
                    digests[path] = digest
        return digests
