"""Executing plugin files and modules, which register metrics and drivers."""

import importlib
import os
import runpy

from eval_pipeline.model import InputError

_loaded_plugins: dict[str, None] = {}  # in the order of their latest execution


def load_plugin(plugin: str) -> None:
    """Execute a `.py` file or import a module. Raises InputError if it fails."""
    is_file = plugin.endswith(".py")
    try:
        runpy.run_path(plugin) if is_file else importlib.import_module(plugin)
    except (Exception, SystemExit) as error:  # a plugin can raise anything
        raise InputError(f"--plugin {plugin}: {type(error).__name__}: {error}") from error
    location = os.path.abspath(plugin) if is_file else plugin
    _loaded_plugins.pop(location, None)
    _loaded_plugins[location] = None


def list_loaded_plugins() -> list[str]:
    """Return the plugins that this process has loaded, except files that no longer exist."""
    return [name for name in _loaded_plugins if not name.endswith(".py") or os.path.exists(name)]
