"""`custom:keywords_eval`: the reply has all keywords of at least one group, ignoring case."""

from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Score
from eval_pipeline.model.matching import contains_text


@metric("custom:keywords_eval", needs=("response", "expected_keywords"), cpu_bound=True)
def score_keywords(sample: Sample) -> Score:
    text = sample.response.lower()
    missing_by_group = []
    for group in sample.turn.expected.keywords:
        missing = [
            keyword
            for keyword in group
            if not contains_text(text, keyword.lower(), ignore_case=True, within_line=True)
        ]
        if not missing:
            return Score(1, f"the reply has {_quote_keywords(group)}")
        missing_by_group.append(_quote_keywords(missing))
    return Score(0, f"the reply lacks {'; or else '.join(missing_by_group)}")


def _quote_keywords(words: list[str] | tuple[str, ...]) -> str:
    return '"' + '", "'.join(words) + '"'
