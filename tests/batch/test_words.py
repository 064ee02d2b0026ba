"""The flags of `completiond score` that shape a text: --join, --first-tokens, --stride, --chat."""

from pathlib import Path

import pytest

from completiond import StartupError
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.shards import read_rows, write_rows

JOIN = ["--text", "word", "--join", "item"]


def ask(server, **fields):
    return server.post("/v1/loglikelihood", **fields).json()["data"][0]


@pytest.mark.slow
@pytest.mark.embedded
def test_each_word_has_the_logprob_that_transformers_gives_it_in_its_text(server, smol, score):
    texts = [["Wait—what", "cost", "1999", "yen?"], ["今天天气", "好"], ["Wait—what"]]
    rows = [{"item": n % 2, "word": word} for n, words in enumerate(texts) for word in words]
    write_rows("in.jsonl", rows)
    score(server, "in.jsonl", "out.jsonl", *JOIN, "--bits", "--entropy", "--correct-words")
    scored = iter(read_rows("out.jsonl"))
    for words in texts:
        before, corrected = 0, 0
        for count in range(1, len(words) + 1):
            ids = [smol.tokenizer.bos_token_id, *smol.encode(" ".join(words[:count]))]
            row, total = next(scored), sum(smol.scores(ids))
            assert row["logprob"] == pytest.approx(total - before, abs=1e-3)
            assert row["entropy"] > 0 < row["surprisal"]
            before, corrected = total, corrected + row["corrected_logprob"]
        whole = ask(server, continuations=" ".join(words), detail="words", correct_words=True)
        assert corrected == pytest.approx(whole["corrected_logprob"], abs=1e-3)


@pytest.mark.parametrize(
    ("middle", "failed"),
    [
        ("1,\n", [3]),
        ("1,b,c\n1,d\n", [3, 4]),
        ("1,b,c\n", [3]),
        (",b\n1,d\n", [3, 4]),
        ("2,b,c\n", [3, 4, 5]),
    ],
)
def test_no_word_is_scored_in_a_text_that_lacks_one(scripted, score, middle, failed):
    Path("t.csv").write_text(f"item,word\n1,The\n1,cat\n{middle}2,A\n2,dog\n3,The\n3,cat\n")
    score(scripted, "t.csv", "out.jsonl", *JOIN)
    rows = read_rows("out.jsonl")
    assert list(rows[0]) == ["item", "word", "logprob", "error"]
    assert [number for number, row in enumerate(rows, 1) if row["error"]] == failed
    assert [row["logprob"] for row in rows[:2]] == [row["logprob"] for row in rows[-2:]]


def test_only_the_first_tokens_are_scored(scripted, score):
    texts = ["One two three four five six seven. " * 400, "-" * 5000 + " a" * 99, "Short."]
    write_rows("in.jsonl", [{"text": text} for text in texts])
    score(scripted, "in.jsonl", "out.jsonl", "--first-tokens", 5)
    for row in read_rows("out.jsonl"):
        ids = scripted.post("/tokenize", prompt=row["text"]).json()["tokens"]
        expected = ask(scripted, continuations=[ids[:5]])
        assert row["token_count"] == min(len(ids), 5)
        assert row["bits_per_byte"] == expected["bits_per_byte"]


def test_the_stride_is_the_routes(score):
    write_rows("in.jsonl", [{"text": (text := "One two three four five six. " * 6)}])
    with scripted_server(ScriptedEngine(window=16)) as server:
        score(server, "in.jsonl", "out.jsonl", "--stride", 3)
        own, usual = (ask(server, continuations=text, stride=n)["logprob"] for n in (3, None))
        assert read_rows("out.jsonl")[0]["logprob"] == own != usual
        with pytest.raises(StartupError, match="refuse every row: `stride`"):
            score(server, "in.jsonl", "out.jsonl", "--stride", 16)


def test_with_chat_the_context_is_a_users_message(scripted, tiny_server, score):
    write_rows("in.jsonl", [{"q": "Is it?"}])
    flags = ["--chat", "--context", "{q}", "--continuation", "Yes"]
    score(tiny_server, "in.jsonl", "out.jsonl", *flags)
    messages = [{"role": "user", "content": "Is it?"}]
    expected = ask(tiny_server, messages=messages, continuations="Yes")["logprob"]
    assert read_rows("out.jsonl")[0]["logprob"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(StartupError, match=r"refuse every row: .*template"):
        score(scripted, "in.jsonl", "out.jsonl", *flags)
