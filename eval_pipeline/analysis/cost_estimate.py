"""Estimates of a suite's call count and cost, for `validate`."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import msgspec

from eval_pipeline.analysis.cost_bounds import (
    BOUNDED_DRIVERS,
    count_bytes,
    get_reply_limit,
)
from eval_pipeline.analysis.regressions import list_confirmable_agents
from eval_pipeline.analysis.simulation_cost import (
    TYPICAL_MESSAGE_BYTES,
    expand_simulation,
    iter_agent_bounds,
    iter_simulator_usage,
)
from eval_pipeline.metrics import Metric, find_metric
from eval_pipeline.model import Agent, Case, Check, Frozen, Json, Judge, Suite, Usage
from eval_pipeline.model.statistics import LAST_PASSED
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.reports.formatting import format_usd
from eval_pipeline.stats.confirmation import CONFIRMATION_TRIAL_COUNT
from eval_pipeline.stats.formatting import format_count
from eval_pipeline.transport.model_families import is_reasoning_model
from eval_pipeline.transport.prices import Prices

BYTES_PER_TOKEN = 4
TYPICAL_REPLY_TOKENS = 250
TYPICAL_JUDGEMENT_TOKENS = 150
TYPICAL_REASONING_TOKENS = 1000  # billed as output, in each call to a reasoning model
TYPICAL_CONTEXT_TOKENS = 250
TYPICAL_CONTEXT_COUNT = 3  # if the case supplies none


class _CallProfile(NamedTuple):
    """The calls that one judgement makes."""

    fixed_calls: int = 1
    prompt_tokens: int = 400  # tokens of instructions in each
    per_context: int = 0
    per_turn: int = 0
    embeddings: int = 1  # if the metric embeds


_PER_CONTEXT = _CallProfile(0, 1200, per_context=1)
_CALL_PROFILES = {
    "assert:similar": _CallProfile(0),
    "ragas:response_relevancy": _CallProfile(3, 600, embeddings=2),
    "ragas:faithfulness": _CallProfile(2, 850),
    "ragas:context_recall": _CallProfile(1, 1800),
    "ragas:context_relevance": _CallProfile(2, 600),
    "ragas:context_precision": _PER_CONTEXT,
    "ragas:context_precision_with_reference": _PER_CONTEXT,
    "ragas:context_precision_without_reference": _PER_CONTEXT,
    "ragas:context_utilization": _PER_CONTEXT,
    # It makes a call for each intention that it finds, taken here as one a turn.
    "deepeval:conversation_completeness": _CallProfile(2, 550, per_turn=1),
    "deepeval:conversation_relevancy": _CallProfile(1, 550, per_turn=1),
    "deepeval:knowledge_retention": _CallProfile(1, 600, per_turn=2),
}


class CostEstimate(Frozen, frozen=True):
    agent_calls: int
    judgements: int
    judge_calls: int  # with embeddings, if no judgement is reused or retried
    usd: Decimal | None  # with replies of typical length; None if anything is unpriced
    agents_usd_at_most: Decimal | None  # None if an agent is unpriced or unbounded
    unpriced: tuple[str, ...]
    unbounded: tuple[str, ...]  # agents whose use of tokens cannot be limited
    simulator_calls: int = 0  # like `agent_calls`, if each conversation reaches `max_turns`
    confirmation_trials: int = 0  # the most further trials of a case that fails on either side
    confirmation_usd: Decimal | None = None  # of those trials, for an average case

    def to_json(self) -> Json:
        fields = msgspec.structs.asdict(self).items()
        return {name: float(v) if isinstance(v, Decimal) else v for name, v in fields}


def estimate_cost(suite: Suite) -> CostEstimate:
    """Estimate the calls and cost of all repeats of `suite`. Calls no model."""
    prices = Prices(suite.prices)
    judged = {
        name: m
        for name in suite.get_metric_ids()
        if (m := find_metric(name, suite.panel)) and m.judged
    }
    agent_calls, judgements, max_agent_usd = 0, 0, Decimal(0)
    unbounded: dict[str, None] = {}
    # Calls and tokens, by the judge's id() (None's for an agent) and the model.
    usage_by_model: dict[tuple[int, str], tuple[Judge | None, int, Usage]] = {}

    def add_call(judge: Judge | None, model: str, usage: Usage) -> None:
        _, calls, total_usage = usage_by_model.get((id(judge), model), (judge, 0, Usage()))
        usage_by_model[id(judge), model] = judge, calls + 1, total_usage + usage

    has_calls = judged or any(agent.driver != RECORDED_DRIVER for agent in suite.agents)
    simulator, simulator_calls = suite.get_simulator(), 0
    for agent, authored_case in _iter_agent_cases(suite) if has_calls else ():
        case = expand_simulation(authored_case, TYPICAL_MESSAGE_BYTES)
        exchanges = _estimate_exchange_tokens(agent, case)
        if agent.driver != RECORDED_DRIVER:
            agent_calls += len(exchanges)
            max_agent_usd += sum(iter_agent_bounds(prices, agent, authored_case))
            if simulator:
                reasoning = _estimate_reasoning_tokens(simulator.model, simulator.parameters)
                for usage in iter_simulator_usage(authored_case):
                    simulator_calls += 1
                    add_call(simulator, simulator.model, usage + Usage(output=reasoning))
            history = _estimate_tokens(agent.system_prompt or "")
            reasoning = _estimate_reasoning_tokens(agent.model or "", agent.settings)
            for turn, (query, reply) in zip(case.turns, exchanges, strict=True):
                output = reply + reasoning
                if reasoning and agent.driver in BOUNDED_DRIVERS:
                    output = min(output, get_reply_limit(agent, turn))
                add_call(None, agent.model or agent.name, Usage(history + query, output))
                history += query + reply
            if agent.driver not in BOUNDED_DRIVERS:
                unbounded[agent.name] = None
        for index, check in case.iter_checks():
            for judge in suite.panel.get_judges(check.metric) if check.metric in judged else ():
                judgements += 1
                metric, profile = (
                    judged[check.metric],
                    _CALL_PROFILES.get(check.metric.partition("#")[0], _CallProfile()),
                )
                output = TYPICAL_JUDGEMENT_TOKENS + _estimate_reasoning_tokens(
                    judge.model, judge.parameters
                )
                for input_tokens in _iter_judge_input_tokens(
                    profile, metric, check, case, exchanges, index
                ):
                    add_call(
                        judge, judge.model, Usage(profile.prompt_tokens + input_tokens, output)
                    )
                if metric.embeds and (embedding := suite.panel.embedding):
                    for _ in range(profile.embeddings):
                        add_call(embedding, embedding.model, Usage(sum(exchanges[index or 0])))

    usd, unpriced = Decimal(0), []
    for (_, model), (caller, calls, usage) in usage_by_model.items():
        # Priced call by call, since a long prompt can have a higher rate.
        mean_usage = Usage(usage.input // calls, usage.output // calls)
        if (call_cost := _compute_call_cost(suite, prices, caller, model, mean_usage)) is not None:
            usd += call_cost * calls
        else:
            unpriced.append(model)
    further_count = max(0, CONFIRMATION_TRIAL_COUNT - suite.repeats)
    if suite.baseline == LAST_PASSED or not list_confirmable_agents(suite):
        further_count = 0
    case_count = max(1, suite.count_trials() // suite.repeats)
    return CostEstimate(
        agent_calls * suite.repeats,
        judgements * suite.repeats,
        (sum(calls for caller, calls, _ in usage_by_model.values() if caller) - simulator_calls)
        * suite.repeats,
        None if unpriced else usd * suite.repeats,
        None if unpriced or unbounded else max_agent_usd * suite.repeats,
        tuple(unpriced),
        tuple(unbounded),
        simulator_calls * suite.repeats,
        further_count,
        usd * further_count / case_count if further_count and not unpriced else None,
    )


def describe_cost_estimate(estimate: CostEstimate, cap: Decimal | None) -> list[str]:
    """Return the lines that `validate` prints for `estimate` and the cost `cap`."""
    lines = [f"calls      {estimate.agent_calls} to agents"]
    if estimate.simulator_calls:
        lines[0] += f" and {estimate.simulator_calls} to the simulator, at max_turns"
    if estimate.judgements:
        lines[0] += (
            f", about {estimate.judge_calls} for {format_count(estimate.judgements, 'judgement')}"
        )
    if estimate.usd is None:
        lines.append(f"cost       unknown: no price for {', '.join(estimate.unpriced)}")
    elif estimate.agent_calls or estimate.judgements:
        line = f"cost       about {format_usd(estimate.usd)} with replies of typical length"
        if estimate.agents_usd_at_most:
            line += f"; agent calls cost at most {format_usd(estimate.agents_usd_at_most)}"
        lines.append(line)
    if estimate.confirmation_trials:
        trials = format_count(estimate.confirmation_trials, "further trial")
        line = f"baseline   up to {trials} of each case that fails in either run"
        if estimate.confirmation_usd:
            line += f", at about {format_usd(estimate.confirmation_usd)} a case"
        lines.append(line)
    if cap is not None:
        warning = ", which the run is likely to reach" * ((estimate.usd or 0) > cap)
        lines.append(f"cost cap   ${cap:f}{warning}")
        lines += [
            f"           agent {name} is called one call at a time, unless its price is 0 or sets "
            "max_tokens_per_call"
            for name in estimate.unbounded
        ]
    return lines


def _iter_agent_cases(suite: Suite) -> Iterator[tuple[Agent, Case]]:
    """Yield the agent and case of each trial of one repeat, one chunk at a time."""
    for chunk in suite.iter_chunks():
        for agent in suite.agents:
            for case in chunk.cases:
                if case.is_planned and agent.is_selected_by(case.agents):
                    yield agent.variants.get(case.id, agent), case


def _compute_call_cost(
    suite: Suite, prices: Prices, judge: Judge | None, model: str, usage: Usage
) -> Decimal | None:
    if judge is None:
        cost = prices.compute_cost(usage, model)
        return cost.usd if cost else None
    from eval_pipeline.judges.routes import resolve_route

    route = resolve_route(judge, embedding=judge is suite.panel.embedding)
    return Decimal(0) if route.provider.protocol == "local" else route.compute_cost(prices, usage)


def _estimate_reasoning_tokens(model: str, parameters: Json) -> int:
    effort = (parameters | (parameters.get("request_params") or {})).get("reasoning_effort")
    return TYPICAL_REASONING_TOKENS if effort != "none" and is_reasoning_model(model) else 0


def _estimate_exchange_tokens(agent: Agent, case: Case) -> list[tuple[int, int]]:
    """Return the token counts of each turn's query and reply."""
    return [
        (
            _estimate_tokens(turn.query) + _estimate_event_tokens(turn.history),
            _estimate_event_tokens(reply.events) or _estimate_tokens(reply.text)
            if agent.driver == RECORDED_DRIVER
            and (reply := turn.supplied or next(iter(turn.supplied_by_repeat.values()), None))
            else min(TYPICAL_REPLY_TOKENS, get_reply_limit(agent, turn)),
        )
        for turn in case.turns
    ]


