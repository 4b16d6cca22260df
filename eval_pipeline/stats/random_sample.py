"""The random sample of an evaluation's trials that a person labels.

The sample of size n is the first n trials of each agent, in an order that the evaluation's id
fixes. So a set of labels can be verified to cover the sample, whatever its file claims.
"""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from eval_pipeline.model import Result
from eval_pipeline.model.evaluation import get_original_id

MIN_SAMPLE_SIZE = 30


def depends_on_judge(results: Sequence[Result]) -> bool:
    """Return whether a trial has a judged result, and all its other `results` passed."""
    return any(r.judgements for r in results) and all(
        r.judgements or r.status == "PASS" for r in results
    )


class RandomSample[T]:
    """Keeps a value for each of the first `size` eligible trials of each agent.

    Only a case's first try is eligible, because the tries of one case are not independent.
    """

    def __init__(self, evaluation_id: str, size: int) -> None:
        self._seed, self._size = get_original_id(evaluation_id), size
        self._entries: dict[str, list[tuple[bytes, T]]] = defaultdict(list)

    def add_trial(self, results: Sequence[Result], value: T) -> None:
        """Offer the trial that has `results`. `value` is kept while it is in the sample."""
        agent, repeat, case_id = results[0].trial
        if repeat == 1 and depends_on_judge(results):
            key = hashlib.sha256(f"{self._seed}:{case_id}".encode()).digest()
            entries = self._entries[agent]
            if len(entries) < self._size or key < entries[-1][0]:
                bisect.insort(entries, (key, value), key=lambda entry: entry[0])
                del entries[self._size :]

    def iter_agents(self) -> Iterator[tuple[str, list[T]]]:
        """Yield each agent that has an eligible trial, with its values in the sample's order."""
        for agent, entries in self._entries.items():
            yield agent, [value for _, value in entries]
