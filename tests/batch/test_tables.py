"""The formats of `completiond score`, with no server."""

import csv
import datetime
import json
import tracemalloc
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from completiond import StartupError
from completiond.batch.tables import files
from completiond.batch.tables.table import Column, Source

NAMES = ["id", "text"]
CELLS = [["007", 'Café, "au" lait; a, b'], ["8", "two\nlines"], ["9", " =1+1"]]
CLEAN = 'id,text\n007,"Café, ""au"" lait; a, b"\n8,"two\nlines"\n9, =1+1\n'
TABS = 'id\ttext\r\n007\tCafé, "au" lait; a, b\r\n8\t"two\nlines"\r\n9\t =1+1\r\n'


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, wanted=("text",), **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with closing(files.read(Source(Path(name), wanted, **options))) as table:
        return [column.name for column in table.columns], list(table)


def cells_of(*arguments, **options):
    names, rows = read(*arguments, **options)
    assert [row.problem for row in rows] == [None] * len(rows)
    return names, [row.cells for row in rows]


def convert(source, destination):
    with closing(files.read(Source(Path(source), ["text"]))) as table:
        files.write(Path(destination), table.columns, (row.cells for row in table))


def save_book(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return book


SAVED = {
    "clean.csv": CLEAN,
    "bom.CSV": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "unicode.txt": TABS.encode("utf-16"),
    "tabs.tsv": TABS,
    "semicolons.csv": 'sep=;\nid;text\n007;"Café, ""au"" lait; a, b"\n8;"two\nlines"\n9; =1+1',
    "title.csv": "Study 1, items\n\n" + CLEAN,
    "wide-title.csv": "Study 1, items, May\n" + CLEAN,
    "padded-title.csv": "Study 1,\n,\n" + CLEAN,
    "empty-rows.csv": CLEAN.replace("\n8", "\n\n,\n \n8") + "\n\n",
    "old-mac.csv": CLEAN.replace("text\n", "text\r"),
    "spaces.csv": 'id, text\n007, "Café, ""au"" lait; a, b"\n8, "two\nlines"\n9, " =1+1"\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_is_the_clean_table(name):
    assert cells_of(name, SAVED[name], wanted=["Text"]) == (NAMES, CELLS)


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_text_comes_back_from_every_format(ending):
    awkward = [["=A1", "a\r\nb\x0b\x00 _x0041_"], ["#N/A", "1e5"], ["-0", "x" * 20_000]]
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([NAMES, *CELLS, *awkward])
    convert("t.csv", f"out.{ending}")
    assert cells_of(f"out.{ending}") == (NAMES, CELLS + awkward)


def test_one_column_and_plain_lines_keep_their_commas():
    lines = ["Hello, world", '"Hi," he said', "a; b"]
    expected = (["text"], [[line] for line in lines])
    assert cells_of("t.csv", "\n".join(["text", *lines])) == expected
    assert cells_of("t.txt", "\r\n\r\n".join(lines)) == expected
    assert cells_of("t.csv", 'text\n""\n\na\n')[1] == [[""], ["a"]]


def test_a_bad_row_keeps_its_cells_and_spares_the_next():
    _, rows = read("t.csv", 'id,text\n1,a, b\n2\n3,"open\n4,d\n5,"e"\n')
    assert [row.cells for row in rows] == [
        ["1", "a"],
        ["2", None],
        ["3", '"open'],
        ["4", "d"],
        ["5", "e"],
    ]
    assert [row.problem for row in rows] == [
        'The header has 2 cells, but this row has 3. Left over: [" b"]',
        "The header has 2 cells, but this row has 1.",
        "A quotation mark is not closed, or not doubled.",
        None,
        None,
    ]


def test_stray_marks_and_tabs_lose_no_row():
    rows = [["1", '"Go on'], ["2", "b"], ["3", 'and stop."']]
    assert cells_of("t.tsv", "\n".join(map("\t".join, [NAMES, *rows]))) == (NAMES, rows)
    lines = ["One.", "some\ttext", "Two."]
    assert cells_of("t.txt", "\n".join(lines))[1] == [[line] for line in lines]
    with pytest.raises(StartupError, match="If row 2 is the header"):
        read("t.csv", "Study 1, items\n" + CLEAN)


def test_an_escaped_emoji_in_a_workbook_is_one_character():
    save_book(items=[["text"], ["_xD83C__xDF75_"], ["a_xD83C_"]])
    assert cells_of("t.xlsx")[1] == [["🍵"], ["a\ufffd"]]


def test_no_digit_is_lost_in_parquet():
    Path("t.jsonl").write_text('{"text":"a","n":9007199254740993}\n{"text":"b","n":0.5}')
    convert("t.jsonl", "out.parquet")
    assert cells_of("out.parquet")[1] == [["a", "9007199254740993"], ["b", "0.5"]]
    table = pa.table({"text": ["a"], "at": pa.array([123_456_789], pa.time64("ns"))})
    pq.write_table(table, "t.parquet")
    convert("t.parquet", "out.parquet")
    assert pq.read_table("out.parquet").equals(table)


def test_jsonl_keeps_its_values_and_gains_late_keys():
    lines = ['{"text":"a","n":123456789012345678901234567890}', "{oops", '{"text":"\\ud83d"}']
    names, rows = read("t.jsonl", "\n".join([*lines, '{"tags":[1,{"b":null}],"text":"b"}']))
    assert names == ["text", "n", "tags"]
    assert [row.problem and row.problem[:6] for row in rows] == [None, "Line 2", "Line 3", None]
    assert rows[1].problem.endswith("{oops")
    convert("t.jsonl", "out.jsonl")
    first, *_, last = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert (first["n"], last["tags"]) == (123456789012345678901234567890, [1, {"b": None}])


def test_parquet_keeps_its_types_and_goes_into_every_format():
    table = pa.table(
        {
            "text": pa.array(["a", "b"]).dictionary_encode(),
            "small": pa.array([1, None], pa.int8()),
            "large": pa.array([2**64 - 1, 0], pa.uint64()),
            "price": [Decimal("1.10"), None],
            "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
            "never": pa.array([2**60, None], pa.timestamp("us")),
            "day": [datetime.date(2024, 2, 1), None],
            "nested": [{"a": [1.5], "b": b"\xff"}, None],
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "nothing": [None, None],
        }
    )
    pq.write_table(table, "t.parquet")
    convert("t.parquet", "out.parquet")
    assert pq.read_table("out.parquet").equals(pq.read_table("t.parquet"))
    for name in ("out.csv", "out.jsonl", "out.xlsx"):
        convert("t.parquet", name)
        first = cells_of(name)[1][0]
        assert str(first[2]) == str(2**64 - 1)
        assert "22:13:20.123456789" in first[4]
        assert str(first[6]) == "2024-02-01"


def test_a_column_of_mixed_types_is_text_in_parquet_and_no_name_is_lost():
    save_book(a=[["text", "n", "n", "mixed"], ["a", 1, 1, 1], ["b", 2, 2.5, "x"]])
    convert("t.xlsx", "out.parquet")
    expected = {"text": ["a", "b"], "n": [1, 2], "n_3": [1.0, 2.5], "mixed": ["1", "x"]}
    assert pq.read_table("out.parquet").to_pydict() == expected


def test_a_workbook_as_people_make_it():
    day = datetime.date(2024, 2, 1)
    book = save_book(
        notes=[["Read me"]], items=[["Study 1"], [], ["id", "Text"], [7, "a"], [], [day, "b", "!"]]
    )
    book["items"]["A4"].number_format = "000"
    book.save("t.xlsx")
    assert cells_of("t.xlsx") == (["id", "Text", ""], [["007", "a", None], [day, "b", "!"]])
    save_book(one=[["text"], ["a"]], two=[["text"], ["b"]])
    assert cells_of("t.xlsx", sheet="Two")[1] == [["b"]]
    with pytest.raises(StartupError, match=r'"one", "two"\. Choose one with --sheet'):
        read("t.xlsx")
    with pytest.raises(StartupError, match='no sheet "three", only'):
        read("t.xlsx", sheet="three")


def test_added_text_is_no_formula_and_the_inputs_is_untouched():
    columns = [Column("text", {str}), Column("word", {str}, is_added=True), Column("n", {int})]
    for name in ("out.csv", "out.xlsx"):
        files.write(Path(name), columns, [["-a", "=1+1", -1]])
    assert cells_of("out.csv")[1] == [["-a", "'=1+1", "-1"]]
    cell = openpyxl.load_workbook("out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", "Title\n\nid;phrase é\n1;a, b, c", 'no column "text".* "id", "phrase é"'),
        ("t.csv", "id,kind\n1,text\n2,b", 'no column "text".* "id", "kind"'),
        ("t.csv", "Text\n\nid,text\n1,a", "Rows 1 and 3 .* could each be the header"),
        ("t.csv", CLEAN.encode("cp1252"), "Line 2 .* --encoding cp1252"),
        ("t.csv", "", "is empty"),
        ("t.jsonl", '[\n{"text": "a"},\n{"text": "b"}\n]', "one JSON object a line"),
        ("t.parquet", CLEAN, "as Parquet"),
        ("t.xlsx", CLEAN, "as a workbook"),
        ("t.xls", CLEAN, "should end in one of .csv"),
        ("absent.csv", None, "No such file"),
    ],
)
def test_a_file_that_cannot_be_read_is_told_why(name, content, words):
    with pytest.raises(StartupError, match=words):
        read(name, content)


def test_an_encoding_can_be_named():
    assert cells_of("t.csv", CLEAN.encode("cp1252"), encoding="cp1252") == (NAMES, CELLS)


def test_rows_are_not_held_in_memory():
    Path("t.csv").write_text("id,text\n" + f"1,{'x' * 1000}\n" * 5000)
    tracemalloc.start()
    try:
        convert("t.csv", "out.csv")
        assert tracemalloc.get_traced_memory()[1] < Path("out.csv").stat().st_size / 5
    finally:
        tracemalloc.stop()
