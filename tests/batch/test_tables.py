"""The formats of `completiond score`, with no server."""

import csv
import datetime
import io
import json
import math
import re
import tracemalloc
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from completiond import StartupError
from completiond.batch.files.paths import File
from completiond.batch.questions.templates import unfit
from completiond.batch.tables import files, quoting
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
    with closing(files.read(Source(File.at(name), wanted, **options))) as table:
        return [column.name for column in table.columns], list(table)


def cells_of(*arguments, **options):
    names, rows = read(*arguments, **options)
    assert [row.problem for row in rows] == [None] * len(rows)
    return names, [row.cells for row in rows]


def write(path, columns, rows):
    with path.writing() as file:
        files.write(file, path, columns, rows)


def convert(source, destination):
    with closing(files.read(Source(File.at(source), ["text"]))) as table:
        write(File.at(destination), table.columns, (row.cells for row in table))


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


AWKWARD = ["def f():\n\treturn 1", "if a:\n\tb\n\tc", "a\tb", "a\n\nb", '"Hello."', 'a "b"', "a, b"]


@pytest.mark.parametrize("style", [{}, {"lineterminator": "\n"}, {"quoting": csv.QUOTE_ALL}])
@pytest.mark.parametrize("names", [["id", "text"], ["text", "id"], ["id", "text", "n"]])
def test_a_tsv_from_pythons_csv_has_the_cells_that_were_written(style, names):
    for text in AWKWARD:
        rows = [[each if name == "text" else "1" for name in names] for each in (text, "b")]
        csv.writer(file := io.StringIO(), delimiter="\t", **style).writerows([names, *rows])
        assert cells_of("t.tsv", file.getvalue()) == (names, rows)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello."', "b"],
        ['"Go on', "b", 'and stop."', "d"],
        ['"Well, yes."', '"No," he said.'],
        ['"Go on', 'and stop."', 'A 5" nail'],
    ],
)
def test_each_line_of_a_plain_tsv_is_a_row_as_typed(texts, end):
    rows = [[str(number), text] for number, text in enumerate(texts)]
    content = (2 * end).join(map("\t".join, [NAMES, *rows]))
    assert cells_of("t.tsv", content) == cells_of("t.txt", content) == (NAMES, rows)


@pytest.mark.parametrize(
    ("content", "line", "typed", "quoted"),
    [
        ('text\na\n"b\nc\nd"\n', 3, ["a", '"b', "c", 'd"'], ["a", "b\nc\nd"]),
        ('Title\n\nid\ttext\n1\t"a\n2\tb"\n', 4, ['"a', 'b"'], ["a\n2\tb"]),
        ('id\ttext\n1\t"a, b"\n', 2, ['"a, b"'], ["a, b"]),
        ('id\ttext\n\tz\n1\t"a\n\tb"\n', 3, ["z", '"a', 'b"'], ["z", "a\n\tb"]),
        ('id\ttext\n1\t"a ""b"""\n2\t"c"\n', 2, ['"a ""b"""', '"c"'], ['a "b"', "c"]),
    ],
)
def test_a_tsv_that_can_be_read_both_ways_needs_the_flag(content, line, typed, quoted):
    with pytest.raises(StartupError, match=rf"ine {line} of t.tsv .* --quoting none"):
        read("t.tsv", content)
    for way, texts in (("none", typed), ("csv", quoted)):
        assert [cells[-1] for cells in cells_of("t.tsv", quoting=way)[1]] == texts


def test_stray_marks_make_no_line_be_read_more_than_twice(monkeypatch):
    reader, fed = csv.reader, []

    def counting(lines, **options):
        return reader((fed.append(line) or line for line in lines), **options)

    monkeypatch.setattr(csv, "reader", counting)
    records = list(quoting.quoted_records(['5","tall\n'] * 500, ",", padded=False))
    assert ([record.cells for record in records], len(fed) <= 1000) == ([None] * 500, True)


@pytest.mark.parametrize("content", [CLEAN, TABS, "jsonl"])
def test_a_table_with_no_ending_is_read_as_what_it_is(content):
    if content == "jsonl":
        content = "\n".join(json.dumps(dict(zip(NAMES, row, strict=True))) for row in CELLS)
        assert cells_of("t.txt", content) == (NAMES, CELLS)
    assert cells_of("stdin", content) == (NAMES, CELLS)


