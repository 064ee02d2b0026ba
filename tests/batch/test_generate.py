"""`completiond generate`."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from completiond import StartupError
from completiond.batch.files.output import Output
from tests.support.shards import read_rows, write_rows

PROMPT = ["--prompt", "On {topic}:"]


@pytest.fixture
def generate(command):
    for name in "ab":
        write_rows(f"in/{name}.jsonl", [{"topic": "tea"}, {"topic": ""}, {"topic": "tea"}])

    def generated(server, source, output, *fields, flags=PROMPT):
        fields = [f"--field={field}" for field in fields]
        return command("generate", source, "-o", output, "--url", server.url, *flags, *fields)

    return generated


@pytest.mark.parametrize("chat", [False, True])
def test_each_row_has_the_seed_that_replays_it(tiny_server, generate, chat):
    flags = PROMPT + ["--chat"] * chat
    result = generate(tiny_server, "in/a.jsonl", "out.jsonl", "n=2", "max_tokens=5", flags=flags)
    rows = read_rows("out.jsonl")
    assert list(rows[0]) == ["topic", "completion", "finish_reason", "seed", "error"]
    assert rows.pop(2)["error"] == 'The cell in "topic" is empty.'
    assert len({row["seed"] for row in rows}) == 4
    for row in rows:
        fields = {"seed": row["seed"], "max_tokens": 5}
        if chat:
            fields["messages"] = [{"role": "user", "content": "On tea:"}]
            (choice,) = tiny_server.post("/v1/chat/completions", **fields).json()["choices"]
            choice["text"] = choice["message"]["content"]
        else:
            choice = tiny_server.choice("On tea:", **fields)
        assert [row["completion"], row["finish_reason"]] == [
            choice["text"],
            choice["finish_reason"],
        ]
    assert "4 completions" in result.stderr


def test_a_seed_fixes_different_ones_for_all_rows_also_across_a_resume(
    scripted, generate, monkeypatch
):
    def rows(folder):
        return [row for name in "ab" for row in read_rows(f"{folder}/{name}.jsonl") if row["seed"]]

    def append_three(output, *line):
        if len(appended) == 3:
            raise StartupError("Stopped.")
        appended.append(append(output, *line))

    generate(scripted, "in", "one", "seed=7")
    generate(scripted, "in", "other", "seed=8")
    append, appended = Output.append, []
    with monkeypatch.context() as patch:
        patch.setattr(Output, "append", append_three)
        with pytest.raises(StartupError, match="Stopped"):
            generate(scripted, "in", "two", "seed=7")
    generate(scripted, "in", "two", "seed=7")
    assert rows("one") == rows("two")
    assert len({row["seed"] for row in rows("one") + rows("other")}) == 8


def test_a_field_is_json_or_text_and_what_it_asks_for_is_a_column(scripted, generate):
    scripted.engine.script = [1000, 1001, 1002]
    stop = scripted.post("/detokenize", tokens=[1001]).json()["prompt"]
    fields = ["logprobs=1", "return_token_ids=true", f"stop={stop}", "temprature=0", "max_tokens=3"]
    result = generate(scripted, "in/a.jsonl", "out.parquet", *fields)
    row = pq.read_table("out.parquet").to_pylist()[0]
    assert (row["finish_reason"], "token_logprobs" in row["logprobs"]) == ("stop", True)
    assert row["token_ids"].startswith("[1000")
    assert result.stderr.count("temprature") == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (["temperature=9"], "refuse every row: `temperature`"),
        (["temperature"], "NAME=VALUE"),
        (["stop=a", "stop=b"], "twice"),
        (["stream=true"], "cannot set `stream`"),
        (["seed=x"], "whole number"),
    ],
)
def test_a_wrong_field_is_refused_before_any_row(scripted, generate, fields, words):
    with pytest.raises(StartupError, match=words):
        generate(scripted, "in/a.jsonl", "out.jsonl", *fields)
    assert (list(Path().glob("out*")), scripted.engine.generated) == ([], [])
