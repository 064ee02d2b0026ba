"""`completiond score`, against a scripted server unless a test needs a model."""

import csv
import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from completiond import StartupError
from completiond.batch.files.output import Output
from completiond.batch.tables import delimited
from completiond.core.loglikelihood.rows import Layout
from tests.support.scripted import scripted_server
from tests.support.servers import COMMAND, ROOT, started, wait_for

SAMPLES = ROOT / "tests/batch/samples"
SCORES = ["logprob", "token_count", "perplexity", "bits_per_byte", "is_greedy"]
TABLE = "id,Text\n007,the sky\n2, \n3,a cat\n4,too,many\n"


def read(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def ask(server, context, *continuations, **fields):
    body = {"context": context, "continuations": continuations, **fields}
    return server.http.post("/v1/loglikelihood", json=body).json()["data"]


def names():
    return sorted(path.name for path in Path().iterdir())


def test_rows_come_back_in_order_with_scores_or_an_error(scripted, score):
    Path("t.csv").write_text(TABLE)
    result = score(scripted, "t.csv", "out.jsonl", "--bits")
    assert result.exit_code == 0
    assert "4 rows of t.csv in out.jsonl, 2 with an error" in result.stderr
    rows = read("out.jsonl")
    assert [list(row) for row in rows] == [["id", "Text", *SCORES, "surprisal", "error"]] * 4
    assert [row["id"] for row in rows] == ["007", "2", "3", "4"]
    for row in rows[::2]:
        (expected,) = ask(scripted, "", row["Text"])
        assert [row[name] for name in SCORES] == [expected[name] for name in SCORES]
        assert (row["surprisal"], row["error"]) == (-row["logprob"] / math.log(2), None)
    assert (rows[1]["logprob"], rows[1]["error"]) == (None, 'The cell in "text" is empty.')
    assert "many" in rows[3]["error"]
    assert names() == ["out.jsonl", "t.csv"]


def test_continuations_are_ranked(scripted, score):
    Path("t.csv").write_text("q,a.1,b\n{b},zebra,a\n")
    flags = ["--context", "{{Q}} {Q}:", "--continuation", " {a.1}", "--continuation", " {b}"]
    score(scripted, "t.csv", "out.parquet", *flags)
    (row,) = pq.read_table("out.parquet").to_pylist()
    expected = ask(scripted, "{Q} {b}:", " zebra", " a")
    for name in [*SCORES, "probability"]:
        assert [row[f"{name}_1"], row[f"{name}_2"]] == [each[name] for each in expected]
    assert expected[1]["logprob"] > expected[0]["logprob"]
    assert row["best"] == 2
    score(scripted, "t.csv", "out.csv", *flags, "--by", "word")
    parts = [(row["continuation"], row["word"]) for row in read("out.csv")]
    assert parts == [("1", " zebra"), ("2", " a")]


@pytest.mark.parametrize("by", ["word", "token"])
def test_a_row_for_each_part(scripted, score, by):
    Path("t.csv").write_text("id,text\n1,\n2,unhappily ever after\n")
    score(scripted, "t.csv", "out.jsonl", "--by", by)
    failed, *rows = read("out.jsonl")
    assert (failed["id"], failed[by], bool(failed["error"])) == ("1", None, True)
    parts = ask(scripted, "", "unhappily ever after", detail=f"{by}s")[0][f"{by}s"]
    for position, (row, part) in enumerate(zip(rows, parts, strict=True), 1):
        assert row.pop("token_id", None) == part.pop("id", None)
        own = {"id": "2", "text": "unhappily ever after", "position": position, "error": None}
        assert row == own | part


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a cat ", "white space"),
        ("a\xa0cat", "no-break"),
        ("e\u0301", "accent"),
        ("a\u200bb", "200B"),
    ],
)
def test_what_cannot_be_seen_is_scored_and_told_once(scripted, score, text, words):
    lines = [json.dumps({"text": each}) for each in ([1, 2], text, text)]
    Path("t.jsonl").write_text("\n".join(lines))
    told = score(scripted, "t.jsonl", "out.jsonl").stderr
    assert re.findall(rf"Data row (\d) of t.jsonl has .*{words}", told) == ["2"]
    listed, row, _ = read("out.jsonl")
    assert "not text" in listed["error"]
    assert row["logprob"] == ask(scripted, "", text)[0]["logprob"]


def test_a_field_that_the_reply_gains_becomes_a_column():
    data = [{"words": [{"word": "a", "logprob": -1.0, "offset": 0, "novel": 2.5}]}]
    layout = Layout("word", bits=False)
    assert (layout.columns(data)["novel"], layout.rows(data)[0]["novel"]) == (float, 2.5)


def test_an_output_can_be_scored_again_and_keeps_its_columns(scripted, score):
    Path("t.txt").write_text("a cat\n")
    score(scripted, "t.txt", "one.csv")
    score(scripted, "one.csv", "two.csv", "--continuation", "{text}!")
    (one,), (two,) = read("one.csv"), read("two.csv")
    assert one.items() < two.items()
    assert (one["token_count"], two["score_token_count"]) == ("2", "3")


