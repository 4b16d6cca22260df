"""`assert:regex`, `assert:starts_with` and `assert:number`."""

import re
from collections.abc import Iterator
from fractions import Fraction

from eval_pipeline.metrics.last_number import find_last_number
from eval_pipeline.metrics.negation import allow_negation, build_score
from eval_pipeline.metrics.options import validate_boolean, validate_text
from eval_pipeline.metrics.patterns import Matcher, find_pattern_error
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Score, Turn
from eval_pipeline.model.matching import starts_with_text

NUMBER_PATTERN = re.compile(
    r"[-+]?([0-9]{1,200}(\.[0-9]{1,200})?|\.[0-9]{1,200})([eE][-+]?[0-9]{1,3})?"
)
MAX_WORD_LENGTH = 80


def _validate_pattern(check: Check, _: Turn | None) -> Iterator[str]:
    if error := find_pattern_error(check.options.get("pattern")):
        yield f"`pattern` {error}"


def _validate_prefix(check: Check, _: Turn | None) -> Iterator[str]:
    yield from validate_text(check, "value")
    yield from validate_boolean(check, "ignore_case")


def _validate_number(check: Check, _: Turn | None) -> Iterator[str]:
    if not NUMBER_PATTERN.fullmatch(str(check.options.get("value"))):
        yield "`value` must be a number such as 18.5"
    tolerance = str(check.options.get("tolerance", 0))
    if not NUMBER_PATTERN.fullmatch(tolerance) or tolerance.startswith("-"):
        yield "`tolerance` must be a number, 0 or more"


@metric("assert:regex", level="either", validate=allow_negation(_validate_pattern))
def score_regex(sample: Sample) -> Score:
    """Score 1 if the reply has a match of `pattern`. Raises MetricError on a timeout."""
    pattern = sample.options["pattern"]
    has_match = Matcher().search_pattern(pattern, sample.response)
    reason = f"the reply has {'a' if has_match else 'no'} match of {pattern}"
    return build_score(sample, has_match, reason)


@metric("assert:starts_with", level="either", validate=allow_negation(_validate_prefix))
def score_starts_with(sample: Sample) -> Score:
    """Score 1 if the reply starts with `value`, as a reader would see it unless `exact`."""
    prefix, ignore_case = sample.options["value"], sample.options.get("ignore_case", False)
    if sample.check.options.get("exact"):
        convert_case = str.lower if ignore_case else str
        text = convert_case(sample.response)
        has_prefix = any(t.startswith(convert_case(prefix)) for t in (text, text.lstrip()))
    else:
        has_prefix = starts_with_text(sample.response, prefix, ignore_case=ignore_case)
    verb = "starts" if has_prefix else "does not start"
    return build_score(sample, has_prefix, f'the reply {verb} with "{prefix}"')


@metric("assert:number", level="either", validate=_validate_number)
def score_number(sample: Sample) -> Score:
    """Score 1 if the reply's last number is within `tolerance` of `value`, in exact arithmetic."""
    expected, tolerance = str(sample.options["value"]), str(sample.options.get("tolerance", 0))
    max_error = Fraction(tolerance)
    target = f"within {tolerance} of {expected}" if max_error else expected
    number = find_last_number(sample.response)
    if number is None:
        return Score(0, f"the reply has no number; expected {expected}")
    if number.value is not None and abs(number.value - Fraction(expected)) <= max_error:
        return Score(1, f"the reply's last number is {target}")
    # Whole words are quoted, since masking would not recognize the digits of a forbidden string.
    text = sample.response
    before = (text[: number.start] + "x").rsplit(maxsplit=1)[-1][:-1]
    after = ("x" + text[number.end :]).split(maxsplit=1)[0][1:]
    word = before + text[number.start : number.end] + after
    location = f', in "{word}",' if len(word) <= MAX_WORD_LENGTH else ""
    return Score(0, f"the reply's last number{location} is not {target}")
