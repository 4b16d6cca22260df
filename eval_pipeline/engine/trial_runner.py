"""Running one trial: the setup script, each turn with its verify script, then cleanup."""

import logging
import secrets
import traceback
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from msgspec.structs import replace

from eval_pipeline.agents import Request, find_driver
from eval_pipeline.agents.scripts import run_script
from eval_pipeline.engine.cost_cap import (
    compute_turn_cost,
    compute_turn_reservation,
    get_max_turn_cost,
)
from eval_pipeline.engine.simulation import run_simulation
from eval_pipeline.engine.token_limit_retry import retry_truncated_reasoning
from eval_pipeline.engine.trial_retry import (
    add_earlier_costs,
    find_violation,
    get_continuable_reply,
)
from eval_pipeline.model import Agent, Case, Failure, Reply, Transcript, Trial
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.transport.chat_replies import is_unfinished_stop, require_finished
from eval_pipeline.transport.discarded_replies import (
    collect_discarded_replies,
    record_discarded_reply,
)
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.secrets import scrub_secrets, scrub_struct
from eval_pipeline.transport.session import CallSession

if TYPE_CHECKING:
    from eval_pipeline.simulators.user import UserSimulator

log = logging.getLogger(__name__)

ScoreTurn = Callable[[Case, Transcript, int], Awaitable[bool]]
"""Scores the turn at an index, and returns whether the conversation may continue."""


async def run_trial(
    trial: Trial,
    agent: Agent,
    case: Case,
    case_index: int,
    calls: CallSession,
    score_turn: ScoreTurn,
    simulator: UserSimulator | None = None,
    previous: Transcript | None = None,
) -> Transcript:
    """Run the conversation and return its transcript, which records any failure.

    `score_turn` is called after each turn of a case that has `skip_on_failure`. `simulator` plays
    the user if the case has a `simulation`. `previous` is the incomplete transcript of an earlier
    attempt, which the result replaces.
    """
    transcript = Transcript(secrets.token_hex(8), trial, datetime.now(UTC))
    request = Request(agent, case, case.turns[0], (), case_index, calls)
    if agent.driver == RECORDED_DRIVER:
        return await _run_with_scripts(transcript, request, score_turn, simulator)
    if previous is None:
        return await _run_live_attempt(transcript, request, score_turn, simulator)
    if failure := find_violation(case, previous):
        return replace(previous, id=transcript.id, failure=failure, skipped=None)
    if earlier_reply := get_continuable_reply(agent, case, previous):
        transcript = replace(transcript, replies=(earlier_reply,))
    transcript = await _run_live_attempt(transcript, request, score_turn, simulator)
    return add_earlier_costs(transcript, previous, keeps_replies=bool(earlier_reply))


async def _run_live_attempt(
    transcript: Transcript, request: Request, score_turn: ScoreTurn, simulator: UserSimulator | None
) -> Transcript:
    with collect_discarded_replies() as discarded:
        transcript = await _run_with_scripts(transcript, request, score_turn, simulator)
    return replace(transcript, discarded_replies=tuple(discarded)) if discarded else transcript


async def _run_with_scripts(
    transcript: Transcript, request: Request, score_turn: ScoreTurn, simulator: UserSimulator | None
) -> Transcript:
    case = request.case
    if request.agent.driver == RECORDED_DRIVER or not case.has_scripts:
        return await _run_conversation(transcript, request, score_turn, simulator)
    async with request.calls.get_lock(case.id):  # one trial's cleanup would undo another's setup
        transcript = replace(transcript, started_at=datetime.now(UTC))
        try:
            if case.setup_script and (
                error := await _run_lifecycle_script(case.setup_script, case, transcript)
            ):
                return replace(transcript, failure=Failure("Setup", error))
            transcript = await _run_conversation(transcript, request, score_turn, simulator)
            return transcript
        finally:
            if case.cleanup_script and (
                error := await _run_lifecycle_script(case.cleanup_script, case, transcript)
            ):
                log.warning("cleanup of %s failed: %s", case.id, error)


