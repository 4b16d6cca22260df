"""A simulated user, played by a chat model through the judges' client."""

from collections.abc import Sequence

from eval_pipeline.judges.chat_client import ChatClient
from eval_pipeline.judges.meter import UsageMeter
from eval_pipeline.judges.protocols import Question
from eval_pipeline.judges.routes import resolve_route
from eval_pipeline.model import Failure, Judge, Simulation
from eval_pipeline.model.events import Event, UserMessage
from eval_pipeline.model.transcript import SIMULATOR_FAILURE
from eval_pipeline.simulators.prompt import SimulatedMessage, build_prompt, parse_message
from eval_pipeline.transport.errors import CallError, Stopped
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, scrub_secrets
from eval_pipeline.transport.session import CallSession

MAX_MESSAGE_RETRIES = 2


class UserSimulator:
    """Generates user messages under the rate limits, retries and cost cap of `calls`."""

    def __init__(self, model: Judge, calls: CallSession) -> None:
        self._calls, self._client = calls, ChatClient(resolve_route(model), calls)

    def get_circuit_failure(self) -> Failure | None:
        """Return a failure if the model's circuit is open, so that no agent call is wasted."""
        reason = self._calls.get_client(self._client.route.endpoint).open_reason
        return Failure(SIMULATOR_FAILURE, reason) if reason else None

    async def generate_message(
        self, simulation: Simulation, events: Sequence[Event], meter: UsageMeter
    ) -> SimulatedMessage | Failure | None:
        """Ask the model for the user's next message.

        Args:
            simulation: The user's goal and persona.
            events: The conversation so far. Only its user and assistant messages are sent.
            meter: Receives the tokens and cost of each call.

        Returns:
            The message, None if the user ends the conversation, or a failure. The failure is never
            `unusable`, because the agent did not cause it.
        """
        prompt, feedback, cause = build_prompt(simulation, events), "", ""
        is_first = not any(isinstance(event, UserMessage) for event in events)
        for _ in range(1 + min(MAX_MESSAGE_RETRIES, self._client.route.endpoint.retries)):
            try:
                text, _ = await self._client.request_completion(meter, Question(prompt + feedback))
            except CallError as error:
                return self._convert_to_failure(error)
            try:
                return parse_message(scrub_secrets(text, MIN_LENGTH_IN_REPLIES), is_first=is_first)
            except ValueError as error:
                cause = str(error)
                feedback = f"\n\nAn earlier reply to this could not be used, because {cause}."
        return Failure(SIMULATOR_FAILURE, f"the simulated user's message is unusable: {cause}")

    def _convert_to_failure(self, error: CallError) -> Failure:
        if isinstance(error, Stopped) and self._calls.budget.reached:
            return error.failure
        message = error.failure.message.replace("the judge", "the simulator")
        return Failure(SIMULATOR_FAILURE, f"{self._client.route.judge.id}: {message}")
