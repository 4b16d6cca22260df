"""Turns Inspect's `choices` and `target` into a lettered question and a pattern for its answer."""

import contextlib
import re
from string import ascii_uppercase

from eval_pipeline.formats.table.readers.cells import ListCell, format_cell
from eval_pipeline.formats.table.schema.structured_cells import load_cell_value


def translate_choices(cells: dict[str, str]) -> None:
    """Replace `choices` and `expected` in `cells` with a longer `input` and a `regex`.

    Raises:
        ValueError: A choice is empty, or the target names none of the choices.
    """
    choices = _parse_choices(cells.pop("choices"))
    if "input" not in cells:
        return
    letters = ascii_uppercase[: len(choices)]
    targets = _parse_targets(cells.pop("expected"), choices) if "expected" in cells else []
    options = "\n".join(f"{letter}) {text}" for letter, text in zip(letters, choices, strict=True))
    answer = (
        "the letters of all correct options, in alphabetical order and separated by commas"
        if len(targets) > 1
        else "the letter of the correct option"
    )
    suffix = f'\n\n{options}\n\nEnd your reply with a line that has "ANSWER:" and {answer}.'
    cells["input"] = _append_to_question(cells["input"], suffix)
    if targets:
        if "regex" in cells:
            raise ValueError("cannot be combined with regex")
        cells["regex"] = _build_answer_pattern(targets, choices)


def _parse_choices(cell: str) -> list[str]:
    items = cell.split(",") if "," in cell else cell.split()
    if cell.startswith("["):
        items = load_cell_value(cell, list, '["Paris", "Lyon"]')
    choices = [str(format_cell(item)) for item in items]
    while choices and not choices[-1]:
        choices.pop()
    if not all(choices) or not 0 < len(choices) <= len(ascii_uppercase):
        raise ValueError(f"must be 1 to {len(ascii_uppercase)} choices, none of them empty")
    return choices


def _parse_targets(cell: str, choices: list[str]) -> list[int]:
    """Return the sorted indexes of the choices that `cell` names, by letter or else by text."""
    letters = list(ascii_uppercase[: len(choices)])
    if isinstance(cell, ListCell):
        targets = list(cell.items)
    else:
        targets = [cell] if cell in choices else re.split(r"[,\s]+", cell)
    for target in targets:
        if target not in choices and target.upper() not in letters:
            raise ValueError(
                f"the target {cell[:60]!r} is not a letter from A to {letters[-1]}, or a choice"
            )
        # Other datasets give the correct choice as an index, which can also be a choice's text.
        if re.fullmatch(r"[0-9]", target) and int(target) <= len(choices):
            raise ValueError(f"the target {target!r} could be an index or a choice; use its letter")
    return sorted(
        {
            choices.index(t) if t in choices and t not in letters else letters.index(t.upper())
            for t in targets
        }
    )


def _append_to_question(cell: str, suffix: str) -> str:
    messages = []
    with contextlib.suppress(ValueError):
        messages = load_cell_value(cell, list, "")
    if not (messages and isinstance(last := messages[-1], dict) and "role" in last):
        return cell + suffix
    if last["role"] != "user" or not isinstance(last.get("content"), str):
        raise ValueError("needs an input that ends with a user message of plain text")
    return format_cell([*messages[:-1], last | {"content": last["content"] + suffix}])


def _build_answer_pattern(targets: list[int], choices: list[str]) -> str:
    """Match a reply that is the answer alone, or whose last `ANSWER:` line has it."""
    answer = r"[,\s]+".join(ascii_uppercase[index] for index in targets)
    if len(targets) == 1:
        answer += rf"(?:[).:]\s*{re.escape(choices[targets[0]])})?"
    last_line = rf"ANSWER\**:[\s*(]*+{answer}[*).\t\r ]*+(?:\n|\Z)(?!.*?ANSWER\**:)"
    return rf"(?is)\A[\s*(]*+{answer}[\s*).]*+\Z|{last_line}"
