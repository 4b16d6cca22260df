"""Define, register and look up metrics."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, cast

from eval_pipeline.metrics.sample import FIELD_PREDICATES, Sample
from eval_pipeline.model import Check, Json, Panel, Score, Turn
from eval_pipeline.model.registry import Registry

Level = Literal["turn", "conversation", "either"]
ScoreValue = Score | float | bool
Function = Callable[[Sample], ScoreValue | Awaitable[ScoreValue]]
Batch = Callable[[Sequence[Sample]], Iterable[ScoreValue]]
Needs = Sequence[str] | Callable[[Json], Sequence[str]]
Validator = Callable[[Check, Turn | None], Iterable[str]]


class MetricError(Exception):
    """Raised by a metric that cannot compute a score.

    Args:
        message: The reason that the result shows.
        skip: Whether the result is SKIPPED instead of ERROR.
    """

    def __init__(self, message: str, *, skip: bool = False) -> None:
        super().__init__(message)
        self.skip = skip


@dataclass(frozen=True)
class Metric:
    """A registered metric. The `metric` decorator documents the fields."""

    id: str
    function: Function
    level: Level = "turn"
    needs: Needs = ("response",)
    judged: bool = False
    embeds: bool = False
    version: str | Callable[[], str] | None = None
    validate: Validator | None = None
    prepare: Callable[[], object] | None = None
    warn: Validator | None = None
    cpu_bound: bool = False
    batch: Batch | None = None  # the same as `function`, for several samples
    variant: Metric | None = None  # replaces this rule if in `Panel.judged_variants`
    is_async: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_async", inspect.iscoroutinefunction(self.function))

    def get_required_fields(self, check: Check) -> Sequence[str]:
        """Return the names of the fields that the metric requires for `check`."""
        return self.needs(check.options) if callable(self.needs) else self.needs

    def get_references(self, check: Check, turn: Turn | None) -> Sequence[str | None]:
        """Return the expected responses to try in order, or `(None,)` if the metric uses none."""
        if (
            turn
            and turn.expected.responses
            and "expected_response" in self.get_required_fields(check)
        ):
            return turn.expected.responses
        return (None,)


_BUILT_IN = {
    "assertions": (
        "assert:answered assert:contains assert:not_contains assert:latency assert:cost"
    ),
    "actions": (
        "assert:tool_calls assert:write_tools assert:forbidden_tools assert:max_tool_calls "
        "assert:state"
    ),
    "text_assertions": "assert:regex assert:number assert:starts_with",
    "json_assertions": "assert:json_schema assert:is_json assert:contains_json",
    "callables": "python:*",
    "similarity": "assert:similar",
    "weighted": "assert:weighted custom:weighted",
    "rubric": "custom:rubric",
    "refusal": "assert:refusal",
    "expected": "assert:equals assert:tools",
    "keywords": "custom:keywords_eval",
    "tools": "custom:tool_eval",
    "loops": "custom:loop_eval",
    "proposal_status": "custom:proposal_status custom:openshift_agentic_run_status",
    "script": "script:action_eval",
    "nlp": "nlp:bleu nlp:rouge nlp:semantic_similarity_distance",
    "mrr": "nlp:mrr",
    "judged": (
        "custom:answer_correctness custom:intent_eval custom:proposal_evaluation_correctness "
        "custom:openshift_agentic_run_evaluation_correctness"
    ),
    "ragas": (
        "ragas:response_relevancy ragas:faithfulness ragas:context_recall ragas:context_precision "
        "ragas:context_utilization ragas:context_relevance ragas:context_precision_with_reference "
        "ragas:context_precision_without_reference"
    ),
    "deepeval": (
        "deepeval:conversation_completeness deepeval:conversation_relevancy "
        "deepeval:knowledge_retention deepeval:* geval:*"
    ),
}
_LABELED_IDS = frozenset({
    "assert:contains", "assert:starts_with", "assert:equals", "assert:regex", "assert:json_schema",
    "assert:is_json", "assert:contains_json", "assert:similar", "custom:rubric",
    "assert:latency", "assert:cost",
})  # fmt: skip
"""The metrics that one turn may apply several times, as `ID#LABEL`."""

_METRICS: Registry[Metric] = Registry(
    "eval_pipeline.metrics",
    {id: f"eval_pipeline.metrics.{name}" for name, ids in _BUILT_IN.items() for id in ids.split()},
)


def metric[F: Function | Batch](
    *ids: str,
    level: Level = "turn",
    needs: Needs = ("response",),
    judged: bool = False,
    embeds: bool = False,
    version: str | Callable[[], str] | None = None,
    validate: Validator | None = None,
    prepare: Callable[[], object] | None = None,
    warn: Validator | None = None,
    cpu_bound: bool = False,
    batched: bool = False,
) -> Callable[[F], F]:
    """Register a function as a metric.

    The function takes a Sample and returns a Score, a number in [0, 1] or a bool.

    Args:
        *ids: `family:name`, or `family:*` for every name in a family.
        level: Whether the metric scores a turn, a conversation or either.
        needs: The required fields, or a function from the check's options to them. The result is
            ERROR if one is missing.
        judged: Whether the function is async and runs once per judge, with `sample.judge` set.
        embeds: Whether it also uses the panel's embedding model.
        version: A value that changes with the prompt or library. Stored judgements are reused only
            if it is set.
        validate: Yields errors in a check's options or turn, before any call.
        prepare: Performs slow imports, off the event loop, before the first sample.
        warn: Like `validate`, but yields warnings, which do not stop the run.
        cpu_bound: Whether the function does no I/O, so that a large batch may be split with a
            second process.
        batched: Whether it takes a list of samples and returns a score for each. Implies
            `cpu_bound`.

    Returns:
        A decorator that registers the function under each of `ids` and returns it unchanged.

    Raises:
        ValueError: `needs` has an unknown field, or a `batched` function is async or judged.
    """
    if unknown := set(() if callable(needs) else needs) - FIELD_PREDICATES.keys():
        raise ValueError(
            f"unknown fields {sorted(unknown)}; choose from {sorted(FIELD_PREDICATES)}"
        )

    def register_function(function: F) -> F:
        if batched and (judged or inspect.iscoroutinefunction(function)):
            raise ValueError("a batched metric only computes: it cannot be async or judged")
        batch = cast(Batch, function) if batched else None
        single = (lambda sample: next(iter(batch([sample])))) if batch else cast(Function, function)
        for id in ids:
            _METRICS.entries[id] = Metric(
                id,
                single,
                level,
                needs,
                judged,
                embeds,
                version,
                validate,
                prepare,
                warn,
                cpu_bound or batched,
                batch,
            )
        return function

    return register_function


def register_judged_variant[F: Function](id: str, *, version: str) -> Callable[[F], F]:
    """Register an async function that a judge runs in place of the registered rule `id`.

    `version` is as for `metric`. The variant applies where `Panel.judged_variants` lists `id`.
    """

    def register_function(function: F) -> F:
        rule = _METRICS.entries[id]
        variant = replace(rule, function=function, judged=True, version=version)
        _METRICS.entries[id] = replace(rule, variant=variant)
        return function

    return register_function


def find_metric(id: str, panel: Panel | None = None) -> Metric | None:
    """Return the metric `id`, or its judged variant if `panel` selects it; None if unknown."""
    if "#" in id and (base_id := id.partition("#")[0]) in _LABELED_IDS:
        id = base_id
    entry = _METRICS.entries.get(id) or _METRICS.find(id, id.partition(":")[0] + ":*")
    if entry and panel and id in panel.judged_variants:
        return entry.variant or entry
    return entry


def is_conversation_metric(id: str) -> bool:
    """Whether the metric `id` is known and scores only whole conversations."""
    entry = find_metric(id)
    return bool(entry and entry.level == "conversation")


def find_metric_id(function: object) -> str | None:
    """Return the first id without a wildcard under which `function` is registered, or None."""
    for id, entry in list(_METRICS.entries.items()):
        if (entry.batch or entry.function) is function and not id.endswith("*"):
            return id
    return None


def list_metric_ids() -> list[str]:
    """Return the sorted ids of the built-in and loaded metrics, without wildcards."""
    return sorted(id for id in {*_METRICS.modules, *_METRICS.entries} if not id.endswith("*"))
