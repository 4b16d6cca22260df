"""The documented input limits, tested in a subprocess with memory and CPU limits."""

import os
import subprocess
import sys
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from eval_pipeline_tests.formats.table.support import write_file, write_workbook

MIB = 2**20
LIMITED_CLI_SCRIPT = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({1024 * MIB},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from eval_pipeline.cli.main import main
main()
"""
# Thread and memory pools scale with the host, and would count against the memory limit.
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
HEADER = "input,expected\n"
ROW = '<row><c t="inlineStr"><is><t>q</t></is></c><c><v>1</v></c></row>'


def run_cli_with_limits(*arguments):
    command = [sys.executable, "-c", LIMITED_CLI_SCRIPT, *arguments]
    result = subprocess.run(
        command,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=200,
    )
    return result.returncode, result.stderr


def write_sparse_file(name, size):
    with open(name, "wb") as file:
        file.truncate(size)
    return name


def build_alias_bomb(count):
    return "- &0 [x]\n" + "".join(f"- &{n + 1} [*{n}, *{n}]\n" for n in range(count))


def write_worksheet(rows, after=""):
    with (
        zipfile.ZipFile(write_workbook([["input", "expected"]])) as book,
        zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        for part in book.namelist():
            content = book.read(part).decode()
            target.writestr(part, content.replace("</sheetData>", f"{rows}</sheetData>{after}"))
    return "a.xlsx"


def write_parquet(**columns):
    table = pyarrow.table(columns)
    pyarrow.parquet.write_table(table, "a.parquet", compression="zstd", store_schema=False)
    return "a.parquet"


def build_repeated_array(text, count):
    return pyarrow.DictionaryArray.from_arrays([0] * count, [text])


def build_list_array(items):
    return pyarrow.ListArray.from_arrays([0, len(items)], items)


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ("validate a.yaml", 256 * MIB + 1),
        ("validate a.xlsx", 2**36),
        ("validate eval-pipeline.yaml", 2**36),
    ],
)
def test_oversized_file_exits_2(arguments, size):
    write_sparse_file(name := arguments.split()[-1], size)
    code, message = run_cli_with_limits(*arguments.split())
    assert code == 2 and f"{name}: larger than the limit of 256 MiB" in message


@pytest.mark.parametrize(
    "arguments",
    ["a.json", "a.csv", "a.jsonl", "a.parquet", "--eval-data a.yaml", "--eval-data a.json"],
)
def test_oversized_streamed_file_exits_2(arguments):
    write_sparse_file(name := arguments.split()[-1], 16 * 2**30 + 1)
    code, message = run_cli_with_limits("validate", *arguments.split())
    assert code == 2 and f"{name}: larger than the limit of 16 GiB" in message


ROWS, COLUMNS, UNPACKED = "1,000,000 rows", "16,384 columns", "unpacks to more than"
CASES, ALIASES = "1,000,000 cases", "aliases expand to more than"
OVER_LIMIT_INPUTS = {
    "yaml nesting": (lambda: write_file("a.yaml", b"- " * 10**6), "100 levels"),
    "yaml cases": (lambda: write_file("a.yaml", b"- {}\n" * 20_000_000), "1,000,000 items"),
    "yaml aliases": (lambda: write_file("a.yaml", build_alias_bomb(60)), ALIASES),
    "yaml aliases in all": (
        lambda: write_file("a.yaml", "---\n".join([build_alias_bomb(19)] * 9)),
        ALIASES,
    ),
    "yaml aliased text": (
        lambda: write_file("a.yaml", f"[&a {'q' * MIB}{', *a' * 5000}]"),
        ALIASES,
    ),
    "json mistakes": (
        lambda: write_file("a.json", b'[{"expectContains": [%s0]}]' % (b"0," * 10**6)),
        "[0]: has 1,000,003 invalid values",
    ),
    "json nesting": (lambda: write_file("a.json", b"[" * 10**7), "100 levels"),
    "json cases": (lambda: write_file("a.json", b"[%s{}]" % (b"{}," * 10**6)), ROWS),
    "json objects": (
        lambda: write_file("a.json", b'{"a": [%s{}]}' % (b"{}," * 6 * 10**6)),
        "000 objects",
    ),
    "json lists": (
        lambda: write_file("a.json", b'{"a": [%s[]]}' % (b"[]," * 3 * 10**7)),
        "a.json: too large for the available memory",
    ),
    "json conversations": (
        lambda: write_file("a.json", b'[{"conversation_group_id": "a"}%s]' % (b",{}" * 10**6)),
        CASES,
    ),
    "csv rows": (lambda: write_file("a.csv", HEADER.encode() + b"q,a\n" * 20_000_000), ROWS),
    "csv line": (lambda: write_sparse_file("a.csv", 300 * MIB), "a.csv:1: the line is longer"),
    "csv columns": (lambda: write_file("a.csv", b"input" + b",c" * 5_000_000), COLUMNS),
    "jsonl rows": (lambda: write_file("a.jsonl", b'{"input": "q"}\n' * 1_000_001), ROWS),
    "jsonl nesting": (lambda: write_file("a.jsonl", b'{"input":' + b"[" * 10**7), "100 levels"),
    "xlsx rows": (lambda: write_worksheet(ROW * 1_000_001), ROWS),
    "xlsx far row": (lambda: write_worksheet('<row r="900000000"><c><v>1</v></c></row>'), ROWS),
    "xlsx cells": (lambda: write_worksheet(f"<row>{'<c/>' * 20_000_000}</row>"), "more in one row"),
    "xlsx merged text": (
        lambda: write_worksheet(
            ROW.replace("q", "q" * MIB) + ROW * 5000,
            '<mergeCells><mergeCell ref="A2:A9999"/></mergeCells>',
        ),
        UNPACKED,
    ),
    "parquet rows": (lambda: write_parquet(input=pyarrow.nulls(1_000_001)), ROWS),
    "parquet repeated text": (
        lambda: write_parquet(input=build_repeated_array("q" * 900_000, 5000)),
        UNPACKED,
    ),
    "parquet repeated item": (
        lambda: write_parquet(
            input=["q"], contains=build_list_array(build_repeated_array("q" * 900_000, 5000))
        ),
        UNPACKED,
    ),
    "parquet empty items": (
        lambda: write_parquet(input=["q"], contains=build_list_array(pyarrow.nulls(34_000_000))),
        UNPACKED,
    ),
}


@pytest.mark.parametrize("scenario", OVER_LIMIT_INPUTS)
def test_input_over_limit_exits_2(scenario):
    write_input, expected_error = OVER_LIMIT_INPUTS[scenario]
    code, message = run_cli_with_limits("validate", write_input())
    assert code == 2 and expected_error in message


KEYS = ", ".join(["expectRefusal: true", *(f"k{n}: 1" for n in range(30_000))])
MANY_ERROR_INPUTS = {
    "aliased mistakes": f"[&a {{expectContains: [{'[], ' * 2000}]}}{', *a' * 2000}]",
    "unknown keys": f"[{{{KEYS}}}]",
    "merges": f"[{{<<: [{{{KEYS}}}{', {}' * 100_000}]}}]",
}


@pytest.mark.parametrize("scenario", MANY_ERROR_INPUTS)
def test_file_with_many_errors_exits_2(scenario):
    code, message = run_cli_with_limits(
        "validate", write_file("a.yaml", MANY_ERROR_INPUTS[scenario])
    )
    assert code == 2 and "[0].name: is required" in message


WITHIN_LIMIT_INPUTS = {
    "columns": lambda: write_file("a.csv", f"{HEADER.strip()}{',c' * 16_382}\nq,a"),
    "a long cell": lambda: write_file("a.csv", HEADER.encode() + b"q" * 20 * MIB + b",a"),
    "blank lines in a cell": lambda: write_file(
        "a.csv", b'input,forbidden\nq,"a%sb"' % (b"\n" * MIB)
    ),
}


@pytest.mark.parametrize("scenario", WITHIN_LIMIT_INPUTS)
def test_input_within_limits_validates(scenario):
    assert run_cli_with_limits("validate", WITHIN_LIMIT_INPUTS[scenario]())[0] == 0


def test_long_forbidden_string_stays_within_resource_limits():
    cases = write_file("a.csv", b"input,forbidden\nq," + b"a" * MIB)
    assert run_cli_with_limits("run", cases, "--agent", "json:dumps")[0] == 0
