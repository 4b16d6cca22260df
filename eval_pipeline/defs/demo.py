"""The bundled demo suites, which are used if no project file is found."""

import atexit
import contextlib
import functools
import tempfile
from pathlib import Path

from eval_pipeline.demo import serve_demo
from eval_pipeline.formats.project import ProjectEntry, build_project_entry


@functools.cache
def load_demo_entries() -> list[ProjectEntry]:
    """Return the demo's entries, and serve its agent and judges until this process exits."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eval-pipeline-demo-")))
    return list(map(build_project_entry, stack.enter_context(serve_demo(directory))))
