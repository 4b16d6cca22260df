"""The interface shared by the SQL, Langfuse and MLflow export back ends."""

import importlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from eval_pipeline.exports.rows import Conversation, Run
from eval_pipeline.exports.spool import SpooledRun
from eval_pipeline.model import EvalPipelineError, Json, Suite
from eval_pipeline.model.errors import format_install_hint
from eval_pipeline.runtime import clock
from eval_pipeline.transport.secrets import reveal

REQUEST_TIMEOUT_SECONDS = 20
_MODULES = dict.fromkeys(("sqlite", "postgres", "mysql"), "sql")


class Backend:
    """An export destination. Methods must be idempotent: the worker retries any that raises."""

    def __init__(self, entry: Json, suite: Suite) -> None:
        self.entry, self.suite = entry, suite
        self.last_active_at = clock.get_time()

    def write(self, run: Run, conversations: Sequence[Conversation]) -> None:
        """Write finished `conversations`, replacing rows previously written for them."""

    def finalize_run(self, run: Run, conversations: SpooledRun, is_complete: bool) -> None:
        """Finalize `run` after its last write. `is_complete` is false if it stopped early."""

    def close(self) -> None:
        pass

    def iter_batches[T](self, items: Iterable[T], size: int) -> Iterator[list[T]]:
        """Yield lists of `size` items, updating `last_active_at` after each is processed."""
        for batch in itertools.batched(items, size, strict=False):
            yield list(batch)
            self.last_active_at = clock.get_time()

    def iter_conversations(self, run: SpooledRun) -> Iterator[Conversation]:
        """Iterate over `run`. Reading counts as activity, so a long pass causes no timeout."""
        for conversation in run:
            self.last_active_at = clock.get_time()
            yield conversation

    def format_run_name(self, run: Run) -> str:
        """Return the data file's path, plus the agent and repeat if the suite has several."""
        suite = self.suite
        agent = f" {run.agent}" if len(suite.agents) > 1 else ""
        repeat = f" #{run.repeat}" if suite.repeats > 1 else ""
        return f"{suite.outputs.get('data_file') or suite.name}{agent}{repeat}"


def open_backend(entry: Json, suite: Suite) -> Backend:
    """Create the back end for the storage `entry`.

    Raises:
        EvalPipelineError: The back end's optional dependency is not installed.
    """
    backend_type = entry["type"]
    try:
        module = importlib.import_module(
            f"{__package__}.{_MODULES.get(backend_type, backend_type)}"
        )
    except ModuleNotFoundError as error:
        hint = format_install_hint(backend_type)
        raise EvalPipelineError(f"{error.name} is not installed; {hint}") from None
    backend: Backend = module.BACKEND(reveal(entry), suite)
    return backend


def is_database(entry: Json) -> bool:
    return entry["type"] in _MODULES


def describe_backend(entry: Json) -> str:
    """Return a label for messages. Values with secrets are mappings here, and are omitted."""
    keys = "output_dir", "host", "tracking_uri", "database", "table_name"
    return " ".join([entry["type"], *(entry[k] for k in keys if isinstance(entry.get(k), str))])
