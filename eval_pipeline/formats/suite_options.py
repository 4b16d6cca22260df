"""Applies the format-independent options of `Inputs` to a loaded suite."""

from typing import Any

from msgspec.structs import replace

from eval_pipeline.agents import loading
from eval_pipeline.formats.check_flags import read_check_flags
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.option_validation import (
    validate_options,
)
from eval_pipeline.formats.requirements import parse_tag_thresholds
from eval_pipeline.formats.simulation_options import apply_simulation_options
from eval_pipeline.formats.validation import (
    MAX_CASES,
    parse_amount,
)
from eval_pipeline.model import Agent, InputError, Suite
from eval_pipeline.store.backends import is_directory_reference, open_object_store


def apply_options(suite: Suite, inputs: Inputs) -> Suite:
    """Return `suite` with the format-independent options of `inputs` applied.

    Raises:
        InputError: An option is invalid, or the trial count exceeds MAX_CASES.
    """
    validate_options(inputs)
    suite = read_check_flags(inputs).apply_to_suite(suite)
    controls = replace(
        suite.controls,
        **_drop_none_values(
            concurrency=inputs.concurrency,
            max_cost=None if inputs.max_cost is None else parse_amount(inputs.max_cost),
            seed=inputs.seed,
            workers=inputs.workers,
            shards=inputs.shards,
            stop_early=inputs.stop_early or None,
            reuse_judgements=False if inputs.cache_warmup else None,
        ),
    )
    suite = suite.replace_settings(
        controls=controls,
        agents=tuple(
            _apply_interpreter(_apply_timeout(agent, inputs.timeout), inputs.agent_python)
            for agent in suite.agents
        ),
        **_drop_none_values(
            name=inputs.name,
            threshold=None if inputs.pass_threshold is None else str(inputs.pass_threshold),
            schedule=inputs.schedule,
            repeats=inputs.repeat,
            margin=inputs.margin,
            max_regressions=inputs.max_regressions,
        ),
        tag_thresholds=suite.tag_thresholds | parse_tag_thresholds(inputs.tag_threshold),
        **(_parse_baseline(inputs.baseline) if inputs.baseline else {}),
    )
    suite = apply_simulation_options(suite, inputs)
    if len(suite.cases) * len(suite.agents) * suite.repeats > MAX_CASES:
        raise InputError(
            f"{suite.name}: cases x agents x repeats is over the limit of {MAX_CASES:,}"
        )
    return suite


def _parse_baseline(reference: str) -> dict[str, str | None]:
    """Return the suite's fields for `--baseline`. A directory becomes an absolute location."""
    is_directory = is_directory_reference(reference)
    directory = open_object_store(reference).locate("").rstrip("/") if is_directory else None
    return {"baseline": directory or reference, "baseline_directory": directory}


def _apply_timeout(agent: Agent, timeout: float | None) -> Agent:
    if not timeout or not agent.endpoint:
        return agent
    variants = {case: _apply_timeout(variant, timeout) for case, variant in agent.variants.items()}
    return replace(agent, endpoint=replace(agent.endpoint, timeout=timeout), variants=variants)


def is_worker_agent(agent: Agent) -> bool:
    """Whether `agent` is a function that runs in a worker process."""
    return agent.driver == "function" and not loading.is_callable(agent.settings)


def _apply_interpreter(agent: Agent, python: str | None) -> Agent:
    if not (python and is_worker_agent(agent)):
        return agent
    variants = {id: _apply_interpreter(variant, python) for id, variant in agent.variants.items()}
    settings = agent.settings | {"python": loading.resolve_interpreter(python)}
    return replace(agent, settings=settings, variants=variants)


def _drop_none_values(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
