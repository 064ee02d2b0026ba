"""Shards, compression and remote folders."""

import math
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from completiond import StartupError
from completiond.batch.files.corpus import names_a_model
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import COMMAND, ROOT, started, wait_for
from tests.support.shards import documents, read_rows, visible_files, write_rows

SHARDS = ["a.jsonl", "de/b.json.gz", "de/c.jsonl.zstd", "en/c.jsonl.zst"]


@pytest.fixture
def corpus(command):
    for name in SHARDS:
        write_rows(f"in/{name}", documents(name, 3))


def figures(result):
    return re.search(r"(\d+) tokens scored: perplexity (\S+), (\S+) bits", result.stderr).groups()


@pytest.fixture
def remote(scripted, command, tmp_path, monkeypatch):
    """It comes after the server, which finds its tokenizer in the usual cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    yield "memory://bucket"
    fsspec.filesystem("memory").rm("bucket", recursive=True)


def test_each_shard_gets_an_output_of_its_name_and_format(scripted, score, corpus):
    pq.write_table(pa.Table.from_pylist(documents("p", 2)), "in/p.parquet")
    for other in ("README.md", "_SUCCESS", "info.json", ".hidden.jsonl", "empty.jsonl"):
        Path("in", other).touch()
    result = score(scripted, "in", "out")
    assert (result.exit_code, visible_files("out")) == (
        0,
        sorted([*SHARDS, "p.parquet", "empty.jsonl"]),
    )
    rows = [row for name in SHARDS for row in read_rows(f"out/{name}")]
    assert [row["id"] for row in rows] == [f"{name}{n}" for name in SHARDS for n in range(3)]
    rows += pq.read_table("out/p.parquet").to_pylist()
    for row in rows:
        reply = scripted.post("/v1/loglikelihood", continuations=row["text"]).json()
        assert row["logprob"] == reply["data"][0]["logprob"]
    assert "14 rows of 6 files in out, 0 with an error" in result.stderr
    assert "Passing over 2 files" in result.stderr
    assert reply["system_fingerprint"] in result.stderr
    nats, size = -sum(row["logprob"] for row in rows), sum(len(r["text"].encode()) for r in rows)
    tokens, _, bits = figures(result)
    assert int(tokens) == sum(row["token_count"] for row in rows)
    assert float(bits) == pytest.approx(nats / math.log(2) / size, rel=1e-5)


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        (["in/*/c.*"], SHARDS[2:]),
        (["in/**/*.gz"], SHARDS[1:2]),
        (["in/d*"], SHARDS[1:3]),
        (["in/de/"], ["b.json.gz", "c.jsonl.zstd"]),
        (["in/en", "in/a.jsonl", "./in/a.jsonl"], [SHARDS[0], SHARDS[3]]),
        (["in/de/b.json.gz", "in/de/c.jsonl.zstd"], ["b.json.gz", "c.jsonl.zstd"]),
        (["in/a.jsonl"], ["a.jsonl"]),
    ],
)
def test_names_are_relative_to_the_common_folder(scripted, command, corpus, inputs, names):
    assert command("score", *inputs, "-o", "out/", "--url", scripted.url).exit_code == 0
    assert visible_files("out") == names


def test_a_glob_may_start_at_home_or_in_a_folder_with_brackets(
    scripted, score, corpus, monkeypatch
):
    Path("in").rename("in [1]")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    score(scripted, "~/*/en/*", "~/one")
    monkeypatch.chdir("in [1]")
    score(scripted, "en/*", "two")
    assert (visible_files("../one"), visible_files("two")) == (
        ["in [1]/en/c.jsonl.zst"],
        ["c.jsonl.zst"],
    )


def test_the_last_argument_is_a_model_unless_it_can_be_an_input(corpus):
    Path("tuned").mkdir()
    for name in ("tuned/config.json", "small.gguf"):
        Path(name).touch()
    models = ["gpt2", "Qwen/Qwen2.5-0.5B", "a/b-GGUF:Q4_K_M", "tuned", "small.gguf"]
    inputs = ["in", "in/a.jsonl", "absent.csv", "absent.json.gz", "in/*", "memory://a/b"]
    assert list(filter(names_a_model, models + inputs)) == models


def test_a_finished_shard_is_not_done_again_but_counts_in_the_summary(scripted, score, corpus):
    first = score(scripted, "in", "in/scored")
    Path("in/scored", SHARDS[1]).unlink()
    before = {name: Path("in/scored", name).stat() for name in visible_files("in/scored")}
    again = score(scripted, "in", "in/scored")
    assert {name: Path("in/scored", name).stat() for name in before} == before
    assert (visible_files("in/scored"), figures(again)) == (SHARDS, figures(first))
    assert scripted.metric('completiond_requests_total{route="/v1/loglikelihood"') == 15
    assert figures(score(scripted, "in", "in/scored")) == figures(first)


def test_a_folder_takes_no_second_model_question_or_input(scripted, score, corpus):
    score(scripted, "in", "out")
    Path("out", SHARDS[0]).unlink()
    other = ScriptedEngine()
    other.info = replace(other.info, build="another")
    with pytest.raises(StartupError, match="other flags"):
        score(scripted, "in", "out", "--bits")
    with pytest.raises(StartupError, match="another folder than the input"):
        score(scripted, "in", "in")
    for file in ("in/a.jsonl", "all.jsonl"):
        with pytest.raises(StartupError, match="names a folder"):
            score(scripted, "in", file)
    with scripted_server(other) as server:
        with pytest.raises(StartupError, match="out was begun with another model"):
            score(server, "in", "out")
        assert visible_files("out") == SHARDS[1:]
        write_rows(f"in/{SHARDS[1]}", documents("longer", 9))
        result = score(server, "in", "out", "--any-fingerprint")
    assert (result.exit_code, visible_files("out")) == (1, SHARDS)
    assert f"in/{SHARDS[1]} has changed" in result.stderr


def test_a_broken_shard_stops_no_other_and_gets_no_output(scripted, score, corpus):
    for name in SHARDS[1:3]:
        write_rows(f"in/{name}", documents(name, 200))
        Path("in", name).write_bytes(Path("in", name).read_bytes()[:-20])
    write_rows("in/0.jsonl", [{"body": "a"}])
    Path("in/1.jsonl").write_text('{"text": ""}\n{"text": "cut')
    Path("in/z.jsonl.gz").write_text('{"text": "never compressed"}')
    result = score(scripted, "in", "out")
    assert (result.exit_code, visible_files("out")) == (1, ["1.jsonl", *SHARDS[::3]])
    told = re.findall(r"Error: (?:Cannot read )?in/([^\s:]+)", result.stderr)
    assert told == ["0.jsonl", *SHARDS[1:3], "z.jsonl.gz"]
    assert "8 rows of 3 files in out, 2 with an error" in result.stderr


def test_a_remote_corpus_is_read_written_and_resumed(scripted, score, corpus, remote):
    fsspec.filesystem("memory").put("in", "bucket/in", recursive=True)
    local = score(scripted, "in", "out")
    for source in (f"{remote}/in", f"{remote}/in/**"):
        assert figures(score(scripted, source, f"{remote}/out")) == figures(local)
    for name in SHARDS:
        assert read_rows(f"{remote}/out/{name}") == read_rows(f"out/{name}")
    assert scripted.metric('completiond_requests_total{route="/v1/loglikelihood"') == 24
    score(scripted, f"{remote}/in/a.jsonl", f"{remote}/a.parquet")
    score(scripted, f"{remote}/a.parquet", "again.csv.gz")
    assert list(Path(".cache").rglob("*.progress")) == []
    with pytest.raises(StartupError, match="Cannot open unheard://a: Protocol not known"):
        score(scripted, "unheard://a", "out")


@pytest.mark.parametrize("output", ["out.jsonl.zst", "memory://bucket/out.jsonl.gz"])
def test_run_reads_writes_and_resumes_compressed_files(scripted, command, remote, output):
    source = f"{remote}/in.jsonl.gz"
    write_rows(source, [{"prompt": f"line {n}", "max_tokens": 1} for n in range(4)])
    command("run", source, "-o", output, "--url", scripted.url)
    write_rows(output, kept := read_rows(output)[:3])
    command("run", source, "-o", output, "--url", scripted.url)
    assert (read_rows(output)[:3], len(scripted.engine.generated)) == (kept, 5)
    write_rows(output, [{"id": "mine"}])
    with pytest.raises(StartupError, match="not written by"):
        command("run", source, "-o", output, "--url", scripted.url)
    assert (read_rows(output), list(Path().rglob("*.progress"))) == ([{"id": "mine"}], [])


def test_the_first_format_of_a_folders_records_still_resumes(scripted, score):
    shutil.copytree(ROOT / "tests/batch/samples/corpus-1", ".", dirs_exist_ok=True)
    result = score(scripted, "in", "out", "--any-fingerprint")
    assert "2 rows of 1 file in out" in result.stderr
    assert (figures(result)[0], scripted.engine.scored) == ("9", [])


@pytest.mark.slow
def test_killed_again_and_again_it_loses_no_reply_and_repeats_no_row(scripted, score):
    names = [f"{number:02}.jsonl.gz" for number in range(12)]
    for name in names:
        write_rows(f"in/{name}", documents(name, 25))
    scripted.engine.pause = 0.05
    words = ["score", Path("in").resolve(), "-o", Path("out").resolve(), "--url", scripted.url]
    for scored, how in ((40, signal.SIGKILL), (110, signal.SIGINT), (170, signal.SIGKILL)):
        with started([*COMMAND, *words, "--concurrency", "4"]) as (process, log):
            wait_for(lambda n=scored: len(scripted.engine.scored) > n, 60)
            process.send_signal(how)
            assert process.wait(30) != 0
            assert "Traceback" not in log.read_text()
        assert {len(read_rows(f"out/{name}")) for name in visible_files("out")} <= {25}
    scripted.engine.pause = 0
    assert "300 rows of 12 files" in score(scripted, "in", "out").stderr
    ids = [row["id"] for name in names for row in read_rows(f"out/{name}") if row["logprob"]]
    assert ids == [f"{name}{n}" for name in names for n in range(25)]
    assert scripted.metric('completiond_requests_total{route="/v1/loglikelihood"') <= 300 + 3 * 4


def test_with_a_url_nothing_of_the_server_or_of_other_formats_is_loaded(scripted, corpus):
    code = "import sys, completiond.cli as c\ntry: c.main()\nfinally: print(*sys.modules)"
    words = ["score", "in", "-o", "out", "--url", scripted.url]
    loaded = subprocess.check_output([sys.executable, "-c", code, *words], text=True).split()
    heavy = r"completiond\.(serv|dialects|engines)|fastapi|starlette|torch|pyarrow|openpyxl|pandas"
    assert [name for name in loaded if re.match(heavy, name)] == []
