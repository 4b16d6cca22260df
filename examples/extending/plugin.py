"""A metric and a driver in one file, loaded with `--plugin plugin.py`."""

import difflib
from collections.abc import Iterator

from eval_pipeline import Check, Reply, Request, Sample, Score, Turn, driver, metric


def validate_max_words(check: Check, turn: Turn | None) -> Iterator[str]:
    if type(check.options.get("max_words")) is not int:
        yield "`max_words` must be a whole number"


@metric("acme:brevity", validate=validate_max_words)
def score_brevity(sample: Sample) -> Score:
    word_count, limit = len(sample.response.split()), sample.options["max_words"]
    return Score(int(word_count <= limit), f"{word_count} words, with a limit of {limit}")


@driver("faq")
async def answer_from_faq(request: Request) -> Reply:
    """Answers with the entry of the agent's `answers` that is closest to the query."""
    answers = request.agent.settings["answers"]
    closest = difflib.get_close_matches(request.turn.query, answers, n=1)
    return Reply(answers[closest[0]] if closest else "I do not know.")
