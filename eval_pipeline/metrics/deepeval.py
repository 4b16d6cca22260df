"""The `deepeval:` and `geval:` metrics. `deepeval_bridge` imports the library on first use."""

import os

from eval_pipeline.metrics import deepeval_options
from eval_pipeline.metrics.judged import NO_TEXT
from eval_pipeline.metrics.judged_library import make_version_getter
from eval_pipeline.metrics.registry import MetricError, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Score

_CONVERSATION_METRICS = {
    "deepeval:conversation_completeness": "ConversationCompletenessMetric",
    "deepeval:conversation_relevancy": "TurnRelevancyMetric",
    "deepeval:knowledge_retention": "KnowledgeRetentionMetric",
}
_VERSION = make_version_getter("deepeval", 3)


def import_library() -> None:
    """Disable DeepEval's telemetry, `.env` loading and update check, then import it."""
    os.environ.update(
        DEEPEVAL_TELEMETRY_OPT_OUT="YES",
        DEEPEVAL_DISABLE_DOTENV="1",
        DEEPEVAL_UPDATE_WARNING_OPT_IN="0",
    )
    import eval_pipeline.metrics.deepeval_bridge  # noqa: F401


@metric(
    *_CONVERSATION_METRICS,
    level="conversation",
    needs=(),
    judged=True,
    version=_VERSION,
    prepare=import_library,
)
async def score_conversation(sample: Sample) -> Score:
    from eval_pipeline.metrics.deepeval_bridge import measure_conversation

    if sample.check.metric == "deepeval:knowledge_retention" and len(sample.exchanges) < 2:
        raise MetricError("deepeval:knowledge_retention needs two or more turns")
    if _has_no_text(sample):
        return NO_TEXT
    return await measure_conversation(_CONVERSATION_METRICS[sample.check.metric], sample)


@metric(
    "geval:*",
    "deepeval:*",
    level="either",
    needs=deepeval_options.get_required_fields,
    judged=True,
    version=_VERSION,
    validate=deepeval_options.validate_options,
    prepare=import_library,
)
async def score_geval(sample: Sample) -> Score:
    from eval_pipeline.metrics.deepeval_bridge import measure_geval

    parameters = deepeval_options.get_parameters(sample.options)
    if "actual_output" in parameters and _has_no_text(sample):
        return NO_TEXT
    return await measure_geval(sample, parameters)


def _has_no_text(sample: Sample) -> bool:
    return not any(reply.text.strip() for _, reply in sample.exchanges)
