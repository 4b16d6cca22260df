"""Merges the tries of a case, which share questions and checks but not recorded replies."""

from collections.abc import Mapping
from typing import NamedTuple

from eval_pipeline.formats.table.readers.rows import Table
from eval_pipeline.formats.table.row_groups import ParsedRow
from eval_pipeline.formats.table.schema.columns import RECORDED_FIELDS
from eval_pipeline.formats.table.schema.recorded_replies import Exchange, build_exchange
from eval_pipeline.model import InputError, Json, Reply
from eval_pipeline.model.events import Event

_TRY_FIELDS = frozenset({"id", "repeat", "messages", "metadata", "failure", *RECORDED_FIELDS})


class TurnRow(NamedTuple):
    """One turn of a case.

    Attributes:
        number: The number of its row in the first try.
        values: Its values by field. `input` is always set.
        history: The messages before its question.
        replies: The recorded reply of each try, by repeat. It is empty if an agent is called.
    """

    number: int
    values: Json
    history: tuple[Event, ...]
    replies: dict[int, Reply]


def merge_tries(table: Table, tries: Mapping[int, list[ParsedRow]], live: bool) -> list[TurnRow]:
    """Return the turns of the case whose rows, in turn order, are `tries[repeat]`.

    Raises:
        InputError: The tries differ in a question, a check or their number of turns, or a row's
            `messages` cannot be used.
    """
    turns: list[TurnRow] = []
    for repeat, rows in tries.items():
        is_first_try = not turns
        if rows[-1].number != rows[0].number and "conversation" not in rows[0].values:
            message = f"row {rows[0].number} is already this try of the case"
            raise InputError(table.format_error(rows[-1].number, "repeat", message))
        if not is_first_try and len(rows) != len(turns):
            message = (
                f"has {len(rows)} turns, but the try in row {turns[0].number} has {len(turns)}"
            )
            raise InputError(table.format_error(rows[0].number, "repeat", message))
        for index, row in enumerate(rows):
            try:
                if len(rows) > 1 and "messages" in row.values:
                    raise ValueError("is a whole conversation, so its case must have one row")
                exchange = build_exchange(row.values, live)
            except ValueError as error:
                raise InputError(table.format_error(row.number, "messages", str(error))) from None
            if is_first_try:
                values = row.values | {"input": exchange.query}
                turns.append(TurnRow(row.number, values, exchange.history, {}))
            else:
                _merge_values(table, turns[index], row, exchange)
            if exchange.reply:
                turns[index].replies[repeat] = exchange.reply
    return turns


def _merge_values(table: Table, turn: TurnRow, row: ParsedRow, exchange: Exchange) -> None:
    """Add the checks of `row` that `turn` lacks. Raises InputError if they have different ones."""
    values = turn.values
    conflicts = [
        field
        for field, value in row.values.items()
        if field not in _TRY_FIELDS and values.setdefault(field, value) != value
    ]
    is_conversation = bool(exchange.reply and exchange.reply.events)
    if "messages" in row.values and not is_conversation:
        if (exchange.query, exchange.history) != (values["input"], turn.history):
            conflicts.append("messages")
    if conflicts:
        message = f"differs from row {turn.number}, which is another try of the same case"
        raise InputError(table.format_error(row.number, field, message) for field in conflicts)
    if not row.values.get("contexts"):  # the checks must suit the try that has none
        values.pop("contexts", None)