def test_json_with_no_ending_is_never_taken_for_text():
    assert cells_of("stdin", '{"body": "a"}') == (["body"], [["a"]])
    assert cells_of("t.txt", '{"body": "a"}') == (["text"], [['{"body": "a"}']])
    with pytest.raises(StartupError, match="one JSON object a line"):
        read("stdin", json.dumps([{"text": "a"}], indent=2))


def test_a_cell_that_is_not_unicode_leaves_the_others_of_its_row():
    deep = "[" * 300 + "]" * 300
    lines = ['{"id": "b", "text": "Bad \\ud83d half."}', f'{{"id": "c", "\\udc00": {deep}}}']
    _, rows = read("t.jsonl", "\n".join(lines))
    assert [row.cells[0] for row in rows] == ["b", "c"]
    assert re.match(r'Line 1 has half a surrogate pair.* "text"', rows[0].problem)
    for ending in ("csv", "jsonl", "parquet", "xlsx"):
        convert("t.jsonl", f"out.{ending}")
        assert cells_of(f"out.{ending}")[1][0][:2] == ["b", '"Bad \\ud83d half."']


def test_infinities_are_kept():
    line = '{"text":"a","low":-Infinity,"all":[Infinity,{"none":NaN}]}\n'
    Path("t.jsonl").write_text(line)
    convert("t.jsonl", "out.jsonl")
    convert("t.jsonl", "out.parquet")
    assert (Path("out.jsonl").read_text(), cells_of("out.parquet")[1][0][1]) == (line, -math.inf)


def test_keys_that_differ_on_every_line_meet_a_limit_that_wide_lines_do_not():
    with pytest.raises(StartupError, match=r"By line 1002, .* 1000 more keys"):
        read("t.jsonl", "".join(f'{{"text": "a", "k{n}": 1}}\n' for n in range(5000)))
    assert len(read("t.jsonl", json.dumps(dict.fromkeys(range(5000))))[0]) == 5000


@pytest.mark.parametrize("kind", [pa.timestamp("ns", "UTC"), pa.duration("ns"), pa.time64("ns")])
def test_nanoseconds_are_kept_at_any_depth(kind):
    ticks = 1_123_456_789
    nested = {
        kind: ticks,
        pa.list_(kind): [ticks, None],
        pa.struct({"at": pa.large_list(kind), "n": pa.int8()}): {"at": [ticks], "n": 1},
        pa.map_(pa.string(), kind): [("k", ticks)],
    }
    arrays = [pa.array([value, None], each) for each, value in nested.items()]
    pq.write_table(pa.table([["a", "b"], *arrays], ["text", *"abcd"]), "t.parquet")
    convert("t.parquet", "out.parquet")
    assert pq.read_table("out.parquet").equals(pq.read_table("t.parquet"))
    convert("t.parquet", "out.jsonl")
    assert Path("out.jsonl").read_text().count("123456789") == 4


def test_a_workbooks_errors_and_unsaved_formulas_are_rows_that_cannot_be_scored():
    book = save_book(old=[["text"], ["a"]], new=[NAMES, ["=1", "=A2"], [2, "#N/A"], ["=3", "c"]])
    book["old"].sheet_state = "hidden"
    book.save("t.xlsx")
    rows = cells_of("t.xlsx")[1]
    assert rows == [["=1", "=A2"], [2, "#N/A"], ["=3", "c"]]
    whys = [unfit(text) for _, text in rows]
    assert ("no stored result" in whys[0], whys[1:]) == (True, ["holds the error #N/A", None])
    assert cells_of("t.xlsx", sheet="old")[1] == [["a"]]


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_file_is_read_or_refused_in_one_line(name):
    Path("t.csv").write_text(CLEAN)
    convert("t.csv", name)
    whole, refusals = Path(name).read_bytes(), []
    for at in range(0, len(whole), len(whole) // 40):
        try:
            read(name, whole[:at] + b"\xff" * 8 + whole[at + 8 :])
        except StartupError as error:
            refusals.append(str(error))
    assert len(refusals) > 10
    assert [each for each in refusals if "\n" in each or name not in each] == []


def test_a_flag_for_another_format_is_refused():
    for flag in ({"sheet": "a"}, {"quoting": "none"}, {"encoding": "cp1252"}):
        with pytest.raises(StartupError, match="does not apply"):
            read("t.parquet", b"", **flag)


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
        write(File.at(name), columns, [["-a", "=1+1", -1]])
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
