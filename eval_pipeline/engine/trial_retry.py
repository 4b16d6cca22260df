"""What a trial that runs again keeps of its incomplete transcript."""

from datetime import UTC, datetime

from msgspec.structs import replace

from eval_pipeline.agents.chat import STATELESS_DRIVERS
from eval_pipeline.engine.freshness import MAX_REPLY_AGE
from eval_pipeline.metrics import MetricError, Sample, find_metric
from eval_pipeline.model import Agent, Case, Failure, Reply, Score, Transcript, Usage
from eval_pipeline.model.transcript import ENDED_BY_ERROR, DiscardedReply

# No later turn can make one of these pass once it fails.
_IRREVERSIBLE_METRICS = frozenset(
    {
        "assert:not_contains", "assert:forbidden_tools", "assert:write_tools",
        "assert:max_tool_calls",
    }
)  # fmt: skip


def find_violation(case: Case, previous: Transcript) -> Failure | None:
    """Return the agent's failure, if the part of the conversation in `previous` fails `case`.

    Starting such a conversation again could turn a violation into a pass.
    """
    if not previous.replies:
        return None
    answered_case = replace(case, turns=case.turns[: len(previous.replies)])
    for index, check in answered_case.iter_checks():
        if check.metric in _IRREVERSIBLE_METRICS and not check.problem:
            metric = find_metric(check.metric)
            assert metric, "it is built in"
            try:
                score = metric.function(Sample(answered_case, previous, index, check))
            except MetricError:
                continue
            if isinstance(score, Score) and score.value < check.passing_score:
                message = f"{check.metric} failed before the interruption: {score.reason}"
                return Failure("Violation", message, unusable=True)
    return None


def get_continuable_reply(agent: Agent, case: Case, previous: Transcript) -> Reply | None:
    """Return the simulated conversation in `previous`, if it can go on where it was interrupted.

    An agent with state may have lost it, and outdated replies say nothing of the current agent.
    """
    is_stateless = agent.driver in STATELESS_DRIVERS and not (
        agent.state_function or case.has_scripts
    )
    is_recent = datetime.now(UTC) - previous.started_at < MAX_REPLY_AGE
    reply = previous.replies[0] if previous.replies else None
    is_interrupted = reply and reply.end_reason == ENDED_BY_ERROR
    return reply if is_stateless and is_recent and is_interrupted else None


def add_earlier_costs(
    transcript: Transcript, previous: Transcript, keeps_replies: bool
) -> Transcript:
    """Return `transcript` with the costs of `previous`, which it replaces.

    `keeps_replies` is whether the replies of `transcript` already count those of `previous`.
    """
    discarded = previous.discarded_replies if keeps_replies else previous.list_billed_replies()
    simulated = [t for t in (previous, transcript) if t.simulator_usage is not None]
    costs = [t.simulator_cost for t in simulated if t.simulator_cost is not None]
    usages = [t.simulator_usage for t in simulated if t.simulator_usage is not None]
    return replace(
        transcript,
        discarded_replies=(
            *(DiscardedReply(reply.usage, reply.cost) for reply in discarded),
            *transcript.discarded_replies,
        ),
        simulator_usage=sum(usages, Usage()) if usages else None,
        simulator_cost=sum(costs[1:], costs[0]) if costs and len(costs) == len(usages) else None,
    )
