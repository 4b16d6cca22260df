"""`assert:weighted` and `custom:weighted`: the weighted mean of several checks reaches a limit."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeGuard

from msgspec.structs import replace

from eval_pipeline.metrics.registry import Metric, find_metric, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Check, Json, Score, Turn

_RULE_IDS = (
    "assert:contains", "assert:not_contains", "assert:equals", "assert:starts_with", "assert:regex",
    "assert:is_json", "assert:contains_json", "assert:json_schema", "assert:latency", "assert:cost",
)  # fmt: skip
_RUBRIC_ID = "custom:rubric"


def _validate_options(check: Check, turn: Turn | None) -> Iterator[str]:
    minimum, components = check.options.get("min_score"), check.options.get("checks")
    if not (_is_number(minimum) and 0 <= minimum <= 1):
        yield "`min_score` must be a number from 0 to 1"
    if not (isinstance(components, list) and components):
        yield "`checks` must be a list of {metric, options, weight}"
        return
    metric_ids = _RULE_IDS if check.metric.startswith("assert:") else (*_RULE_IDS, _RUBRIC_ID)
    for item in components:
        if not (isinstance(item, dict) and item.keys() == {"metric", "options", "weight"}):
            yield "each of `checks` must have exactly metric, options and weight"
        elif item["metric"] not in metric_ids or not isinstance(item["options"], dict):
            yield f"each of `checks` must be one of {', '.join(metric_ids)}, with its options"
        elif not (_is_number(item["weight"]) and 0 < item["weight"] < float("inf")):
            yield "`weight` must be a number above 0"
        elif item["metric"] == "assert:equals" and "value" not in item["options"]:
            yield "assert:equals in `checks` needs the option `value`"
        else:
            yield from validate_check(_build_check(item), turn, live=True, needs=False)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _build_check(component: Json) -> Check:
    return Check(component["metric"], None, component["options"])


def _get_metric(id: str) -> Metric:
    found = find_metric(id)
    assert found
    return found


def _call_component(sample: Sample, component: Json) -> Any:
    return _get_metric(component["metric"]).function(replace(sample, check=_build_check(component)))


def _combine_scores(sample: Sample, scores: Sequence[Score]) -> Score:
    """Weights are exact decimals, so that 0.1 + 0.7 reaches 0.8."""
    options = sample.check.options
    weights = [Fraction(str(component["weight"])) for component in options["checks"]]
    mean = sum(w for w, score in zip(weights, scores, strict=True) if score.value) / sum(weights)
    is_met = mean >= Fraction(str(options["min_score"]))
    relation = "at least" if is_met else "below"
    summary = f"the weighted score {float(mean):.4g} is {relation} {options['min_score']:g}"
    return Score(int(is_met), "; ".join([summary, *(s.reason for s in scores if not s.value)]))


@metric("assert:weighted", validate=_validate_options)
def score_weighted_rules(sample: Sample) -> Score:
    """Score 1 if the `checks` that pass have at least `min_score` of the total weight."""
    components = sample.check.options["checks"]
    return _combine_scores(sample, [_call_component(sample, item) for item in components])


def list_rule_scores(sample: Sample) -> list[Score]:
    """Return the scores of the components that need no judge, which are part of the cache key."""
    components = sample.check.options["checks"]
    return [_score_rule(sample, item) for item in components if item["metric"] != _RUBRIC_ID]


def _score_rule(sample: Sample, component: Json) -> Score:
    """A limit's reason omits the measured value, which would change the cache key on every run."""
    score: Score = _call_component(sample, component)
    if component["metric"] in ("assert:latency", "assert:cost"):
        return Score(score.value, f"{component['metric']} failed with {component['options']}")
    return score


@metric(
    "custom:weighted",
    judged=True,
    validate=_validate_options,
    version=lambda: f"1:{_get_metric(_RUBRIC_ID).version}",
)
async def score_weighted_checks(sample: Sample) -> Score:
    """Like `assert:weighted`, but `checks` may include rubrics."""
    scores = [
        await _call_component(sample, item)
        if item["metric"] == _RUBRIC_ID
        else _score_rule(sample, item)
        for item in sample.check.options["checks"]
    ]
    return _combine_scores(sample, scores)
