"""A function agent's settings, and whether they still describe its code.

They hold `function`, its location; `source`, a digest of its file; and optionally `python`.
"""

import functools
import importlib.machinery
import importlib.util
import inspect
import marshal
import os
import re
import shutil
import symtable
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eval_pipeline.agents.worker.sources import compute_digest
from eval_pipeline.model import InputError, Json

FUNCTION_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")
_CALLABLE_LOCATION = "<passed in>"
_callables: dict[str, list[Callable[..., Any]]] = {}


def describe_function(function: str | Callable[..., Any]) -> Json:
    """Return the settings for `FILE.py:FUNCTION`, `MODULE:FUNCTION` or a callable, without a call.

    Raises:
        InputError: The file cannot be read.
    """
    if callable(function):
        return _describe_callable(function)
    location, _, name = function.rpartition(":")
    location = os.path.abspath(location) if location.endswith(".py") else location
    return {"function": f"{location}:{name}", "source": compute_digest(_read_source(location))}


def is_callable(settings: Json) -> bool:
    """Return whether `settings` describe a callable that was passed from Python."""
    return bool(settings["function"].startswith(f"{_CALLABLE_LOCATION}:"))


def get_callable(settings: Json) -> Callable[..., Any]:
    """Return the callable that `settings` describe. Raises InputError in another process."""
    index = int(settings["function"].rpartition(":")[2])
    functions = _callables.get(settings["source"], [])
    if index >= len(functions):
        raise InputError(
            "its function was passed as a callable, which is not stored; call `evaluate` again "
            "with the same cases and agent="
        )
    return functions[index]


def check_unchanged(settings: Json) -> None:
    """Raise InputError if the function's file differs from the one that `settings` describe."""
    location = settings["function"].rpartition(":")[0]
    if compute_digest(_read_source(location)) != settings["source"]:
        raise InputError(f"{location} changed since the evaluation began; run without --resume")


def check_function_exists(settings: Json) -> None:
    """Raise InputError if the function that `settings` name cannot be imported.

    An import can be slow and have side effects, so it is skipped if the source binds the name.
    """
    location, _, name = settings["function"].rpartition(":")
    if is_callable(settings) or _binds_name(_read_source(location), name.partition(".")[0]):
        return
    from eval_pipeline.agents.worker_process import WorkerProcess

    process = WorkerProcess(settings)
    with process.socket:
        process.wait_until_ready()
        process.kill_group()


def _binds_name(source: bytes, name: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            table = symtable.symtable(importlib.util.decode_source(source), "", "exec")
        symbol = table.lookup(name)
    except KeyError, SyntaxError, ValueError, RecursionError:
        return False
    return symbol.is_assigned() or symbol.is_imported()


def resolve_interpreter(python: str) -> str:
    """Return the absolute path for an interpreter's path or command, or a virtual environment.

    Symbolic links are kept: a virtual environment's interpreter is one.
    """
    path = os.path.expanduser(python)
    if os.sep not in path and (command := shutil.which(path)):
        path = command
    return os.path.abspath(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)


def _describe_callable(function: Callable[..., Any]) -> Json:
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    file = Path(code.co_filename) if code else None
    identity = marshal.dumps(code, 2) + (file.read_bytes() if file and file.is_file() else b"")
    # Closures and objects share their code and may differ in all else, so each has an index.
    functions = _callables.setdefault(source := compute_digest(identity), [])
    if function not in functions:
        functions.append(function)
    return {"function": f"{_CALLABLE_LOCATION}:{functions.index(function)}", "source": source}


def _read_source(location: str) -> bytes:
    """Return b"" for a module that only the agent's interpreter can find."""
    path = location if location.endswith(".py") else _find_module_file(location)
    try:
        return Path(path).read_bytes() if path else b""
    except OSError as error:
        raise InputError(f"{location}: {error.strerror}") from None


def _find_module_file(name: str) -> str | None:
    """Unlike `importlib.util.find_spec`, this does not import the module's parent packages."""
    find_spec = importlib.machinery.PathFinder.find_spec
    package, *submodules = name.split(".")
    importlib.invalidate_caches()
    spec = find_spec(package, [os.getcwd(), *sys.path])
    if spec is None and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # an editable install may have its own finder
    for submodule in submodules:
        spec = spec and find_spec(submodule, list(spec.submodule_search_locations or ()))
    return spec.origin if spec and spec.has_location else None
