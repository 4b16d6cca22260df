"""Groups a table's parsed rows by case, through a spool."""

from array import array
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec

from eval_pipeline.formats.spool import Spool
from eval_pipeline.formats.table.readers.rows import Row, Table
from eval_pipeline.formats.table.schema.explicit_checks import list_forbidden_strings
from eval_pipeline.formats.table.schema.row_parser import RowParser
from eval_pipeline.model import Json

MAX_REPEATS = 1000


class ParsedRow(NamedTuple):
    number: int
    values: Json


class RowGroups:
    """The rows of each case. The turns and tries of one case need not be adjacent.

    Construction consumes `rows`, and keeps only two indexes for each in memory. An item of `turns`
    counts as a row.

    Attributes:
        row_count: The number of non-empty rows.
        forbidden_strings: The values of the `not_contains` column.
        cell_errors: A message for each cell that could not be parsed.
        deferred_errors: Those messages for each of `optional_fields`, which a run may not use.
        fields: The fields that have a column, or a value in an item of `turns`.
        is_live: Whether an agent supplies the replies, instead of the table.
        repeat_count: The number of distinct values of `repeat`, or 1 if `is_live`.
    """

    def __init__(
        self,
        table: Table,
        rows: Iterator[Row],
        has_agent: bool,
        optional_fields: Collection[str] = (),
    ) -> None:
        parser = RowParser(table, has_agent, optional_fields)
        self.deferred_errors = parser.deferred_errors
        self.row_count = 0
        self.forbidden_strings: set[str] = set()
        self.cell_errors, self.fields = parser.errors, parser.fields
        self._table, self._spool = table, Spool()
        self._first_indexes = array("q")
        self._next_indexes = array("q")  # of the next row in the same case; 0 if none
        last_indexes: dict[object, int] = {}
        repeats: set[int] = set()
        encode_row = msgspec.json.Encoder().encode
        for row in rows:
            self.row_count += 1
            turns = parser.parse_row(row)
            key = _get_case_key(turns[0]) if turns else None
            last_index = last_indexes.get(key)
            for values in turns:
                if "repeat" in values and len(repeats) <= MAX_REPEATS:
                    repeats.add(values["repeat"])
                self.forbidden_strings.update(list_forbidden_strings(values))
                index = self._spool.append_block(encode_row((row.number, values)))
                self._next_indexes.append(0)
                if last_index is None:
                    self._first_indexes.append(index)
                else:
                    self._next_indexes[last_index] = index
                last_index = index
            if key is not None and last_index is not None:
                last_indexes[key] = last_index
        if len(repeats) > MAX_REPEATS:
            message = f"column {table.columns['repeat']!r} has over {MAX_REPEATS:,} distinct values"
            self.cell_errors.append(f"{table.source}: {message}")
        self.is_live = has_agent or not parser.has_recorded_replies
        self.repeat_count = 1 if self.is_live else max(1, len(repeats))
        self._repeat_numbers = {value: number for number, value in enumerate(sorted(repeats), 1)}

    def __iter__(self) -> Iterator[list[ParsedRow]]:
        """Yield each case's rows in table order. Cases are ordered by their first row."""
        decode_row = msgspec.json.Decoder(ParsedRow).decode
        for index in self._first_indexes:
            group = [decode_row(self._spool.read_block(index))]
            while index := self._next_indexes[index]:
                group.append(decode_row(self._spool.read_block(index)))
            yield group

    def split_tries(self, group: list[ParsedRow]) -> dict[int, list[ParsedRow]]:
        """Return the rows of one case by repeat, in ascending order.

        Repeats are numbered from 1 in the order of the table's values. An empty value is 1.
        """
        if not self._repeat_numbers:
            return {1: group}
        tries: dict[int, list[ParsedRow]] = {}
        for row in group:
            repeat = self._repeat_numbers.get(row.values.get("repeat", -1), 1)
            tries.setdefault(repeat, []).append(row)
        return dict(sorted(tries.items()))


def _get_case_key(values: Json) -> object:
    """Return what the rows of this row's case have in common, or None if it has only this row."""
    if "conversation" in values:
        return values["conversation"]
    if "repeat" not in values:
        return None
    return ("id", values["id"]) if "id" in values else ("input", values.get("input"))
