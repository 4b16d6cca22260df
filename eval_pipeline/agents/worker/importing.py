"""Importing the agent's function in a worker, and recording the sources that it loads."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .calling import LoadError
from .sources import compute_digest, compute_file_digest, is_project_file

SourceCallback = Callable[[dict[str, str]], None]


def watch_imports(report_sources: SourceCallback) -> None:
    """Compile project modules from source, and pass each one's digest to `report_sources`.

    Cached bytecode is not used: it survives an edit that keeps the size within the same second.
    """
    loader_class = importlib.machinery.SourceFileLoader
    get_cached_code = loader_class.get_code

    def get_code(loader: Any, fullname: str) -> Any:
        path = loader.get_filename(fullname)
        if not is_project_file(path):
            return get_cached_code(loader, fullname)
        source = loader.get_data(path)
        report_sources({os.path.abspath(path): compute_digest(source)})
        return loader.source_to_code(source, path)

    loader_class.get_code = get_code  # type: ignore[method-assign,assignment]


def import_function(reference: str, report_sources: SourceCallback) -> Callable[..., Any]:
    """Import `FILE.py:FUNCTION` or `MODULE:FUNCTION`, and report the digest of its file.

    Raises:
        LoadError: The import fails, or the name is not a callable.
    """
    location, _, name = reference.rpartition(":")
    load_module = _execute_file if location.endswith(".py") else _import_module
    try:
        module = load_module(location, report_sources)
    except LoadError:
        raise
    except BaseException as error:
        hint = ""
        if isinstance(error, ImportError):
            hint = f" (in {sys.executable}; choose the interpreter with --agent-python)"
        raise LoadError(
            f"importing {location} raised {type(error).__name__}: {error}{hint}"
        ) from None
    try:
        function: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        hint = f"its functions are {', '.join(names)}" if names else "it defines none"
        raise LoadError(f"{location} has no function {name!r}; {hint}") from None
    if not callable(function):
        raise LoadError(f"{reference} is a {type(function).__name__}, not a function")
    return function  # type: ignore[no-any-return]


def _import_module(name: str, report_sources: SourceCallback) -> types.ModuleType:
    sys.path.insert(0, os.getcwd())
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):
        raise LoadError(f"{name}: no such module in {sys.executable}")
    if spec.has_location and (digest := compute_file_digest(spec.origin)):
        report_sources({spec.origin: digest})
    return importlib.import_module(name)


def _execute_file(path: str, report_sources: SourceCallback) -> types.ModuleType:
    for loaded in list(sys.modules.values()):  # a state function shares the agent's modules
        if type(loaded) is types.ModuleType and vars(loaded).get("__file__") == path:
            return loaded
    sys.path.insert(0, os.path.dirname(path))
    source, name = Path(path).read_bytes(), Path(path).stem
    report_sources({path: (digest := compute_digest(source))})
    module = types.ModuleType(f"{name}_{digest}" if name in sys.modules else name)
    module.__file__ = sys.argv[0] = path
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module
