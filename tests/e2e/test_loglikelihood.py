"""POST /v1/loglikelihood on real models, against plain transformers."""

import math
import random
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.reference import reference
from tests.support.servers import run_server
from tests.support.wire import assert_close

TEXT = "He was unhappy in 東京, so he drank tea 🍵 and said hello to the world.\n\nUser: 1, 2, 3"


def loglikelihood(server, **fields):
    response = server.post("/v1/loglikelihood", **fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    ("context", "expected", "overlap"),
    [
        ("Q: What is the capital of France?\nA: ", {"Paris": -1.1094, "Rome": -7.7876}, " "),
        ("He was un", {"happy": -8.2638, "zipping": -16.9439}, " un"),
        ("The road was imp", {"assable": -0.1015, "ish": -12.3613}, ""),
    ],
)
def test_right_values(server, context, expected, overlap):
    reply = loglikelihood(server, context=context, continuations=list(expected))
    assert reply["overlap"] == overlap
    total = sum(map(math.exp, expected.values()))
    for index, (row, (text, logprob)) in enumerate(
        zip(reply["data"], expected.items(), strict=True)
    ):
        right = {
            "index": index,
            "logprob": logprob,
            "token_count": row["token_count"],
            "is_greedy": row["is_greedy"],
            "perplexity": math.exp(-row["logprob"] / row["token_count"]),
            "bits_per_byte": -logprob / math.log(2) / len(overlap + text),
            "probability": math.exp(logprob) / total,
        }
        assert_close(row, right)


@pytest.mark.parametrize("which", ["server", "tiny_server"], ids=["byte-level", "SentencePiece"])
def test_wherever_a_text_is_cut(engine, request, which):
    server = request.getfixturevalue(which)
    right = reference(server.http.get("/v1/models").json()["data"][0]["root"])
    ids = right.encode(TEXT)
    if ids[0] != right.tokenizer.bos_token_id:
        ids = [right.tokenizer.bos_token_id, *ids]
    from_the_start = right.scores(ids)
    unmarked = [None, *right.scores(ids[1:])] if which == "server" else from_the_start

    @settings(max_examples=12)
    @given(st.integers(0, len(TEXT) - 1))
    def check(cut):
        reply = loglikelihood(server, context=TEXT[:cut], continuations=TEXT[cut:], detail="tokens")
        (row,) = reply["data"]
        count, tokens = row["token_count"], row["tokens"]
        scores = (from_the_start if count == len(ids) - 1 else unmarked)[-count:]
        assert [token["id"] for token in tokens] == ids[-count:]
        assert_close([token["logprob"] for token in tokens], scores)
        assert_close(row["logprob"], sum(token["logprob"] for token in tokens))
        assert tokens[0]["offset"] == cut - len(reply["overlap"])
        for token in tokens[1:]:
            if not token["token"].startswith("bytes:"):
                assert TEXT.startswith(token["token"], token["offset"])

    check()


def test_words_add_up_and_join_to_the_text(server):
    (row,) = loglikelihood(server, continuations=TEXT, detail="words")["data"]
    words = [word["word"] for word in row["words"]]
    assert (words[:5], "".join(words)) == (["He", " was", " unhappy", " in", " 東"], TEXT)
    assert all(TEXT.startswith(word["word"], word["offset"]) for word in row["words"])
    assert_close(sum(word["logprob"] for word in row["words"]), row["logprob"])
    assert_close(row["bits_per_byte"], -row["logprob"] / math.log(2) / len(TEXT.encode()))


def test_greedy_flags_and_ids(server, smol):
    context, fields = "1, 2, 3, 4,", {"detail": "tokens"}
    reply = loglikelihood(server, context=context, continuations=[" 5, 6", " 5, 7"], **fields)
    assert [row["is_greedy"] for row in reply["data"]] == [True, False]
    ids = [[token["id"] for token in row["tokens"]] for row in reply["data"]]
    by_ids = loglikelihood(server, context=smol.encode(context), continuations=ids, **fields)
    assert_close(by_ids["data"], reply["data"])
    assert reply["usage"]["prompt_tokens"] == len(smol.encode(context)) + 10


def test_a_document_longer_than_the_window(tiny_server, tiny_model):
    ids = random.Random(0).choices(range(4, 370), k=2000)
    reply = loglikelihood(tiny_server, continuations=ids, stride=600, detail="tokens")
    right = reference(tiny_model)
    expected = right.scores([1, *ids[:1023]])
    expected += right.scores([1, *ids[600:1623]])[-600:]
    expected += right.scores([1, *ids[-1023:]])[-377:]
    assert_close([token["logprob"] for token in reply["data"][0]["tokens"]], expected)
    assert "window of 1024" in reply["warnings"][0]


def test_a_context_is_computed_once_and_only_for_its_salt(tiny_server):
    context = random.Random(1).choices(range(4, 370), k=300)

    def cached(continuations, salt):
        reply = loglikelihood(
            tiny_server, context=context, continuations=continuations, cache_salt=salt
        )
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached([[5, 6], [7], [8, 9]], "one") == 0
    assert cached([[10, 11]], "one") >= 288
    assert cached([[10, 11]], "other") == 0


@pytest.mark.slow
@pytest.mark.embedded
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc.")
def test_memory_stays_flat_as_a_document_grows(engine, tiny_model):
    options = {"engine_args": {"kv_cache_mib": 4}, "max_model_len": 256}
    with run_server(engine, tiny_model, **options) as server:
        sizes = []
        for length in (5_000, 50_000):
            ids = random.Random(length).choices(range(4, 370), k=length)
            assert loglikelihood(server, continuations=ids)["data"][0]["token_count"] == length
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            sizes.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024)
    print("peak MiB:", sizes)
    assert sizes[1] - sizes[0] < 30, "the larger document's logits alone would take 75 MiB"


def test_a_text_that_brings_its_start_token_gets_no_second(server):
    texts = ["Cats purr.", "<|endoftext|>Cats purr."]
    plain, own = loglikelihood(server, continuations=texts, detail="words")["data"]
    assert plain["logprob"] == pytest.approx(-20.981, abs=1e-3)
    assert_close([own["logprob"], own["bits_per_byte"]], [plain["logprob"], 3.027])
    assert [(word["word"], word["offset"]) for word in own["words"]] == [
        ("Cats", 13),
        (" purr.", 17),
    ]


@pytest.mark.embedded
@pytest.mark.parametrize(
    "words",
    [
        ["She", " left—", "he", " stayed."],
        ["Well...", "no", " well-known", " one--", "ever"],
        ["—Yes", " —", " no"],
    ],
)
def test_dashes_and_ellipses_part_words(server, words):
    (row,) = loglikelihood(server, continuations="".join(words), detail="words")["data"]
    assert [word["word"] for word in row["words"]] == words
