"""A stub simulated user, so that the demo needs no language model."""

import re

from eval_pipeline.simulators.prompt import END_MARKER


def generate_user_message(prompt: str) -> str:
    """Return the goal's next sentence while the agent asks questions, and then END_MARKER."""
    goal = prompt.partition("The person's goal:\n")[2].partition("\n\n")[0]
    sentences = re.split(r"(?<=[.?]) ", goal)
    replies = re.findall(r"<(assistant-[0-9a-f]+)>\n(.*?)\n</\1>", prompt, re.DOTALL)
    if len(replies) >= len(sentences) or (replies and not replies[-1][1].endswith("?")):
        return END_MARKER
    return sentences[len(replies)]
