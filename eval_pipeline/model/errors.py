"""The errors that a caller can act on."""

from collections.abc import Iterable


class EvalPipelineError(Exception):
    """Base class of errors whose message is sufficient without a traceback."""


class InputError(EvalPipelineError):
    """Invalid files, flags or ids.

    Attributes:
        problems: The distinct validation errors. Each names its location and cause.
    """

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(dict.fromkeys(problems))
        super().__init__("\n".join(self.problems))


class NotLoggedInError(InputError):
    """This machine cannot reach the agent's cluster. It stops a run, but the files are valid."""


class StoreError(EvalPipelineError):
    """The store could not be read or written."""


def format_install_hint(extra: str) -> str:
    """Return instructions for installing the optional dependencies named `extra`."""
    return (
        f"reinstall eval-pipeline with the `{extra}` extra: in its source directory, run "
        f"`uv tool install --python 3.14 '.[{extra}]'`, or `pip install '.[{extra}]'` if you "
        "installed with pip"
    )
