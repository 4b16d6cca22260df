"""Progress output: a bar on a terminal, otherwise a periodic line."""

import contextlib
import sys
import time
from collections.abc import Iterator

from eval_pipeline.engine.stage_context import ProgressCallback
from eval_pipeline.model.text import sanitize_line

SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def show_progress(suite: str) -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield _make_line_reporter(sanitize_line(suite))
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(sanitize_line(suite), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _make_line_reporter(suite: str) -> ProgressCallback:
    last_print_time = time.monotonic()

    def report_progress(done: int, total: int) -> None:
        nonlocal last_print_time
        if time.monotonic() - last_print_time >= SECONDS_BETWEEN_LINES:
            last_print_time = time.monotonic()
            print(f"{suite}: {done} of {total} tries", file=sys.stderr)

    return report_progress