async def _run_conversation(
    transcript: Transcript, request: Request, score_turn: ScoreTurn, simulator: UserSimulator | None
) -> Transcript:
    agent, case = request.agent, request.case
    is_live = agent.driver != RECORDED_DRIVER
    for turn_index, turn in enumerate(case.turns):
        if turn_index:
            request = replace(request, turn=turn, replies=transcript.replies)
        if not is_live:
            answer = scrub_struct(turn.get_recorded_reply(transcript.trial.repeat))
            transcript = _add_answer(transcript, answer)
        elif case.simulation:
            transcript = await _add_simulation(transcript, request, simulator)
        else:
            transcript = _add_answer(transcript, await _call_agent(request))
        if transcript.failure:
            break
        if agent.state_function and turn_index + 1 == len(case.turns):
            transcript = await _add_final_state(transcript, request)
        if is_live and turn.verify_script:
            outcome = await run_script(
                turn.verify_script, case.id, _get_conversation_id(transcript)
            )
            transcript = replace(
                transcript, verifications=transcript.verifications | {turn.id: outcome}
            )
        if case.skip_on_failure and not await score_turn(case, transcript, turn_index):
            transcript = replace(transcript, skipped=f"turn {turn.id} did not pass")
            break
    if agent.driver == "function":
        from eval_pipeline.agents.function import release_conversation

        release_conversation(request, _get_conversation_id(transcript))
    return transcript


def _add_answer(transcript: Transcript, answer: Reply | Failure) -> Transcript:
    if isinstance(answer, Failure):
        return replace(transcript, failure=answer)
    transcript = replace(transcript, replies=(*transcript.replies, answer))
    if (reply := transcript.replies[-1]).is_reasoning_only:
        return replace(transcript, failure=reply.get_empty_failure())
    return transcript


async def _add_simulation(
    transcript: Transcript, request: Request, simulator: UserSimulator | None
) -> Transcript:
    assert simulator, "validate_suite requires a simulator"
    result = await run_simulation(request, simulator, _call_agent, *transcript.replies)
    return replace(
        transcript,
        replies=(scrub_struct(result.reply),) if result.reply else (),
        failure=result.failure,
        simulator_usage=result.usage,
        simulator_cost=result.cost,
    )


async def _add_final_state(transcript: Transcript, request: Request) -> Transcript:
    """The state function's result replaces any state in the reply, even if the function fails."""
    from eval_pipeline.agents.final_state import read_final_state

    outcome = await read_final_state(request, _get_conversation_id(transcript))
    state, failure = (None, outcome) if isinstance(outcome, Failure) else (outcome, None)
    *earlier, last = transcript.replies
    return replace(transcript, replies=(*earlier, replace(last, state=state)), failure=failure)


def _get_conversation_id(transcript: Transcript) -> str | None:
    """Return the id that the agent returned, or else the one that a JSON API was sent."""
    reply = transcript.replies[-1] if transcript.replies else Reply()
    sent_id = reply.details.get("conversation")
    return reply.conversation_id or (sent_id if isinstance(sent_id, str) else None)


async def _call_agent(request: Request) -> Reply | Failure:
    """Scrub the answer, since a key can span stream events, or come from a plugin."""
    return scrub_struct(await _fetch_answer(request))


async def _fetch_answer(request: Request) -> Reply | Failure:
    agent = request.agent
    try:
        reply = await retry_truncated_reasoning(request, _send_billed_request)
        if is_unfinished_stop(reply.stop_reason):
            record_discarded_reply(reply.usage, reply.cost)
        require_finished(reply)
    except CallError as error:
        return error.failure
    except (Exception, SystemExit) as error:  # fails this trial only
        log.debug("driver %s failed:\n%s", agent.driver, scrub_secrets(traceback.format_exc()))
        return Failure("Driver", scrub_secrets(f"{type(error).__name__}: {error}"))
    if not (reply.text.strip() or reply.tool_calls or reply.refusal_signal or reply.reasoning):
        record_discarded_reply(reply.usage, reply.cost)
        return reply.get_empty_failure()
    return reply


async def _run_lifecycle_script(script: str, case: Case, transcript: Transcript) -> str | None:
    """Run a setup or cleanup script, and return an error message if it fails."""
    outcome = await run_script(script, case.id, _get_conversation_id(transcript))
    if isinstance(outcome, Failure):
        return outcome.message
    return f"{script} exited with {outcome}" if outcome else None


async def _send_billed_request(request: Request) -> Reply:
    """Call the driver within the cost budget, and return its reply with the cost set."""
    agent, calls = request.agent, request.calls
    bound, max_cost = compute_turn_reservation(request), get_max_turn_cost(request)
    async with calls.budget.reserve_cost(bound, agent.name, max_cost=max_cost) as charge:
        reply = await find_driver(agent.driver)(request)
        reply = replace(reply, cost=calls.prices.compute_reply_cost(reply, agent))
        charge.usd = compute_turn_cost(request, reply)
    return reply
