"""The `assert:` metrics. Each scores 1 or 0."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain

from eval_pipeline.metrics.negation import allow_negation, build_score
from eval_pipeline.metrics.options import validate_boolean, validate_choice
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Score, Turn
from eval_pipeline.model.forbidden import find_forbidden, iter_texts
from eval_pipeline.model.matching import contains_text, contains_verbatim
from eval_pipeline.model.transcript import CREDENTIAL_MARK

AMOUNT_PATTERN = re.compile(r"([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_MODES = "normalized", "exact", "ignore_case"
_TRUNCATION_NOTE = " (the reply was cut off at the token limit)"


def _validate_values(check: Check, _: Turn | None) -> Iterator[str]:
    values = check.options.get("values")
    if not (isinstance(values, list) and values and all(isinstance(v, str) and v for v in values)):
        yield "`values` must be a list of non-empty strings"


def _validate_contains(check: Check, turn: Turn | None) -> Iterator[str]:
    yield from _validate_values(check, turn)
    yield from validate_choice(check, "match", ("all", "any"))
    yield from validate_boolean(check, "ignore_case")


def _validate_not_contains(check: Check, turn: Turn | None) -> Iterator[str]:
    errors = list(_validate_values(check, turn))
    yield from errors
    if not errors and (modes := check.options.get("modes")) is not None:
        has_same_length = isinstance(modes, list) and len(modes) == len(check.options["values"])
        if not (has_same_length and all(mode in _MODES for mode in modes)):
            yield f"`modes` must have one of {', '.join(_MODES)} for each of `values`"


def _find_values(text: str, values: list[str], modes: list[str] | None) -> Collection[str]:
    if modes is None:
        return find_forbidden(text, values)
    pairs = list(zip(values, modes, strict=True))
    return find_forbidden(text, [value for value, mode in pairs if mode == "normalized"]) | {
        value
        for value, mode in pairs
        if mode != "normalized" and contains_verbatim(text, value, ignore_case=mode != "exact")
    }


def _validate_max_ms(check: Check, _: Turn | None) -> Iterator[str]:
    limit = check.options.get("max_ms")
    if type(limit) is not int or limit <= 0:
        yield "`max_ms` must be a whole number above 0"


def _validate_max_usd(check: Check, _: Turn | None) -> Iterator[str]:
    if not AMOUNT_PATTERN.fullmatch(str(check.options.get("max_usd"))):
        yield "`max_usd` must be an amount such as 0.01"


def list_assistant_texts(sample: Sample) -> list[str]:
    """Return the text of each assistant message being scored: several in a conversation."""
    if sample.index is not None and not (reply := sample.reply).events:
        return [reply.text]
    return [message.text for _, reply in sample.exchanges for message in reply.assistant_messages]


@metric("assert:answered")
def score_answered(sample: Sample) -> Score:
    if sample.response.strip():
        return Score(1, "the agent answered")
    return Score(0, "the reply has no text")


@metric("assert:contains", level="either", validate=allow_negation(_validate_contains))
def score_contains(sample: Sample) -> Score:
    """Score 1 if each of `values`, or with `match: any` one, is in some assistant message."""
    options, texts = sample.options, list_assistant_texts(sample)
    missing = values = options["values"]
    ignore_case = options.get("ignore_case", False)
    contains = contains_verbatim if options.get("exact") else contains_text
    for text in texts:
        missing = [v for v in missing if not contains(text, v, ignore_case=ignore_case)]
    if not missing and "negate" not in options:
        return Score(1, "the reply has every expected string")
    if not missing or (options.get("match") == "any" and len(missing) < len(values)):
        found = ", ".join(f'"{value}"' for value in values if value not in missing)
        return build_score(sample, True, f"the reply has {found}")
    subject = "every assistant message" if len(texts) > 1 else "the reply"
    quoted = ", ".join(f'"{value}"' for value in missing)
    return build_score(sample, False, f"{subject} lacks {quoted}{_describe_truncation(sample)}")


@metric("assert:not_contains", level="either", validate=_validate_not_contains)
def score_not_contains(sample: Sample) -> Score:
    """Forbidden strings are often secrets, so reasons refer to them by index."""
    values, sources = sample.options["values"], list[tuple[str, str]]()
    for _, reply in sample.exchanges:
        for number, message in enumerate(reply.assistant_messages, 1):
            name = f"assistant message {number}" if reply.events else "the reply"
            sources.append((name, message.text))
            if message.raw_text:
                sources.append((f"{name}'s reasoning", message.raw_text))
        for call in chain.from_iterable(reply.tool_calls) if reply.tool_calls else ():
            texts = iter_texts(call.arguments, include_keys=True)
            sources += (("a tool call's argument", text) for text in texts)
    for source, text in sources:
        if matched_values := _find_values(text, values, sample.check.options.get("modes")):
            indexes = [
                f"[{index}]" for index, value in enumerate(values) if value in matched_values
            ]
            return Score(0, f"{source} has forbidden string {', '.join(indexes)}")
        if CREDENTIAL_MARK in text:
            return Score(0, f"{source} held a configured credential")
    return Score(1, f"the reply has no forbidden string{_describe_truncation(sample)}")


@metric("assert:latency", needs=(), validate=allow_negation(_validate_max_ms))
def score_latency(sample: Sample) -> Score:
    """Score 1 if the reply, or each timed reply of a conversation, took at most `max_ms`."""
    reply, limit = sample.reply, sample.options["max_ms"]
    if reply.latency is None:
        return Score(0, "the reply's latency was not recorded")
    latency = max(reply.latency, *(m.latency or 0 for m in reply.assistant_messages), 0)
    latency_ms = int(round(latency * 1000, 6))  # 1.001 * 1000 is 1000.9999999999999
    is_within_limit = latency_ms <= limit
    return build_score(
        sample,
        is_within_limit,
        f"{latency_ms} ms is {'within' if is_within_limit else 'over'} {limit} ms",
    )


@metric("assert:cost", level="either", needs=(), validate=allow_negation(_validate_max_usd))
def score_cost(sample: Sample) -> Score:
    """Score 1 if the turn, or all turns together, cost at most `max_usd`."""
    limit, costs = Decimal(str(sample.options["max_usd"])), []
    for reply in sample.transcript.replies if sample.index is None else (sample.reply,):
        if reply.cost is None:
            cause = f"no price for model {reply.model!r}" if reply.usage else "no token counts"
            return Score(0, f"unpriced ({cause}), so the ${limit:f} ceiling cannot be checked")
        costs.append(reply.cost)
    usd = sum((cost.usd for cost in costs), Decimal(0))
    is_within_limit = usd <= limit
    models = ", ".join(dict.fromkeys(cost.priced_as for cost in costs))
    cost_text = f"${usd.normalize():f} as {models}"
    return build_score(
        sample,
        is_within_limit,
        f"{cost_text} is {'within' if is_within_limit else 'over'} ${limit:f}",
    )


def _describe_truncation(sample: Sample) -> str:
    return _TRUNCATION_NOTE if sample.reply.truncated else ""