def _estimate_event_tokens(events: tuple[object, ...]) -> int:
    return _estimate_tokens(msgspec.json.encode(events).decode()) if events else 0


def _iter_judge_input_tokens(
    profile: _CallProfile,
    metric: Metric,
    check: Check,
    case: Case,
    exchanges: list[tuple[int, int]],
    index: int | None,
) -> Iterator[int]:
    """Yield the input tokens of each call of one judgement, without the instructions."""
    if index is None:
        yield from [sum(map(sum, exchanges))] * (
            profile.fixed_calls + profile.per_turn * len(exchanges)
        )
        return
    turn, contexts = case.turns[index], []
    if "contexts" in metric.get_required_fields(check):
        supplied_contexts = (turn.supplied and turn.supplied.contexts) or ()
        contexts = [*map(_estimate_tokens, supplied_contexts)] or [
            TYPICAL_CONTEXT_TOKENS
        ] * TYPICAL_CONTEXT_COUNT
    input_tokens = sum(exchanges[index]) + sum(map(_estimate_tokens, turn.expected.responses[:1]))
    yield from [input_tokens + sum(contexts)] * profile.fixed_calls
    yield from [input_tokens + context for context in contexts] * profile.per_context


def _estimate_tokens(text: str) -> int:
    return -(-count_bytes(text) // BYTES_PER_TOKEN)
