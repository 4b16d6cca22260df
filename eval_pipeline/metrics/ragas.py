"""The `ragas:` metrics. `ragas_bridge` imports the library on first use."""

import os
from dataclasses import dataclass

from eval_pipeline.metrics.judged import NO_TEXT
from eval_pipeline.metrics.judged_library import make_version_getter
from eval_pipeline.metrics.missing_contexts import NO_CONTEXTS, judge_unsupported_claims
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Score


@dataclass(frozen=True)
class _MetricSpec:
    names: tuple[str, ...]
    class_name: str  # the class in ragas.metrics.collections
    inputs: tuple[str, ...]  # besides `user_input`


_METRICS = (
    _MetricSpec(("response_relevancy",), "AnswerRelevancy", ("response",)),
    _MetricSpec(("faithfulness",), "Faithfulness", ("response", "retrieved_contexts")),
    _MetricSpec(("context_recall",), "ContextRecall", ("retrieved_contexts", "reference")),
    _MetricSpec(
        ("context_precision", "context_precision_with_reference"),
        "ContextPrecision",
        ("retrieved_contexts", "reference"),
    ),
    _MetricSpec(
        ("context_utilization", "context_precision_without_reference"),
        "ContextUtilization",
        ("response", "retrieved_contexts"),
    ),
    _MetricSpec(("context_relevance",), "ContextRelevance", ("retrieved_contexts",)),
)
_FIELDS = {"retrieved_contexts": "contexts", "reference": "expected_response"}
_VERSION = make_version_getter("ragas", 3)


def import_library() -> None:
    """Disable Ragas's telemetry, then import it."""
    os.environ["RAGAS_DO_NOT_TRACK"] = "true"  # must be "true"; "1" leaves tracking on
    import eval_pipeline.metrics.ragas_bridge  # noqa: F401


def _register_metric(spec: _MetricSpec) -> None:
    embeds = spec.class_name == "AnswerRelevancy"

    @metric(
        *(f"ragas:{name}" for name in spec.names),
        needs=("response", *(_FIELDS[name] for name in spec.inputs if name in _FIELDS)),
        judged=True,
        embeds=embeds,
        version=_VERSION,
        prepare=import_library,
    )
    async def score_sample(sample: Sample) -> Score:
        from eval_pipeline.metrics.ragas_bridge import measure_ragas

        if "response" in spec.inputs and not sample.response.strip():
            return NO_TEXT
        has_contexts = any(map(str.strip, sample.reply.contexts or ()))
        if not has_contexts and sample.check.on_missing_contexts != "error":
            is_faithfulness = spec.class_name == "Faithfulness"
            return await judge_unsupported_claims(sample) if is_faithfulness else NO_CONTEXTS
        available_inputs = {
            "response": sample.response,
            "retrieved_contexts": list(sample.reply.contexts or ()),
            "reference": sample.reference,
        }
        inputs = {name: available_inputs[name] for name in spec.inputs} | {
            "user_input": sample.query
        }
        return await measure_ragas(spec.class_name, sample.judge, inputs, embeds)


for _spec in _METRICS:
    _register_metric(_spec)
