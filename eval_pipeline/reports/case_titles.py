"""Titles for generated case names that share a prefix, made from the words that differ.

A generated name is the start of a long query and its hash. `titles.js` does the same in the page.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

import msgspec

from eval_pipeline.reports.trial_entry import TrialEntry

PREFIX_LENGTH = 50
MAX_COMPARED_CASES, MAX_COMPARED_LENGTH = 8, 20_000
MAX_OPENING_LENGTH, MAX_EXCERPT_LENGTH, CONTEXT_TOKEN_COUNT = 16, 44, 4

_HASH_SUFFIX = re.compile(r"\.\.\. [0-9a-f]{6}")
_TOKEN = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]{1,30}|.")


class TitleAccumulator:
    """Keeps the masked query of each case with a generated name in `spool`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        self.add_queries((e.report.case.id, e.report.case.turns[0].query) for e in entries)

    def add_queries(self, cases: Iterable[tuple[str, str]]) -> None:
        """Add the id and the masked first query of each of `cases`."""
        queries = {
            case_id[: match.end()]: query[:MAX_COMPARED_LENGTH]
            for case_id, query in cases
            if (match := _HASH_SUFFIX.match(case_id, PREFIX_LENGTH))
        }
        if queries:
            self._spool.write(msgspec.json.encode(queries) + b"\n")

    def build_titles(self, texts: Iterable[str]) -> dict[str, str]:
        """Return a title for each generated name in `texts` whose prefix another case shares."""
        if not self._spool.tell():
            return {}
        names = {
            text[match.start() - PREFIX_LENGTH : match.end()]
            for text in texts
            for match in _HASH_SUFFIX.finditer(text, PREFIX_LENGTH)
        }
        prefixes = {name[:PREFIX_LENGTH] for name in names}
        samples: dict[str, dict[str, set[str]]] = defaultdict(dict)  # keys, by prefix and name
        for name, query in self._iter_queries():
            prefix = name[:PREFIX_LENGTH]
            if prefix in prefixes and len(samples[prefix]) < MAX_COMPARED_CASES:
                samples[prefix][name] = set(_tokenize_query(query)[1])
        return {
            name: f"{title} [{name[-6:]}]"
            for name, query in self._iter_queries()
            if name in names and (title := _build_title(query, samples[name[:PREFIX_LENGTH]]))
        }

    def _iter_queries(self) -> Iterable[tuple[str, str]]:
        self._spool.seek(0)
        for line in self._spool:
            yield from msgspec.json.decode(line, type=dict[str, str]).items()


def is_generated_name(case_id: str) -> bool:
    """Return whether `case_id` is the start of a query followed by its hash."""
    return bool(_HASH_SUFFIX.match(case_id, PREFIX_LENGTH))


def apply_titles(text: str, titles: Mapping[str, str]) -> str:
    """Return `text` with each name in `titles` replaced by its title."""
    parts, end = [], 0
    for match in _HASH_SUFFIX.finditer(text, PREFIX_LENGTH) if titles else ():
        start = match.start() - PREFIX_LENGTH
        if start >= end and (title := titles.get(text[start : match.end()])):
            parts += [text[end:start], title]
            end = match.end()
    return "".join([*parts, text[end:]])


def _tokenize_query(query: str) -> tuple[list[str], list[str]]:
    """Return the tokens of `query`, and as the key of each, its text with the two before it."""
    tokens = _TOKEN.findall(" ".join(query.split()))
    return tokens, ["".join(tokens[max(0, end - 2) : end + 1]) for end in range(len(tokens))]


def _build_title(query: str, samples: Mapping[str, set[str]]) -> str | None:
    """Return the opening of `query` and the parts that some sample lacks, or None if none does."""
    tokens, keys = _tokenize_query(query)
    differs = [any(key not in sample for sample in samples.values()) for key in keys]
    if True not in differs:
        return None
    start = max(0, differs.index(True) - CONTEXT_TOKEN_COUNT)
    parts = [
        tokens[index] if any(differs[max(0, index - 2) : index + CONTEXT_TOKEN_COUNT + 1]) else "\0"
        for index in range(start, len(tokens))
    ]
    excerpt = re.sub(" ?\0+ ?", " ... ", "".join(parts).rstrip("\0")).strip()
    if len(excerpt) > MAX_EXCERPT_LENGTH:
        excerpt = f"{excerpt[: MAX_EXCERPT_LENGTH - 3]}..."
    return f"{''.join(tokens)[:MAX_OPENING_LENGTH].rstrip()}... {excerpt}"
