import csv
import datetime
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pandas
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from eval_pipeline.formats.table.readers.header import ColumnSpec
from eval_pipeline.formats.table.readers.number_formats import format_number
from eval_pipeline.formats.table.readers.rows import read_rows
from eval_pipeline.model import InputError
from eval_pipeline_tests.formats.table.support import (
    get_table_error,
    load_table_suite,
    write_file,
    write_workbook,
)

ROWS = [
    ["question", "expected"],
    ["Bond?", "007"],
    ["Version, please; now", "1.10"],
    ['Say "hi"\non two lines', "NA"],
    ["Größe?", "null"],
]
COLUMN_SPEC = ColumnSpec({"q": ["question"], "a": ["expected"]}, ["q"])


def as_csv(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def read_pairs(source, **options):
    return [
        [r.cells["q"], r.cells.get("a")] for r in read_rows(source, COLUMN_SPEC, **options).rows
    ]


CSV_VARIANTS = {
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "byte-order mark": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL),
    "windows line ends": as_csv().replace("\n", "\r\n"),
    "old mac line ends": as_csv().replace("\n", "\r"),
    "title": "Question\nExported on 2 May, by Ana\n\n" + as_csv(),
    "excel's hint": "sep=;\n" + as_csv(delimiter=";"),
    "blank rows": as_csv([[], ROWS[0], ["", ""], *ROWS[1:], [" "], []]),
    "spaces": as_csv([[f" {cell}\u00a0" for cell in row] for row in ROWS]),
    "spaces around quotes": as_csv(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "header's case": as_csv([["QUESTION", " Expected: "], *ROWS[1:]]),
    "empty columns": as_csv([["", *row, "", ""] for row in ROWS]),
    "joined files": as_csv(ROWS[:3]) + as_csv([ROWS[0], *ROWS[3:]]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_identical_cases(variant):
    path = write_file("saved.csv", CSV_VARIANTS[variant].encode())
    assert read_pairs(path) == ROWS[1:]
    assert (
        load_table_suite(path).cases
        == load_table_suite(write_file("clean.csv", as_csv().encode())).cases
    )


def test_every_format_preserves_cell_text():
    frame = pandas.DataFrame(ROWS[1:], columns=ROWS[0])
    frame.to_parquet("cases.parquet")
    frame.to_json("cases.jsonl", orient="records", lines=True)
    write_file("cases.tsv", as_csv(delimiter="\t").encode())
    titled = write_workbook([["Our cases"], [], *ROWS], lambda sheet: sheet.merge_cells("A1:B1"))
    for source in (
        frame,
        frame.set_index("question"),
        "cases.parquet",
        "cases.jsonl",
        "cases.tsv",
        titled,
    ):
        assert read_pairs(source) == ROWS[1:]


@given(
    st.lists(st.lists(st.text('ab ,;|\t\n"0.é'), min_size=2, max_size=2), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_csv_writer_output_round_trips(rows, delimiter, quoting):
    write_file("any.csv", as_csv([ROWS[0], *rows], delimiter=delimiter, quoting=quoting).encode())
    actual = [[r.cells.get(f, "") for f in "qa"] for r in read_rows("any.csv", COLUMN_SPEC).rows]
    assert actual == [cells for row in rows if any(cells := [cell.strip() for cell in row])]


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.csv", "question,expected\nGröße,1".encode("cp1252"), "a.csv:2: not UTF-8"),
        ("a.csv", as_csv().encode("utf-16-le"), "save the file as UTF-8"),
        (
            "a.csv",
            'question,expected\na,b\n"open,c\nd,e\n',
            "row 3: a cell that starts with a quote",
        ),
        ("a.csv", 'question,expected\n"a" "b",c\n', "row 2: a cell that starts with a quote"),
        ("a.csv", 'question,expected\n"a,b\nc,"d"\n', "row 2: a cell that starts with a quote"),
        ("a.csv", "question,expected\nWell, why?,b\n", "row 2: has 3 cells but the header has 2"),
        ("a.csv", "question,notes\na,b\nquestion,expected\nc,d\n", "rows 1 and 3 both look like"),
        ("a.csv", "question,expected,tag\na,b,\nWell, why?,b,\n", "row 3: has 4 cells"),
        ("a.csv", 'question;forbidden\na;["x", "y"\n', "a list must be JSON strings"),
        ("a.csv", "question,forbidden\na,top\u00a0secret\n", "invisible character U+00A0"),
        ("a.csv", "\n \n", "the table is empty"),
        ("a.csv", "question,expected\n", "a header but no cases"),
        ("a.jsonl", '{"question": "a"}\n[1]\n', "row 2: each line must be one JSON object"),
        ("a.jsonl", '[\n{"question": "a"}\n]', "starts a JSON array"),
        ("a.jsonl", '{"question": "a", "question": "b"}', "the key 'question' is repeated"),
        ("a.jsonl", '{"question":' + "[" * 5000 + "]" * 5000 + "}", "nested more than"),
        ("a.jsonl", '{"question": ["a"], "answer": "b"}', "must be text, not a list"),
        ("a.jsonl", '{"question": {"a": 1}, "answer": "b"}', "must be text, not a mapping"),
        ("a.xls", "x", "must be a .csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_table_error_names_cause(name, content, expected_error):
    assert expected_error in get_table_error(write_file(name, content))


def test_spaces_after_a_quote_inside_a_cell_are_kept():
    path = write_file("a.csv", 'question,expected\n"Say ""hi"" , then" ,b\n')
    assert read_pairs(path) == [['Say "hi" , then', "b"]]


def test_jsonl_values_keep_source_text():
    values = ["1.10", "1e3", "12345678901234567890", "true", '{"a": 1.10}', "null"]
    write_file("a.jsonl", "\n".join(f'{{"question": "q", "expected": {v}}}' for v in values))
    assert [answer for _, answer in read_pairs("a.jsonl")] == [*values[:-1], None]


def test_jsonl_keys_differing_only_in_case_are_ambiguous():
    lines = [{"question": "a", "expected": "b"}, {"question": "c", "Expected": "d"}]
    assert "could each be" in get_table_error(
        write_file("a.jsonl", "\n".join(map(json.dumps, lines)))
    )


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([7, None], ["7", None]),
        (numpy.array([1.1, numpy.nan], "float32"), ["1.1", None]),
        (pandas.array([7, None], "Int64"), ["7", None]),
        (pandas.to_datetime(["2024-03-01", None]), ["2024-03-01", None]),
        ([["a", "b"], []], ['["a", "b"]', None]),
    ],
)
def test_typed_columns_match_between_dataframe_and_parquet(column, expected):
    frame = pandas.DataFrame({"question": ["a", "b"], "expected": column})
    frame.to_parquet("a.parquet")
    assert read_pairs(frame) == read_pairs("a.parquet") == [["a", expected[0]], ["b", expected[1]]]


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (7, "000", "007"),
        (1.1, "0.00", "1.10"),
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (0.125, "0%", "13%"),
        (2.675, "0.00", "2.68"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (1.5, "0.0##", "1.5"),
    ],
)
def test_xlsx_number_is_read_as_displayed(value, number_format, expected):
    assert format_number(value, number_format) == expected
    name = write_workbook(
        [ROWS[0], ["q", value]], lambda s: setattr(s["B2"], "number_format", number_format)
    )
    assert read_pairs(name) == [["q", expected]]


@pytest.mark.parametrize(
    ("value", "number_format", "expected_error"),
    [
        ("#REF!", "General", "holds the error #REF!"),
        ("=A2", "General", "is a formula with no saved result"),
        (4111111111111111, "General", "is a number of over 15 digits"),
        (0.5, "# ?/?", "is a number in the format '# ?/?'"),
    ],
)
def test_unreadable_cell_is_rejected_only_in_used_column(value, number_format, expected_error):
    def set_number_format(sheet):
        sheet["B2"].number_format = number_format

    used = write_workbook([ROWS[0], ["q", value]], set_number_format)
    assert f"row 2, column 'expected': {expected_error}" in get_table_error(used)
    assert read_pairs(write_workbook([["question", "notes"], ["q", value]], set_number_format)) == [
        ["q", None]
    ]


def rewrite_workbook(name, old, new, added=()):
    with zipfile.ZipFile(name) as source:
        parts = {member: source.read(member) for member in source.namelist()} | dict(added)
    assert any(old in content for content in parts.values())
    with zipfile.ZipFile("other.xlsx", "w") as target:
        for member, content in parts.items():
            target.writestr(member, content.replace(old, new))
    return "other.xlsx"


def test_formula_reads_as_saved_result():
    name = write_workbook([ROWS[0], ["q", "=6*7"]])
    assert read_pairs(rewrite_workbook(name, b"</f><v>", b"</f><v>42")) == [["q", "42"]]


def test_formula_is_empty_only_with_saved_empty_result():
    name, formula = write_workbook([ROWS[0], ["q", "=A1"]]), b"><f>A1</f><v></v>"
    assert read_pairs(rewrite_workbook(name, formula, b' t="str"' + formula)) == [["q", None]]
    assert "no saved result" in get_table_error(
        rewrite_workbook(name, formula, b' t="str"><f>A1</f>')
    )


def test_unordered_cells_are_read_and_unordered_rows_are_rejected():
    swapped = rewrite_workbook(write_workbook([ROWS[0], ["a", "b"]]), b'r="A2"', b'r="C2"')
    assert read_rows(swapped, COLUMN_SPEC).rows[0].cells == {"a": "b"}
    assert "row 2 comes after row 2" in get_table_error(
        rewrite_workbook(write_workbook(ROWS), b'row r="3"', b'row r="2"')
    )


def test_shared_strings_runs_and_escapes():
    strings = (
        "<si><r><t>a </t></r><r><rPr><b/></rPr><t>b</t></r><rPh><t>guide</t></rPh></si>"
        "<si><t>x_x000D_\ny _x005F_x000D_ x005F_</t></si>"
    )
    name = rewrite_workbook(write_workbook([ROWS[0], [0, 1]]), b't="n"', b't="s"')
    kind = f'<Override PartName="/s.xml" ContentType="{SHARED_STRINGS}"/></Types>'.encode()
    added = {"s.xml": f'<sst xmlns="{SHEET_MAIN_NS}">{strings}</sst>'.encode()}
    name = rewrite_workbook(name, b"</Types>", kind, added)
    assert read_pairs(name) == [["a b", "x\ny _x000D_ x005F_"]]


def test_autofilter_is_ignored_and_dtd_is_rejected():
    filtered = (
        b'</sheetData><autoFilter ref="A1:B5"><filterColumn colId="0"><customFilters>'
        b'<customFilter operator="notEqual" val="x"/></customFilters></filterColumn></autoFilter>'
    )
    assert read_pairs(rewrite_workbook(write_workbook(ROWS), b"</sheetData>", filtered)) == ROWS[1:]
    declared = b'<!DOCTYPE worksheet [<!ENTITY a "b">]><worksheet '
    assert "a DTD is not allowed" in get_table_error(
        rewrite_workbook(write_workbook(ROWS), b"<worksheet ", declared)
    )


def test_locale_date_format_is_not_read_as_number():
    name = write_workbook(
        [ROWS[0], ["q", 45352]], lambda s: setattr(s["B2"], "number_format", "0.00")
    )
    name = rewrite_workbook(name, b'numFmtId="2"', b'numFmtId="31"')
    assert "in the format 'no. 31', which is not read" in get_table_error(name)


def test_wrong_declared_dimension_loses_no_rows():
    assert read_pairs(rewrite_workbook(write_workbook(ROWS), b"A1:B5", b"A1:A2")) == ROWS[1:]


def test_date_reads_as_iso_and_warns_if_displayed_differently():
    rows = [ROWS[0], ["q", datetime.date(2024, 3, 1)]]
    assert read_rows(write_workbook(rows), COLUMN_SPEC).warnings == []
    table = read_rows(
        write_workbook(rows, lambda s: setattr(s["B2"], "number_format", "d-mmm")), COLUMN_SPEC
    )
    assert table.rows[0].cells["a"] == "2024-03-01"
    assert "row 2, column 'expected': dates and times are read like" in table.warnings[0]


def test_vertically_merged_cell_applies_to_each_row():
    name = write_workbook(
        [ROWS[0], ["a", "yes"], ["b"], ["c"]], lambda sheet: sheet.merge_cells("B2:B3")
    )
    assert read_pairs(name) == [["a", "yes"], ["b", "yes"], ["c", None]]
    assert read_pairs(rewrite_workbook(name, b"B2:B3", b"B2:XFD1048576"))[-1] == ["c", "yes"]


@pytest.mark.parametrize("block_bytes", [1, 7, 50])
def test_streamed_workbook_keeps_merged_cells_and_row_limit(monkeypatch, block_bytes):
    rows = [ROWS[0], ["a", "yes"], ["b"], ["c"]]
    name = write_workbook(rows, lambda sheet: sheet.merge_cells("B2:B3"))
    prefix = "eval_pipeline.formats"
    monkeypatch.setattr(f"{prefix}.input_file.MAX_BUFFERED_FILE_BYTES", 0)
    monkeypatch.setattr(f"{prefix}.table.readers.xlsx_package.MAX_BUFFERED_FILE_BYTES", 0)
    monkeypatch.setattr(f"{prefix}.table.readers.worksheet.BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(f"{prefix}.table.readers.workbook.MAX_CASES", 3)
    assert read_pairs(name) == [["a", "yes"], ["b", "yes"], ["c", None]]
    monkeypatch.setattr(f"{prefix}.table.readers.workbook.MAX_CASES", 2)
    with pytest.raises(InputError, match="more than the limit"):
        read_pairs(name)


def test_worksheet_is_autodetected_unless_several_match():
    def make_sheet_adder(title, state="visible"):
        def add_sheet(first_sheet):
            sheet = first_sheet.parent.create_sheet(title)
            sheet.sheet_state = state
            for row in ROWS[:2]:
                sheet.append(row)

        return add_sheet

    assert read_pairs(write_workbook([["Read me"]], make_sheet_adder("Cases"))) == ROWS[1:2]
    assert read_pairs(write_workbook(ROWS, make_sheet_adder("Old", "hidden"))) == ROWS[1:]
    two_sheets = write_workbook(ROWS, make_sheet_adder("More"))
    assert "(worksheet 'Sheet', worksheet 'More'); choose one with --sheet" in get_table_error(
        two_sheets
    )
    assert read_pairs(two_sheets, sheet="more") == ROWS[1:2]
    assert "the worksheets are 'Sheet', 'More'" in get_table_error(two_sheets, sheet="x")


def test_decompressed_size_over_limit_is_rejected(monkeypatch):
    rows = [ROWS[0], *[["q" * 30_000, "a"]] * 10]
    pandas.DataFrame(rows[1:], columns=rows[0]).to_parquet("a.parquet")
    for module in "workbook", "parquet":
        monkeypatch.setattr(f"eval_pipeline.formats.table.readers.{module}.MAX_FILE_BYTES", 40_000)
    assert "unpacks to more than" in get_table_error(write_workbook(rows))
    assert "unpacks to more than" in get_table_error("a.parquet")


def test_reading_a_csv_imports_no_heavy_library():
    write_file("a.csv", as_csv().encode())
    code = (
        "import sys; from eval_pipeline.formats.load import Inputs, load_suites;"
        "load_suites(Inputs(files=['a.csv'], agent='json:dumps'));"
        "print({'pandas', 'pyarrow', 'openpyxl', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_text_in_any_encoding(encoding):
    table = pyarrow.Table.from_pylist([dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]])
    pyarrow.parquet.write_table(table, "a.parquet", use_dictionary=False, column_encoding=encoding)
    assert read_pairs("a.parquet") == ROWS[1:]


def test_parquet_metadata_that_aborts_pyarrow_is_rejected():
    pyarrow.parquet.write_table(pyarrow.table({"input": ["q"]}), "a.parquet", store_schema=False)
    optional, required = b"\x25\x02\x18\x05input", b"\x25\x00\x18\x05input"
    content = Path("a.parquet").read_bytes()
    assert optional in content
    assert "not a readable" in get_table_error(
        write_file("a.parquet", content.replace(optional, required))
    )


def test_out_of_range_parquet_date_is_rejected():
    dates = pyarrow.array([2**30], pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"input": ["q"], "expected": dates}), "a.parquet")
    assert "a.parquet: not a readable Parquet file" in get_table_error("a.parquet")
