import textwrap
from pathlib import Path

import openpyxl
import pytest

from eval_pipeline import InputError
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return name


def write_workbook(rows, modify_sheet=lambda sheet: None, name="cases.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    modify_sheet(book.active)
    book.save(name)
    return name


def echo_question(question):
    return question


def load_table_suite(source, agent=echo_question, **options):
    source_options = {"files": [source]} if isinstance(source, str) else {"frame": source}
    [suite] = load_suites(Inputs(agent=agent, **source_options, **options))
    return suite


def get_table_error(source, **options):
    with pytest.raises(InputError) as raised:
        load_table_suite(source, **options)
    return str(raised.value)


def get_case_statuses(evaluated):
    """Return the status of each case's last result."""
    return dict(zip(evaluated.results["case"], evaluated.results["status"], strict=True))
