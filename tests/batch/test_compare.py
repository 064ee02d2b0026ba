"""`completiond compare`, against the divergence that transformers gives."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from completiond import StartupError
from completiond.batch.questions import compare, divergence
from tests.support.reference import reference
from tests.support.shards import read_rows, write_rows

TEXTS = ["hello world, " * 9, "A café opens.", "", "the cat sat on the mat " * 4, "b"]


@pytest.fixture(scope="module")
def moved(tiny_model, tmp_path_factory):
    """The tiny model with noise in its weights."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("moved") / "model")
    weights, draws = load_file(path := folder / "model.safetensors"), torch.Generator()
    for weight in weights.values():
        weight += 0.1 * weight.std() * torch.randn(weight.shape, generator=draws.manual_seed(0))
    save_file(weights, path, {"format": "pt"})
    return str(folder)


@pytest.fixture
def compared(command):
    write_rows("in.jsonl", [{"text": text} for text in TEXTS])
    return lambda *words: command("compare", "in.jsonl", *words, "--engine", "embedded")


def exact(first, second):
    """For each document: the divergences, whether the top tokens agree, and the nats."""
    models, documents = [AutoModelForCausalLM.from_pretrained(each) for each in (first, second)], []
    for text in filter(None, TEXTS):
        ids = torch.tensor([reference(first).tokenizer(text).input_ids])
        with torch.no_grad():
            p, q = (model(ids).logits[0, :-1].double().log_softmax(-1) for model in models)
        kl, same = (p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1)
        nats = -float(q.gather(1, ids[0, 1:, None]).sum())
        documents.append(SimpleNamespace(kl=kl.numpy(), same=same.numpy(), nats=nats))
    return documents


def test_the_figures_are_those_of_the_whole_vocabulary(
    tiny_server, tiny_model, moved, compared, monkeypatch
):
    size = tiny_server.http.get("/tokenizer_info").json()["vocab_size"]
    monkeypatch.setattr(compare, "_MOST_LOGPROBS", 37 * size)
    result = compared(tiny_server.url, moved, tiny_server.url, "--json", "-o", "out.jsonl")
    figures, documents = json.loads(result.stdout), exact(tiny_model, moved)
    own, same = figures["candidates"]
    kl = np.concatenate([each.kl for each in documents])
    nats = sum(each.nats for each in documents)
    expected = {
        "kl": kl.mean(),
        "same_top": np.concatenate([each.same for each in documents]).mean(),
        "perplexity": math.exp(nats / len(kl)),
        "bits_per_byte": nats / math.log(2) / len("".join(TEXTS).encode()),
        "kl_error": np.std([(each.kl - kl.mean()).sum() for each in documents], ddof=1)
        * 2
        / len(kl),
    }
    assert {name: own[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert [own["kl_median"], own["kl_p99"]] == pytest.approx(np.quantile(kl, [0.5, 0.99]), 3e-3)
    assert (own["model"], figures["tokens"], figures["errors"]) == (moved, len(kl), 1)
    assert (same["kl"] < 1e-8, same["same_top"]) == (True, 1)
    passages = [each.kl[at : at + 24] for each in documents for at in range(0, len(each.kl), 24)]
    worst = own["passages"][0]
    assert worst["kl"] == pytest.approx(max(passages, key=sum).mean(), rel=1e-3)
    assert worst["text"].strip() in TEXTS[int(worst["where"].split()[1]) - 1]
    rows = read_rows("out.jsonl")
    assert rows.pop(2)["error"]
    assert [row["kl_1"] for row in rows] == pytest.approx([d.kl.mean() for d in documents], 1e-3)


@pytest.mark.parametrize("flags", [[], ["--stride", 5], ["--first-tokens", 20]])
def test_long_texts_are_read_as_by_score(tiny_model, command, compared, flags):
    flags = ["--max-model-len", 16, "--engine", "embedded", *flags]
    command("score", "in.jsonl", tiny_model, "-o", "scored.jsonl", *flags)
    result = compared(tiny_model, f"{tiny_model},dtype=bfloat16", "-o", "out.jsonl", *flags)
    for scored, row in zip(read_rows("scored.jsonl"), read_rows("out.jsonl"), strict=True):
        assert (row["token_count"], row["error"]) == (scored["token_count"], scored["error"])
        for name in () if row["error"] else ("perplexity", "bits_per_byte"):
            assert row[f"reference_{name}"] == pytest.approx(scored[name], rel=1e-5)
        assert row["error"] or 0 < row["kl"] < 0.1
    assert "dtype=bfloat16\n  perplexity" in result.stdout
    assert "The passages that differ most" in result.stdout


@pytest.mark.embedded
def test_another_tokenizer_is_compared_by_bits_per_byte_alone(tiny_server, scripted, compared):
    result = compared(tiny_server.url, scripted.url.removeprefix("http://"), "--json")
    (other,) = json.loads(result.stdout)["candidates"]
    texts = list(filter(None, TEXTS))
    data = scripted.post("/v1/loglikelihood", continuations=texts).json()["data"]
    bits = -sum(each["logprob"] for each in data) / math.log(2)
    assert other["bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()))
    assert [other[name] for name in ("kl", "same_top", "perplexity")] == [None] * 3
    with pytest.raises(StartupError, match="does not serve tuned"):
        compared(tiny_server.url, f"{scripted.url},model=tuned")


def test_a_small_divergence_survives_the_rounding_of_a_softmax():
    draws = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(8, 50_000, generator=draws)
    other = logits + 0.003 * torch.randn(logits.shape, generator=draws)
    p, q = logits.double().log_softmax(-1), other.double().log_softmax(-1)
    kl, _ = divergence.divergence(*(each.log_softmax(-1).numpy() for each in (logits, other)))
    assert kl == pytest.approx((p.exp() * (p - q)).sum(-1).numpy(), rel=0.01)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"token_ids": [1] * 200, "start": 1}, "limited to 8000000"),
        ({"token_ids": [1, 2], "start": 2}, "should have 3 to 8192"),
        ({"token_ids": [1] * 8193, "start": 8192}, "got 8193"),
        ({"token_ids": [1, 10**6], "start": 1}, "from 0 to"),
        ({"token_ids": [1, 2], "start": 0}, "`start`"),
        ({"token_ids": [1, 2], "start": 1, "top": 5}, "`top`"),
    ],
)
def test_a_request_for_distributions_is_bounded(scripted, body, words):
    response = scripted.post("/distributions", **body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)
