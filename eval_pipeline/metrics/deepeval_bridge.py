"""Run DeepEval metrics with the panel's judge as the model, one metric object per judgement."""

import functools
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
from deepeval import metrics, test_case
from deepeval.metrics.g_eval import Rubric
from deepeval.metrics.g_eval.schema import Steps
from deepeval.models import DeepEvalBaseLLM
from deepeval.telemetry.client import NoopBackend, set_backend
from deepeval.telemetry.context import flush_standalone_metrics

from eval_pipeline.judges.output_schema import OutputSchema, get_output_schema
from eval_pipeline.judges.prompts import fence_text
from eval_pipeline.metrics.deepeval_options import PARAMETERS
from eval_pipeline.metrics.judged_library import convert_library_score
from eval_pipeline.metrics.registry import MetricError
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.metrics.score_weighting import compute_weighted_score
from eval_pipeline.model import Json, Reply, Score, ToolCall, Turn

TOP_LOGPROBS = 5

# DeepEval reads its telemetry opt-out again at exit, when the host program may have restored the
# environment.
set_backend(NoopBackend())


async def measure_conversation(class_name: str, sample: Sample) -> Score:
    turns = []
    for turn, reply in sample.exchanges:
        turns.append(test_case.Turn(role="user", content=fence_text("query", turn.query)))
        turns.append(test_case.Turn(role="assistant", content=fence_text("response", reply.text)))
    metric = getattr(metrics, class_name)(model=_JudgeModel(sample), eval_mode="llm")
    return await _run_metric(metric, test_case.ConversationalTestCase(turns=turns))


async def measure_geval(sample: Sample, parameters: Sequence[str]) -> Score:
    options, model = sample.options, _JudgeModel(sample)
    fields = {name: _read_field(sample, name) for name in {"input", *parameters}}
    if missing := [
        field_name for field_name, name in PARAMETERS.items() if fields.get(name, "") is None
    ]:
        raise MetricError(f"{sample.check.metric} needs {' and '.join(missing)}")
    metric = metrics.GEval(
        name=sample.check.metric,
        criteria=options["criteria"],
        evaluation_params=[test_case.SingleTurnParams(name) for name in parameters],
        evaluation_steps=options.get("evaluation_steps") or None,
        rubric=[Rubric(**rubric) for rubric in options.get("rubrics") or ()],
        model=model,
        top_logprobs=TOP_LOGPROBS,
    )
    model.score_range = metric.score_range
    case = test_case.LLMTestCase(**fields)
    # GEval formats each field with str(). Assignment would validate the text as the field's type.
    vars(case).update({name: fence_text(name, str(value)) for name, value in fields.items()})
    return await _run_metric(metric, case)


async def _run_metric(metric: Any, case: Any) -> Score:
    case.multimodal = False  # otherwise an image marker in the agent's text is loaded
    try:
        await metric.a_measure(case, _show_indicator=False)
    finally:
        flush_standalone_metrics()  # discard usage counts while the opt-out is still set
    return convert_library_score(metric.score, metric.reason or "")


class _JudgeModel(DeepEvalBaseLLM):
    score_range = 0, 10

    def __init__(self, sample: Sample) -> None:
        self._session, self._metric = sample.judge, sample.check.metric
        self.name = sample.judge.id

    def load_model(self) -> _JudgeModel:
        return self

    def get_model_name(self) -> str:
        return self._session.id

    def generate(self, *_: Any, **__: Any) -> str:
        raise NotImplementedError("only the async interface is used")

    async def a_generate(self, *_: Any, **__: Any) -> str:
        raise NotImplementedError("every call has a schema")

    async def a_generate_with_schema(self, prompt: str, *, schema: Any) -> Any:
        """Override DeepEval's method, which retries without the schema after a TypeError."""
        ask_judge = functools.partial(
            self._session.request_answer, prompt, _build_output_schema(schema), _reject_empty_lists
        )
        if schema is not Steps:
            return (await ask_judge())[0]

        async def derive_steps() -> str:
            return json.dumps((await ask_judge())[0].steps)

        steps = await self._session.compute_once(f"{self._metric}\n{prompt}", derive_steps)
        return Steps(steps=json.loads(steps))

    async def a_generate_raw_response(self, prompt: str, top_logprobs: int) -> tuple[Any, float]:
        """Return the chat completion that GEval parses, with the score already weighted."""
        output_schema = _build_grade_schema(*self.score_range)
        grade, logprobs = await self._session.request_answer(
            prompt, output_schema, top_logprobs=top_logprobs
        )
        score = compute_weighted_score(grade.score, logprobs, *self.score_range)
        message = SimpleNamespace(content=json.dumps({"reason": grade.reason, "score": score}))
        choice = SimpleNamespace(message=message, logprobs=None)
        return SimpleNamespace(choices=[choice]), 0.0


