"""`custom:proposal_status`: assertions on the final status of an AgenticRun.

Each `_check_*` function yields a message per failed assertion. The first is the score's reason.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain

from eval_pipeline.metrics.proposal_schema import parse_duration_seconds, validate_assertions
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Json, Score, Turn
from eval_pipeline.model.proposal import (
    RETRYING,
    get_current_result,
    get_mapping,
    get_mappings,
    get_result_phase,
    get_run_phase,
    index_by_type,
    is_true,
)


def _validate_expected_status(_: Check, turn: Turn | None) -> Iterator[str]:
    if turn and turn.expected.proposal_status:
        yield from validate_assertions(turn.expected.proposal_status)


@metric(
    "custom:proposal_status",
    "custom:openshift_agentic_run_status",
    needs=("expected_proposal_status",),
    validate=_validate_expected_status,
)
def score_proposal_status(sample: Sample) -> Score:
    expected = sample.turn.expected.proposal_status or {}
    status = get_mapping(sample.reply.details, "proposal_status")
    results = get_mapping(sample.reply.details, "proposal_results")
    if not status:
        return Score(0, "the run has no status")
    phase = get_run_phase(status, sample.turn.proposal_spec)
    failures = chain(
        _check_phase(expected, phase),
        _check_duration(expected.get("max_duration"), status),
        _check_attempts(expected.get("max_attempts"), status),
        _check_analysis(expected.get("analysis"), results),
        _check_execution(expected.get("execution"), results),
        _check_conditions(expected.get("conditions", []), status),
        _check_verification(expected.get("verification"), status),
    )
    if failure := next(failures, None):
        return Score(0, failure)
    return Score(1, f"the phase is {phase}, and every assertion holds")


def _check_phase(expected: Json, phase: str) -> Iterator[str]:
    if expected.get("phase", phase) != phase:
        yield f"the phase is {phase}, not {expected['phase']}"
    if phase not in expected.get("phase_in", [phase]):
        yield f"the phase is {phase}, not one of {', '.join(map(str, expected['phase_in']))}"


def _check_duration(limit: str | None, status: Json) -> Iterator[str]:
    if limit is None:
        return
    timestamps = (
        condition.get("lastTransitionTime") for condition in get_mappings(status, "conditions")
    )
    parsed_times = [datetime.fromisoformat(str(timestamp)) for timestamp in timestamps if timestamp]
    times = [time if time.tzinfo else time.replace(tzinfo=UTC) for time in parsed_times]
    if not times:
        yield "no condition has a time, so the run's duration is unknown"
    elif (elapsed := (max(times) - min(times)).total_seconds()) > parse_duration_seconds(limit):
        yield f"the run took {elapsed:g} s, over {limit}"


def _check_attempts(limit: int | None, status: Json) -> Iterator[str]:
    if limit is None:
        return
    if (attempts := status.get("attempts")) is None:
        conditions = get_mappings(status, "conditions")
        attempts = 1 + sum(condition.get("reason") == RETRYING for condition in conditions)
    if int(attempts) > limit:
        yield f"the run made {attempts} attempts, over {limit}"


def _check_analysis(expected: Json | None, results: Json) -> Iterator[str]:
    if expected is None:
        return
    if not results:
        yield "the run has no results"
    options = get_mappings(get_current_result(get_mappings(results, "analysis")), "options")
    expected_options = expected.get("options", [])
    if len(options) < (min_options := expected.get("min_options", 0)):
        yield f"the analysis has {len(options)} options, fewer than {min_options}"
    for index, (assertions, option) in enumerate(zip(expected_options, options, strict=False)):
        yield from (f"option {index}: {failure}" for failure in _check_option(assertions, option))
    if len(options) < len(expected_options):
        yield f"the analysis has no option {len(options)}"


def _check_option(expected: Json, option: Json) -> Iterator[str]:
    diagnosis, plan = get_mapping(option, "diagnosis"), get_mapping(option, "remediationPlan")
    for name, value in (("risk", plan.get("risk")), ("confidence", diagnosis.get("confidence"))):
        allowed = expected.get(f"{name}_in")
        if allowed is not None and _to_lowercase(value) not in map(_to_lowercase, allowed):
            yield f"the {name} is {value or 'missing'}, not one of {', '.join(map(str, allowed))}"
    for text in expected.get("diagnosis_contains", []):
        if _to_lowercase(text) not in _to_lowercase(diagnosis.get("summary")):
            yield f'the diagnosis lacks "{text}"'
    components = index_by_type(option, "components")
    for expected_component in expected.get("components", []):
        failures = _check_component(
            expected_component, components.get(str(expected_component["type"]))
        )
        yield from (f"component {expected_component['type']} {failure}" for failure in failures)


def _check_component(expected: Json, component: Json | None) -> Iterator[str]:
    if expected.get("absent"):
        if component is not None:
            yield "should be absent"
        return
    if component is None:
        yield "is missing"
        return
    for key, value in expected.get("match", {}).items():
        if component.get(key) != value:
            yield f"has {key} {component.get(key)!r}, not {value!r}"
    for key, text in expected.get("match_contains", {}).items():
        if key not in component or _to_lowercase(text) not in _to_lowercase(component[key]):
            yield f'lacks "{text}" in {key}'
    yield from (
        f"has no {key}" for key in expected.get("required", []) if str(key) not in component
    )


def _check_execution(expected: Json | None, results: Json) -> Iterator[str]:
    if expected is None:
        return
    executions = get_mappings(results, "execution")
    phase = get_result_phase(get_current_result(executions))
    if not executions:
        yield "the run has no execution result"
    elif expected.get("phase", phase) != phase:
        yield f"the execution's phase is {phase}, not {expected['phase']}"


def _check_conditions(expected: list[Json], status: Json) -> Iterator[str]:
    conditions = index_by_type(status)
    for expected_condition in expected:
        condition_type = str(expected_condition["type"])
        if condition_type not in conditions:
            yield f"the run has no {condition_type} condition"
            continue
        for key in ("status", "reason"):
            if key in expected_condition and str(expected_condition[key]) != str(
                actual := conditions[condition_type].get(key)
            ):
                yield f"the {key} of {condition_type} is {actual}, not {expected_condition[key]}"


def _check_verification(expected: Json | None, status: Json) -> Iterator[str]:
    if expected is None:
        return
    if (verified := index_by_type(status).get("Verified")) is None:
        yield "the run has no Verified condition"
    elif expected.get("passed", passed := is_true(verified)) != passed:
        yield "verification passed, and should not have" if passed else "verification did not pass"
    elif _to_lowercase(text := expected.get("summary_contains")) not in _to_lowercase(
        verified.get("message")
    ):
        yield f'the verification\'s summary lacks "{text}"'


def _to_lowercase(value: object) -> str:
    return "" if value is None else str(value).lower()
