"""The option `negate`, which inverts a check that scores 1 or 0."""

from collections.abc import Iterator

from eval_pipeline.metrics.options import validate_boolean
from eval_pipeline.metrics.registry import Validator
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Score, Turn


def allow_negation(validate: Validator | None = None) -> Validator:
    """Return a validator of `negate` and `exact`, and of the options that `validate` checks."""

    def validate_options(check: Check, turn: Turn | None) -> Iterator[str]:
        yield from validate_boolean(check, "negate")
        yield from validate_boolean(check, "exact")
        yield from validate(check, turn) if validate else ()

    return validate_options


def build_score(sample: Sample, is_met: bool, reason: str) -> Score:
    """Return 1 if the condition `is_met`, or with `negate` if it is not.

    `reason` states what was found. A metric that cannot decide raises MetricError before this
    call, so negation never turns an error into a pass.
    """
    if not sample.check.options.get("negate"):
        return Score(int(is_met), reason)
    return Score(0, f"{reason}, which the check forbids") if is_met else Score(1, reason)