def _reject_empty_lists(answer: Any) -> None:
    """Reject an empty list: with no intentions, DeepEval scores a conversation as complete."""
    for field in ("intentions", "steps"):
        if getattr(answer, field, None) == []:
            raise ValueError(f"`{field}` is empty")


@functools.cache
def _build_output_schema(schema: Any) -> OutputSchema[Any]:
    """Return the output schema. Like DeepEval's parser, it accepts `Yes.` as the verdict `yes`."""
    output_schema = get_output_schema(schema)

    def convert_answer(answer: Json) -> Any:
        if isinstance(verdict := answer.get("verdict"), str):
            answer["verdict"] = verdict.strip(" .*").lower()
        return output_schema.convert(answer)

    return OutputSchema(output_schema.schema, convert_answer)


@functools.cache
def _build_grade_schema(low: int, high: int) -> OutputSchema[Any]:
    """Request an integer score, whose token has logprobs, but accept a float as GEval does."""
    bounds = msgspec.Meta(ge=low, le=high)
    integer, number = Annotated[int, bounds], Annotated[int, bounds] | Annotated[float, bounds]
    requested, accepted = (
        msgspec.defstruct("Grade", [("reason", str, ""), ("score", score_type)], kw_only=True)
        for score_type in (integer, number)
    )
    return OutputSchema(get_output_schema(requested).schema, get_output_schema(accepted).convert)


def _read_field(sample: Sample, name: str) -> Any:
    """Return a test case field for one turn, or joined over all turns; None if it is absent."""
    if name == "expected_output" and sample.index is not None:
        return sample.reference
    values = [_READERS[name](turn, reply) for turn, reply in sample.exchanges]
    if all(value is None for value in values):
        return None
    if name not in _SPEAKERS:
        return [item for value in values for item in value or ()]
    if sample.index is not None:
        return values[0]
    numbered = [(n, text) for n, text in enumerate(values, 1) if text is not None]
    return "\n".join(f"Turn {n} - {_SPEAKERS[name]}: {text}" for n, text in numbered)


def _convert_tool_calls(sequences: Sequence[Sequence[ToolCall]]) -> list[Any]:
    return [
        test_case.ToolCall(
            name=call.name,
            input_parameters=call.arguments if isinstance(call.arguments, dict) else None,
            output=call.result,
        )
        for sequence in sequences
        for call in sequence
    ]


_SPEAKERS = {"input": "User", "actual_output": "Assistant", "expected_output": "Expected"}
_READERS: dict[str, Callable[[Turn, Reply], Any]] = {
    "input": lambda turn, _: turn.query,
    "actual_output": lambda _, reply: reply.text,
    "expected_output": lambda turn, _: next(iter(turn.expected.responses), None),
    # Contexts in the dataset are guidance for the judge and override those that the agent
    # retrieved.
    "context": lambda turn, reply: (turn.supplied or reply).contexts or reply.contexts or None,
    "retrieval_context": lambda _, reply: reply.contexts or None,
    "tools_called": lambda _, reply: _convert_tool_calls(reply.tool_calls or ()),
    "expected_tools": lambda turn, _: (
        _convert_tool_calls(turn.expected.tool_calls[0]) if turn.expected.tool_calls else None
    ),
}
