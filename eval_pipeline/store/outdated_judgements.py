"""Invalidates stored scores that an earlier release computed under different scoring rules."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from eval_pipeline.model import Failure, Judgement, Score, Transcript

# The rules that changed with scoring version 1. They are free to compute again.
_CHANGED_METRICS = frozenset(
    {
        "assert:contains",
        "assert:equals",
        "assert:not_contains",
        "assert:refusal",
        "assert:tools",
        "custom:keywords_eval",
        "custom:tool_eval",
        "nlp:bleu",
    }
)
_OUTDATED = Failure("Outdated", "an earlier release computed this score under different rules")


def invalidate_outdated(rows: Iterable[Transcript | Judgement]) -> Iterator[Transcript | Judgement]:
    """Yield `rows`, with each outdated score replaced by a failure so that it is computed again.

    A score of scoring version 0 is outdated if its metric has changed, or if it was computed on
    text that included reasoning. An incomplete transcript keeps its scores below 1, because a
    resume would otherwise give the agent a second attempt at a case that it failed.
    """
    rows = list(rows)  # a turn's judgement can precede its transcript
    transcripts = {row.id: row for row in rows if isinstance(row, Transcript)}
    for row in rows:
        if isinstance(row, Judgement) and _is_outdated(row, transcripts.get(row.transcript)):
            yield replace(row, outcome=_OUTDATED)
        else:
            yield row


def _is_outdated(judgement: Judgement, transcript: Transcript | None) -> bool:
    if judgement.scoring_version or not (transcript and isinstance(judgement.outcome, Score)):
        return False
    if not transcript.complete and judgement.outcome.value < 1:
        return False
    return judgement.metric in _CHANGED_METRICS or any(r.raw_text for r in transcript.replies)
