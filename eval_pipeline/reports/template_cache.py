"""A cache of compiled templates, which spares each run the compilation."""

import contextlib
import pickle

import jinja2

from eval_pipeline.runtime.version import VERSION


class TemplateCache(jinja2.FileSystemBytecodeCache):
    """Jinja's cache in the user's private temporary directory. An I/O error is a cache miss."""

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):
            super().dump_bytecode(bucket)


def open_template_cache() -> TemplateCache | None:
    """Return the cache, or None if its directory cannot be created or belongs to another user."""
    with contextlib.suppress(OSError, RuntimeError):
        # Jinja's key has the template's source, but not the compiler's version or options.
        return TemplateCache(pattern=f"eval-pipeline-{VERSION}-{jinja2.__version__}-%s")
    return None
