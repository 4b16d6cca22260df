"""`script:action_eval`: the exit status of the verify script that ran right after the turn."""

from eval_pipeline.metrics.registry import MetricError, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Failure, Score


@metric("script:action_eval", needs=("verify_script",))
def score_action(sample: Sample) -> Score:
    if sample.reply.recorded:
        raise MetricError("scripts run only against a live agent", skip=True)
    outcome = sample.transcript.verifications.get(sample.turn.id)
    if outcome is None:
        raise MetricError("no verify script ran when this reply was collected")
    if isinstance(outcome, Failure):
        raise MetricError(outcome.message)
    return Score(int(outcome == 0), f"the verify script exited with {outcome}")
