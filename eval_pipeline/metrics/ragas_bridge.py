"""Run Ragas metrics with the panel's judge as the model, validating answers as Ragas does not."""

from types import SimpleNamespace
from typing import Any

from ragas.embeddings.base import BaseRagasEmbedding
from ragas.llms.base import InstructorBaseRagasLLM
from ragas.metrics import collections
from ragas.prompt.metrics.base_prompt import BasePrompt

from eval_pipeline.judges import JudgeSession
from eval_pipeline.judges.output_schema import get_output_schema
from eval_pipeline.judges.prompts import fence_text
from eval_pipeline.metrics.judged_library import convert_library_score
from eval_pipeline.metrics.registry import MetricError
from eval_pipeline.model import Json, Score

_ALLOWED_VALUES = {
    "verdict": (0, 1),
    "attributed": (0, 1),
    "noncommittal": (0, 1),
    "rating": (0, 1, 2),
}


async def measure_ragas(
    class_name: str, session: JudgeSession, inputs: Json, embeds: bool
) -> Score:
    model = _JudgeModel(session)
    embeddings = {"embeddings": _Embeddings(session)} if embeds else {}
    metric = getattr(collections, class_name)(llm=model, **embeddings)
    for prompt in vars(metric).values():
        if isinstance(prompt, BasePrompt):
            _cache_schema(prompt)
            _fence_input(prompt)
    result = await metric.ascore(**inputs)
    if model.failure:  # ContextRelevance catches it and scores the remaining answers
        raise model.failure
    # Cosine similarity can be negative.
    return convert_library_score(
        0.0 if result.value < 0 else result.value, _build_reason(model.answers)
    )


class _JudgeModel(InstructorBaseRagasLLM):
    def __init__(self, session: JudgeSession) -> None:
        self._session = session
        self.answers: list[Any] = []
        self.failure: Exception | None = None

    def generate(self, prompt: str, response_model: Any) -> Any:
        raise NotImplementedError("only the async interface is used")

    async def agenerate(self, prompt: str, response_model: Any) -> Any:
        if self.failure:
            raise self.failure
        try:
            answer, _ = await self._session.request_answer(
                prompt, get_output_schema(response_model), self._validate_answer
            )
        except Exception as error:
            self.failure = error
            raise
        self.answers.append(answer)
        return answer

    def _validate_answer(self, answer: Any) -> None:
        """Reject invalid answers: Ragas counts a verdict of -1 as yes, and ignores missing ones."""
        verdicts = _get_verdicts(answer)
        for item in (answer, *verdicts):
            for field, value in vars(item).items():
                if field in _ALLOWED_VALUES and value not in _ALLOWED_VALUES[field]:
                    raise ValueError(f"`{field}` must be one of {_ALLOWED_VALUES[field]}")
        statements = getattr(self.answers[-1], "statements", ()) if self.answers else ()
        if len(verdicts) < len(statements):
            raise ValueError(f"only {len(verdicts)} of {len(statements)} statements have a verdict")
        if getattr(answer, "noncommittal", None) == 0 and not answer.question.strip():
            raise ValueError("`question` is empty")


class _Embeddings(BaseRagasEmbedding):
    def __init__(self, session: JudgeSession) -> None:
        super().__init__()
        session.require_embeddings()
        self._session = session

    def embed_text(self, text: str, **_: Any) -> list[float]:
        raise NotImplementedError("only the async interface is used")

    async def aembed_text(self, text: str, **_: Any) -> list[float]:
        return (await self._session.embed([text]))[0]

    async def aembed_texts(self, texts: list[str], **_: Any) -> list[list[float]]:
        return await self._session.embed(texts)


def _cache_schema(prompt: Any) -> None:
    """Cache the prompt's JSON schema, which Ragas would derive again, slowly, on each call."""
    schema = get_output_schema(prompt.output_model).schema
    prompt.output_model = SimpleNamespace(model_json_schema=lambda: schema)


def _fence_input(prompt: Any) -> None:
    """Fence the rendered input, so that embeddings and Ragas's own rules see the original text."""
    render_prompt = prompt.to_string

    def render_fenced_prompt(data: Any) -> str:
        material = f"input: {data.model_dump_json(indent=4, exclude_none=True)}"
        instructions, separator, ending = render_prompt(data).rpartition(material)
        if not separator:
            raise MetricError(f"cannot fence the input of Ragas's {type(prompt).__name__}")
        return f"{instructions}{fence_text('material', material)}{ending}"

    prompt.to_string = render_fenced_prompt


def _get_verdicts(answer: Any) -> list[Any]:
    """Return the answer's per-statement verdicts."""
    items = getattr(answer, "classifications", None) or getattr(answer, "statements", ())
    return [item for item in items if not isinstance(item, str)]


def _build_reason(answers: list[Any]) -> str:
    """Build a reason from the judge's answers, because Ragas returns only a number."""
    if not answers:
        return "the contexts are blank or only repeat the query"
    last = answers[-1]
    if hasattr(last, "rating"):
        return f"the contexts were rated {' and '.join(str(a.rating) for a in answers)} out of 2"
    if hasattr(last, "noncommittal"):
        if all(answer.noncommittal for answer in answers if answer.question):
            return "the response is noncommittal"
        return "the response answers: " + "; ".join(dict.fromkeys(a.question for a in answers))
    if hasattr(last, "verdict"):
        lines = [f"context {n}: {a.reason}" for n, a in enumerate(answers, 1) if not a.verdict]
        summary = f"{len(answers) - len(lines)} of {len(answers)} contexts are useful"
        return "\n".join([summary, *lines])
    if not (verdicts := _get_verdicts(last)):
        return "the judge found no statement to check"
    unsupported = [
        r for r in verdicts if not (getattr(r, "verdict", 0) or getattr(r, "attributed", 0))
    ]
    summary = (
        f"the contexts support {len(verdicts) - len(unsupported)} of {len(verdicts)} statements"
    )
    return "\n".join([summary, *(f"{r.statement} ({r.reason})" for r in unsupported)])
