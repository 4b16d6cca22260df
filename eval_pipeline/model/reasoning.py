"""Separates a model's reasoning from its answer in the text of a reply."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_TAG = re.compile(
    r"(?i:</?(?:think|thinking|thought|seed:think|reasoning)>)"
    r"|\[/?THINK\]|◁/?think▷"  # Magistral, Kimi
    r"|<\|channel\|>analysis<\|message\|>"  # gpt-oss
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)
_FENCE = re.compile(r"^[ \t]*(?:`{3,}[^`\n]*|~{3,}[^\n]*)$", re.MULTILINE)
_BACKTICKS = re.compile(r"`+")
_QUOTE_PAIRS = frozenset({"``", '""', "''", "“”", "‘’"})
_MID_SENTENCE = re.compile(r"(?<=\w )<\w+>[ .,;:]")


class SplitText(NamedTuple):
    """A reply's text in two parts. `answer` is the unchanged text if it had no reasoning."""

    answer: str
    reasoning: str


def split_reasoning(text: str) -> SplitText:
    """Split `text` into its answer and its reasoning, in linear time.

    Reasoning is the content of `<think>` and `<thinking>` blocks, the text before a closing tag
    that has no opening tag, and the text after an opening tag that is never closed. A tag is
    ordinary text inside Markdown code, directly between quotes or in an answer that is one JSON
    value. So is an unclosed opening tag that is a word of a sentence ("the <think> tag").
    Other models' delimiters count as these tags; `<reasoning>` does only if it starts `text`.
    """
    may_have_tag = "<" in text or "THINK]" in text or "▷" in text
    if not (may_have_tag and _TAG.search(text)) or _is_json(text):
        return SplitText(text, "")
    answer: list[str] = []
    reasoning: list[str] = []
    position, opening = 0, None
    code = _CodeIndex(text)
    starts_with_reasoning = text.lstrip().lower().startswith("<reasoning>")
    for tag in _TAG.finditer(text):
        start, end = tag.span()
        if _is_quoted(text, start, end):
            continue
        if "reasoning" in tag[0].lower() and (position or not starts_with_reasoning):
            continue
        if not opening and code.contains(start, position):
            continue
        if not (tag[0][1] == "/" or "final" in tag[0]):
            if not opening or _MID_SENTENCE.match(text, opening.start()):
                opening = tag
            continue
        if opening:
            answer.append(text[position : opening.start()])
            reasoning.append(text[opening.end() : start])
        else:
            reasoning += [*answer, text[position:start]]
            answer.clear()
        is_first_block, position, opening = not position, end, None
        if is_first_block and _is_json(text[end:]):
            break
    if opening and not _MID_SENTENCE.match(text, opening.start()):
        answer.append(text[position : opening.start()])
        reasoning.append(text[opening.end() :])
    elif position:
        answer.append(text[position:])
    else:
        return SplitText(text, "")
    return SplitText("".join(answer).strip(), join_reasoning(*reasoning))


def join_reasoning(*parts: str) -> str:
    """Join the non-blank `parts` as paragraphs."""
    return "\n\n".join(filter(None, map(str.strip, parts)))


def _is_quoted(text: str, start: int, end: int) -> bool:
    """A quote that follows a word closes a quotation of the reasoning, and does not open one."""
    is_opening_quote = start < 2 or text[start - 2].isspace() or text[start - 2] in "([{*"
    return is_opening_quote and text[start - 1 : start] + text[end : end + 1] in _QUOTE_PAIRS


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text, strict=False)
    except ValueError, RecursionError:
        return False
    return True


class _CodeIndex:
    """Finds Markdown code in a text, for queries at increasing offsets."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._spans: Iterator[tuple[int, int]] | None = None
        self._span = (0, 0)
        self._origin = 0

    def contains(self, offset: int, answer_start: int) -> bool:
        """Whether `offset` is in code that begins at or after `answer_start`."""
        if not offset:
            return False
        # Parsing restarts once, after the leading reasoning, whose backticks may be unbalanced.
        if self._spans is None or (answer_start and not self._origin):
            self._origin, self._span = answer_start, (0, 0)
            self._spans = _iter_code_spans(self._text[answer_start:])
        while self._origin + self._span[1] <= offset:
            self._span = next(self._spans, (len(self._text), len(self._text)))
        return answer_start <= self._origin + self._span[0] <= offset


def _iter_code_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of closed fenced blocks and of inline code, in order."""
    position, marker, block_start = 0, "", 0
    for fence in _FENCE.finditer(text):
        line = fence[0].strip()
        if not marker:
            marker, block_start = line[: len(line) - len(line.lstrip(line[0]))], fence.start()
        elif line.startswith(marker) and not line.strip(marker[0]):
            yield from _iter_inline_spans(text, position, block_start)
            yield block_start, fence.end()
            position, marker = fence.end(), ""
    yield from _iter_inline_spans(text, position, len(text))


def _iter_inline_spans(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    for line in text[start:end].split("\n"):
        opening = None
        for run in _BACKTICKS.finditer(line):
            if not opening:
                opening = run
            elif run[0] == opening[0]:
                yield start + opening.start(), start + run.end()
                opening = None
        start += len(line) + 1
