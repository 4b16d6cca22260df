"""A registry of named entries from built-in modules, decorators and entry points."""

import importlib
from collections.abc import Mapping

from eval_pipeline.model.errors import InputError


class Registry[T]:
    """Modules register their entries on import, and are imported on first lookup."""

    def __init__(self, entry_point_group: str, modules: Mapping[str, str]) -> None:
        self.entries: dict[str, T] = {}
        self.modules = modules
        self._group = entry_point_group
        self._plugins_loaded = False

    def find(self, *names: str) -> T | None:
        """Return the entry for the first of `names` that is registered, or None.

        Raises InputError if an entry-point plugin fails to load.
        """
        for name in names:
            if name not in self.entries and name in self.modules:
                importlib.import_module(self.modules[name])
            if name in self.entries:
                return self.entries[name]
        if self._plugins_loaded:
            return None
        from importlib.metadata import entry_points

        for plugin in entry_points(group=self._group):
            try:
                plugin.load()
            except Exception as error:  # third-party code can raise anything
                cause = f"{type(error).__name__}: {error}"
                raise InputError(f"the plugin {plugin.name} ({plugin.value}): {cause}") from error
        self._plugins_loaded = True
        return self.find(*names)