@pytest.mark.parametrize("by", ["word", "token"])
def test_an_output_by_token_is_not_split_again(scripted, score, by):
    Path("t.csv").write_text("position,text\n1,a cat\n")
    score(scripted, "t.csv", "one.csv", "--by", "token")
    with pytest.raises(StartupError, match="Score the table that it was made from"):
        score(scripted, "one.csv", "two.csv", "--by", by)
    assert score(scripted, "one.csv", "two.csv").exit_code == 0


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (TABLE, ["out.csv", "--text", "txt"], 'no column "txt".* "id", "Text"'),
        ("a,A \n1,2", ["out.csv", "--text", "A"], "Columns 1 and 2 .* both"),
        (TABLE, ["out.csv", "--context", "{id}"], "needs a --continuation"),
        (TABLE, ["out.csv", "--text", "id", "--continuation", "{id}"], "either --text"),
        (TABLE, ["out.csv", "--continuation", "{id"], "lone brace"),
        (TABLE, ["out.csv", "--continuation", "id"], "names a column"),
        (TABLE, ["out.json"], "should end in"),
        (TABLE, ["t.csv"], "another file"),
        (TABLE, ["absent/out.csv"], "Cannot write"),
        ("id,text\n", ["out.csv"], "no row to score"),
        ("id,text\n1,\n", ["out.csv"], "no row to score.* is empty"),
        pytest.param("text\n" + "x" * 40_000, ["out.xlsx"], "characters in a cell", id="long"),
    ],
)
def test_a_wrong_command_is_refused_before_any_request(score, content, arguments, words):
    class Unused:
        url = "never opened"

    Path("t.csv").write_text(content)
    with pytest.raises(StartupError, match=words):
        score(Unused, "t.csv", *arguments)
    assert (names(), Path("t.csv").read_text()) == (["t.csv"], content)


def test_a_refused_row_gets_the_servers_error_and_all_refused_is_a_failure(score):
    with scripted_server(max_prompt_chars=6) as server:
        Path("t.txt").write_text("far too long\nshort\n")
        assert score(server, "t.txt", "out.csv").exit_code == 0
        assert ["6" in row["error"] for row in read("out.csv")] == [True, False]
        Path("t.txt").write_text("far too long\n")
        assert score(server, "t.txt", "out.csv").exit_code == 1
    assert list(read("out.csv")[0]) == ["text", *SCORES, "error"]


def test_only_rows_that_the_server_failed_on_are_done_again(scripted, score, monkeypatch):
    working = scripted.engine.score

    async def failing(request):
        if len(request.ids) > 3:
            raise MemoryError
        return await working(request)

    Path("t.txt").write_text("a cat\nit is a dog\n")
    with monkeypatch.context() as patch:
        patch.setattr(scripted.engine, "score", failing)
        assert "run again" in score(scripted, "t.txt", "out.csv").stderr
    assert [bool(row["error"]) for row in read("out.csv")] == [False, True]
    score(scripted, "t.txt", "out.csv")
    assert [row["error"] for row in read("out.csv")] == ["", ""]
    assert (len(scripted.engine.scored), names()) == (2, ["out.csv", "t.txt"])


def test_a_failed_write_leaves_the_old_output_and_loses_no_score(scripted, score, monkeypatch):
    def full(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("t.csv").write_text(TABLE)
    Path("out.csv").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "write", full)
        with pytest.raises(StartupError, match=r"No space.* kept in out\.csv\.progress"):
            score(scripted, "t.csv", "out.csv")
    assert names() == ["out.csv", "out.csv.progress", "t.csv"]
    assert Path("out.csv").read_text() == "old"
    with pytest.raises(StartupError, match="another input"):
        score(scripted, "t.csv", "out.csv", "--by", "word")
    with Output(Path("out.csv.progress")), pytest.raises(StartupError, match="Another run"):
        score(scripted, "t.csv", "out.csv")
    Path("t.csv").write_text(TABLE.replace("007", "008"))
    score(scripted, "t.csv", "out.csv")
    assert (read("out.csv")[0]["id"], len(scripted.engine.scored)) == ("008", 2)


def test_the_first_format_still_resumes(scripted, score):
    stored = Path(shutil.copy(SAMPLES / "score-1.progress", "out.jsonl.progress"))
    reply = json.loads(stored.read_text())["response"]["body"]
    scripted.service.model.fingerprint = reply["system_fingerprint"]
    score(scripted, str(SAMPLES / "table.csv"), "out.jsonl")
    first, second = read("out.jsonl")
    assert (second["logprob"], first["error"]) == (reply["data"][0]["logprob"], None)
    assert len(scripted.engine.scored) == 1


@pytest.mark.slow
def test_after_a_kill_there_is_no_output_and_the_next_run_finishes(scripted, score):
    texts = [f"line {number}" for number in range(100, 0, -1)]
    Path("t.txt").write_text("\n".join(texts))
    scripted.engine.pause, progress = 0.1, Path("out.csv.progress")
    flags = ["-o", Path("out.csv").resolve(), "--url", scripted.url, "--concurrency", "4"]
    with started([*COMMAND, "score", Path("t.txt").resolve(), *flags]) as (process, _):
        wait_for(lambda: progress.exists() and progress.read_bytes().count(b"\n") > 10, 60)
        process.kill()
        process.wait(30)
    assert not Path("out.csv").exists()
    scripted.engine.pause = 0
    score(scripted, "t.txt", "out.csv")
    assert [row["text"] for row in read("out.csv") if row["logprob"]] == texts
    assert len(scripted.engine.scored) <= 104
    assert names() == ["out.csv", "t.txt"]


@pytest.mark.slow
def test_the_recipe_for_minimal_pairs_agrees_with_transformers(server, smol, tmp_path):
    page = (ROOT / "docs/guides/score.md").read_text()
    recipe = re.search(r"## Minimal pairs.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    command = ["sh", "-ec", recipe.replace("http://127.0.0.1:8000", server.url)]
    env = os.environ | {"PATH": f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == "2 of 2 right\n"
    for row in read(str(tmp_path / "ranked.csv")):
        for number, name in enumerate(("good", "bad"), 1):
            expected = sum(smol.scores([smol.tokenizer.bos_token_id, *smol.encode(row[name])]))
            assert float(row[f"logprob_{number}"]) == pytest.approx(expected, abs=1e-3)
