"""The modules and data files that an evaluation's function agents loaded, stored with it.

They are not part of the suite's fingerprint, because a call can load more of them.
"""

import contextlib
from collections.abc import Iterator

from eval_pipeline.agents.worker.sources import compute_file_digest
from eval_pipeline.store import Record
from eval_pipeline.store.journal import Journal
from eval_pipeline.store.revisions import iter_revisions
from eval_pipeline.transport.sources import MUTABLE, SourceVersions


@contextlib.contextmanager
def track_sources(record: Record, sources: SourceVersions) -> Iterator[None]:
    """Load the digests of `record` into `sources`, and store those that are added to it."""
    if not _has_function_agent(record):
        yield
        return
    journal = _open_journal(record)
    sources.digests, sources.save_digests = _read_digests(record), journal.append
    with journal.flush_in_background():
        yield


def find_changed_sources(record: Record) -> list[str]:
    """Return the paths of files that were edited or removed since `record` first loaded them."""
    digests = _read_digests(record) if _has_function_agent(record) else {}
    mixed_paths = find_mixed_sources(record)
    return sorted(
        path
        for path, digest in digests.items()
        if digest != MUTABLE and (path in mixed_paths or compute_file_digest(path) != digest)
    )


def find_mixed_sources(record: Record) -> list[str]:
    """Return the paths of modules that the shards of `record` loaded in different versions."""
    versions: dict[str, set[str]] = {}
    for revision in iter_revisions(record) if _has_function_agent(record) else ():
        for row in _open_journal(revision).read():
            for path, digest in row.items():
                if digest != MUTABLE:
                    versions.setdefault(path, set()).add(digest)
    # Another program may maintain a data file, so only modules count.
    return sorted(p for p, digests in versions.items() if p.endswith(".py") and len(digests) > 1)


def _has_function_agent(record: Record) -> bool:
    return any(agent.driver == "function" for agent in record.suite.agents)


def _open_journal(record: Record) -> Journal:
    return Journal(record.files, f"{record.prefix}/sources", dict[str, str])


def _read_digests(record: Record) -> dict[str, str]:
    """A revision keeps the replies, and therefore the digests, of those that it derives from."""
    digests: dict[str, str] = {}
    for revision in iter_revisions(record):
        for row in _open_journal(revision).read():
            digests |= {path: row[path] for path in row if digests.get(path) != MUTABLE}
    return digests
