"""The versions of the project files that an evaluation's function agents have loaded."""

from collections.abc import Callable, Mapping

from eval_pipeline.transport.errors import Stopped

MUTABLE = "mutable"  # replaces the digest of a data file whose content is not compared


class SourceVersions:
    """Detects a module that is loaded in two versions, as when a worker restarts after an edit.

    Attributes:
        digests: The first digest of each module and data file, by path, or MUTABLE.
        save_digests: Called with the entries that are added to `digests`.
    """

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self.save_digests: Callable[[dict[str, str]], None] = lambda digests: None
        self._changed_path: str | None = None

    def record_digests(self, digests: Mapping[str, str]) -> None:
        """Note that modules with these `digests`, by path, were loaded."""
        if added := {path: digest for path, digest in digests.items() if path not in self.digests}:
            self.digests |= added
            self.save_digests(added)
        for path, digest in digests.items():
            if self.digests[path] != digest:
                self._changed_path = path

    def record_data_files(self, digests: Mapping[str, str | None]) -> None:
        """Note that data files were opened. A digest of None excludes its file permanently.

        A changed data file does not stop the evaluation, since another program may maintain it.
        """
        for path, digest in digests.items():
            if path not in self.digests or (digest is None and self.digests[path] != MUTABLE):
                self.digests[path] = digest or MUTABLE
                self.save_digests({path: self.digests[path]})

    def require_single_version(self) -> None:
        """Raise Stopped if any module has been loaded in two versions."""
        if self._changed_path:
            raise Stopped(f"{self._changed_path} changed during the evaluation")
