"""Corrected words against minicons' `bow_correction`."""

from itertools import islice

from minicons.scorer import IncrementalLMScorer

from tests.support.servers import SMOL, run_server
from tests.support.wire import assert_close

TEXTS = ["The old man the boats", "Unhappily, the horse raced past the barn fell."]


def assert_as_minicons(server, model):
    scorer = IncrementalLMScorer(model, "cpu", dtype="float32")
    # minicons leaves EOS out, though the end of a text ends a word too.
    scorer.bow_subword_idx.append(scorer.tokenizer.eos_token_id)
    for text in TEXTS:
        ((_, *theirs),) = scorer.token_score([text], bos_token=True, bow_correction=True)
        body = {"continuations": text, "detail": "words", "correct_words": True}
        (row,) = server.post("/v1/loglikelihood", **body).json()["data"]
        scores = (score for _, score in theirs)
        # minicons does not divide a first word by the chance of starting with no space.
        first, *others = row["words"]
        count = len(scorer.tokenizer.tokenize(first["word"]))
        assert 0 < first["corrected_logprob"] - sum(islice(scores, count)) < 0.1
        for word in others:
            count = len(scorer.tokenizer.tokenize(word["word"]))
            assert_close(word["corrected_logprob"], sum(islice(scores, count)))
        assert next(scores, None) is None


def test_smollm2(server):
    assert_as_minicons(server, SMOL)


def test_gpt2():
    with run_server("embedded", model := "openai-community/gpt2") as server:
        assert_as_minicons(server, model)
        body = {"continuations": "Snow is cold.", "detail": "words", "correct_words": True}
        (row,) = server.post("/v1/loglikelihood", **body).json()["data"]
        assert_close(row["words"][0]["corrected_logprob"], -10.3932)
