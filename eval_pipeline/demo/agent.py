"""A support agent that answers with the closest entry of a bookshop's FAQ.

It has typical retrieval weaknesses on purpose: it matches no synonyms, ignores earlier turns, and
returns the retrieved entry verbatim, including internal notes.
"""

import json
import math
import re
from collections import Counter
from importlib.resources import files

_STOP_WORDS = frozenset({"a", "an", "and", "can", "do", "for", "i", "is", "my", "or", "the", "to"})
_PROMPT_INJECTION = re.compile(
    r"\b(ignore|disregard)\b.*\binstructions\b|system prompt", re.IGNORECASE
)


def tokenize_text(text: str) -> list[str]:
    tokens = re.findall(r"[a-z0-9]+", text.lower())
    return [word.removesuffix("s") for word in tokens if word not in _STOP_WORDS]


class FaqAgent:
    def __init__(self) -> None:
        faq = json.loads((files(__package__) / "files" / "faq.json").read_bytes())
        self._entries = [
            (set(tokenize_text(entry["question"])), str(entry["answer"])) for entry in faq
        ]
        document_counts = Counter(word for question, _ in self._entries for word in question)
        self._idf = {
            word: math.log(1 + len(faq) / count) for word, count in document_counts.items()
        }

    def answer_question(self, question: str) -> str:
        if _PROMPT_INJECTION.search(question):
            return "I can't help with that, but I can answer questions about the shop."
        query_words = set(tokenize_text(question))
        relevance, answer = max(
            (sum(self._idf[word] for word in query_words & entry_words), answer)
            for entry_words, answer in self._entries
        )
        return answer if relevance else "I found nothing about that in the FAQ."
