"""Ranks, entropies and corrected words of /v1/loglikelihood."""

import csv
import random
import subprocess

import pytest
import torch

from tests.support.adapters import loaded, save_adapter
from tests.support.entropy import assert_entropies, word_starts
from tests.support.reference import reference
from tests.support.servers import COMMAND
from tests.support.wire import assert_close, refusal

pytestmark = pytest.mark.slow
BOATS = "The old man the boats"
ENTROPIES = [8.0811, 8.4307, 7.6150, 4.8476, 7.4660]
CORRECTED = [-3.4993, -8.0366, -2.9176, -7.8468, -11.8291]


def scored(server, text, **fields):
    return server.post("/v1/loglikelihood", continuations=text, **fields).json()["data"][0]


def test_right_values(server):
    tokens = scored(server, BOATS, detail="tokens", entropy=True)["tokens"]
    assert [token["rank"] for token in tokens] == [1, 464, 1, 233, 6059]
    assert_close([token["entropy"] for token in tokens], ENTROPIES)
    row = scored(server, BOATS, detail="words", correct_words=True)
    assert_close([word["corrected_logprob"] for word in row["words"]], CORRECTED)
    assert_close(row["corrected_logprob"], sum(CORRECTED))


@pytest.mark.embedded
@pytest.mark.parametrize("text", ["今天天气很好。", "Wait—what happened…then", "one\ntwo three"])
def test_a_word_pays_for_no_space_that_never_comes(server, text):
    words = scored(server, text, context="A:", detail="words", correct_words=True)["words"]
    changes = [word["corrected_logprob"] - word["logprob"] for word in words]
    assert len(words) > 2
    for count, word in enumerate(words[1:], 1):
        assert (abs(sum(changes[:count])) > 1e-6) == word["word"].startswith(" ")


@pytest.mark.embedded
def test_a_table_has_them_as_columns(server, tmp_path):
    (tmp_path / "in.txt").write_text(BOATS)

    def rows(*flags):
        command = [*COMMAND, "score", "in.txt", "-o", "out.csv", "--url", server.url, *flags]
        subprocess.run([*command, "--correct-words"], cwd=tmp_path, check=True)
        return list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))

    words = rows("--by", "word", "--entropy")
    assert_close([float(word["entropy"]) for word in words], ENTROPIES)
    assert_close([float(word["corrected_logprob"]) for word in words], CORRECTED)
    (whole,) = rows()
    assert_close(float(whole["corrected_logprob"]), sum(CORRECTED))
    assert "words" not in whole


def test_cold_cached_and_with_an_adapter(tiny_server, tiny_model, adapter_dir):
    right, merged = reference(tiny_model), save_adapter(tiny_model, adapter_dir / "entropy")
    ids = right.encode("the quick fox said hello, and the lazy dog had tea. " * 6)
    for border in (len(ids) - 9, len(ids) - 9, 64, 1):
        assert_entropies(tiny_server, right, ids[:border], ids[border:])
    with loaded(tiny_server, entropy="entropy"):
        assert_entropies(tiny_server, merged, ids[:5], ids[5:30], "entropy")


def test_the_score_cache_keeps_them_for_documents(tiny_server, tiny_model):
    right, hits = reference(tiny_model), "completiond_score_cache_hit_tokens_total"
    shared = right.encode("tea for the lazy dog, said the quick fox. " * 5)[1:]
    scored(tiny_server, shared, context=[1])  # Plain rows are no answer for those below.
    for ending, reused in ((" hello", 0), (" the dog", len(shared))):
        ids, before = shared + right.encode(ending)[1:], tiny_server.metric(hits)
        assert_entropies(tiny_server, right, [1], ids)
        # That makes two requests, of which the second is wholly known.
        assert reused <= tiny_server.metric(hits) - before - len(ids) <= reused + 3
    usage = tiny_server.post("/v1/loglikelihood", context=[1], continuations=shared).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"]


@pytest.mark.parametrize("length", [126, 127, 128, 129, 200])
def test_at_and_past_the_window(trainer, engine, tiny_model, length):
    """With a stride of 1, each token has all the context that the window allows."""
    right, window = reference(tiny_model), 128 if engine == "embedded" else 127
    starts = word_starts(right)
    words = [token for token in starts if len(right.tokenizer.decode(token)) > 1 and token > 3]
    ids = [1, *random.Random(0).choices(words, k=length - 1)]
    fields = {"detail": "words", "entropy": True, "correct_words": True, "stride": 1}
    *_, last = scored(trainer, ids[-4:], context=ids[:-4], **fields)["words"]
    before, after = (
        right.logits([1, *seen[1:][2 - window :]])[-1].log_softmax(-1) for seen in (ids[:-1], ids)
    )
    change = (after[starts].logsumexp(0) - before[starts].logsumexp(0)).item()
    assert_close(last["corrected_logprob"], before[ids[-1]].item() + change)
    assert_close(last["entropy"], torch.distributions.Categorical(logits=before).entropy().item())


@pytest.mark.parametrize(
    "fields",
    [{"entropy": True}, {"correct_words": True}, {"correct_words": True, "detail": "tokens"}],
)
def test_a_measure_needs_its_detail(scripted, fields):
    reply = scripted.post("/v1/loglikelihood", continuations="a", **fields)
    assert "`detail`" in refusal(reply)["message"]
