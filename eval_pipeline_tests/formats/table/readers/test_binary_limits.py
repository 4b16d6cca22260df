"""Oversized and damaged parts of XLSX and Parquet files, under a memory and CPU cap."""

import subprocess
import sys
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from eval_pipeline.formats.table.readers.parquet import read_parquet_grid
from eval_pipeline_tests.formats.table.support import write_workbook
from eval_pipeline_tests.formats.test_limits import MIB, run_cli_with_limits

STYLES, SHEET, WORKBOOK = "xl/styles.xml", "xl/worksheets/sheet1.xml", "xl/workbook.xml"


def write_padded_workbook(part, end_tag, padding, compression=zipfile.ZIP_DEFLATED):
    with (
        zipfile.ZipFile(write_workbook([["input", "expected"], ["q", 7]])) as source,
        zipfile.ZipFile("padded.xlsx", "w", compression, compresslevel=1) as target,
    ):
        assert end_tag in source.read(part).decode()
        for name in source.namelist():
            content = source.read(name).decode()
            if name == part:
                content = content.replace(end_tag, padding + end_tag, 1)
            target.writestr(name, content)
    return "padded.xlsx"


@pytest.mark.parametrize(
    ("part", "end_tag", "element", "size_mib", "expected_error"),
    [
        (STYLES, "</fonts>", f'<font><name val="{"a" * 40}"/></font>', 40, None),
        (STYLES, "</cellXfs>", "<xf/>", 40, "than a workbook can hold"),
        (WORKBOOK, "</sheets>", "<sheet/>", 40, "more than 100,000 entries"),
        ("[Content_Types].xml", "</Types>", "<Default/>", 4, None),
        ("xl/_rels/workbook.xml.rels", "</Relationships>", "<a/>", 2, None),
        (SHEET, "</sheetData>", "<a>", 40, "100 levels deep"),
    ],
)
def test_oversized_xlsx_part(part, end_tag, element, size_mib, expected_error):
    padding = element * (size_mib * MIB // len(element))
    code, message = run_cli_with_limits("validate", write_padded_workbook(part, end_tag, padding))
    assert code == (2 if expected_error else 0), message
    assert (expected_error or "") in message


def test_xlsx_with_many_distinct_tags():
    padding = "".join(f"<a{index}/>" for index in range(50_000))
    code, message = run_cli_with_limits(
        "validate", write_padded_workbook(STYLES, "</fonts>", padding)
    )
    assert code == 2 and "distinct XML names" in message


def test_xlsx_with_unbounded_compression():
    code, message = run_cli_with_limits(
        "validate", write_padded_workbook(STYLES, "</fonts>", "", zipfile.ZIP_BZIP2)
    )
    assert code == 2 and "not compressed with Deflate" in message


FOOTER_SWEEP = """
import contextlib, pathlib, resource
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from eval_pipeline.formats.table.readers.parquet import read_parquet_grid
from eval_pipeline.model import InputError

content = pathlib.Path("a.parquet").read_bytes()
footer_length = int.from_bytes(content[-8:-4], "little")
for offset in range(len(content) - 8 - footer_length, len(content) - 8):
    for mask in 1, 2, 16, 255:
        damaged = bytearray(content)
        damaged[offset] ^= mask
        pathlib.Path("b.parquet").write_bytes(damaged)
        with contextlib.suppress(InputError):
            grid = read_parquet_grid("b.parquet")
            list(grid.iter_rows(grid.header_candidates[0], [0]))
"""


def test_damaged_parquet_footer_beside_a_huge_unused_column():
    notes = pyarrow.array(["x" * MIB] * 20)
    table = pyarrow.table(
        {
            "input": ["q"] * 280,
            "expected": ["a"] * 280,
            "notes": pyarrow.chunked_array([notes] * 14),
        }
    )
    options = {"use_dictionary": False, "store_schema": False, "write_batch_size": 10}
    pyarrow.parquet.write_table(table, "a.parquet", compression="zstd", **options)
    assert run_cli_with_limits("validate", "a.parquet")[0] == 0
    result = subprocess.run([sys.executable, "-c", FOOTER_SWEEP], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("data_page_version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [False, True])
@pytest.mark.parametrize("row_count", [0, 500])
def test_parquet_page_layouts(data_page_version, use_dictionary, row_count):
    questions = [f"q{index}" for index in range(row_count)]
    pyarrow.parquet.write_table(
        pyarrow.table({"input": pyarrow.array(questions, "string")}),
        "a.parquet",
        data_page_version=data_page_version,
        use_dictionary=use_dictionary,
        row_group_size=200,
        data_page_size=64,
        write_batch_size=16,
        write_page_index=True,
    )
    grid = read_parquet_grid("a.parquet")
    assert [cells[0] for _, cells in grid.iter_rows(grid.header_candidates[0], [0])] == questions
