"""Sampling fields act as they are defined, by transformers' logit processors where it has them."""

from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.reference import reference
from tests.support.wire import refusal

pytestmark = pytest.mark.slow
LOOP = "the cat, the cat, the cat, the"


def sampled(server, prompt, **fields):
    return server.choice(prompt, return_token_ids=True, **fields)["token_ids"]


@pytest.mark.parametrize(
    ("fields", "filters"),
    [
        ({"temperature": 1}, []),
        ({"temperature": 0.5}, []),
        ({"temperature": 1.5, "top_k": 5}, [TopKLogitsWarper(5)]),
        ({"temperature": 1, "top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"temperature": 1.2, "min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 1.3, "min_p": 0.05, "top_k": 12, "top_p": 0.8},
            [MinPLogitsWarper(0.05), TopKLogitsWarper(12), TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_frequencies_fit_the_distribution(engine, tiny_server, tiny_model, fields, filters):
    prompt, draws = [1, 300, 310, 320], 1500 if engine == "embedded" else 600
    logits = reference(tiny_model).logits(prompt)[-1:] / fields["temperature"]
    for narrow in filters:
        logits = narrow(None, logits)
    expected = logits[0].softmax(-1) * draws
    reply = tiny_server.complete(
        prompt, n=draws, max_tokens=1, seed=1, return_token_ids=True, **fields
    )
    counts = torch.tensor([choice["token_ids"][0] for choice in reply["choices"]])
    counts = counts.bincount(minlength=len(expected))
    assert counts[expected == 0].sum() == 0

    common = expected >= 8
    cells = [*zip(counts[common], expected[common], strict=True)]
    cells.append((counts[~common].sum(), expected[~common].sum()))
    chi_square = sum((seen - due) ** 2 / due for seen, due in cells if due)
    p_value = torch.special.gammaincc(common.sum() / 2, chi_square / 2)
    assert common.sum() >= 2
    assert p_value > 1e-4


@pytest.mark.parametrize(
    "fields", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-9}]
)
def test_the_narrowest_settings_are_greedy(server, smol, fields):
    assert sampled(server, LOOP, max_tokens=5, **fields) == smol.greedy(smol.encode(LOOP), 5)


def test_repetition_penalty(server, smol):
    ids = smol.encode(LOOP)
    expected = smol.greedy(ids, 10, repetition_penalty=1.8)
    assert expected != smol.greedy(ids, 10)
    assert sampled(server, LOOP, temperature=0, max_tokens=10, repetition_penalty=1.8) == expected


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1.5), (-1, 2)])
def test_presence_and_frequency_penalties(server, smol, presence, frequency):
    prompt, fields = smol.encode("the cat, the"), {"temperature": 0, "max_tokens": 24}
    got = sampled(server, prompt, presence_penalty=presence, frequency_penalty=frequency, **fields)
    assert got != sampled(server, prompt, **fields)
    for at, logits in enumerate(smol.logits(prompt + got[:-1])[len(prompt) - 1 :].clone()):
        for token, count in Counter(got[:at]).items():
            logits[token] -= presence + frequency * count
        assert got[at] == logits.argmax()


def test_logprobs_come_before_bias_and_temperature(server, smol):
    fields = {"logit_bias": {"5000": 100}, "temperature": 0.3, "top_k": 3, "presence_penalty": 1}
    choice = server.choice(LOOP, max_tokens=2, logprobs=2, return_token_ids=True, **fields)
    assert choice["token_ids"] == [5000, 5000]
    expected = smol.scores([*smol.encode(LOOP), 5000, 5000])[-2:]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [3, 3]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": -2},
        {"top_p": 1.1},
        {"presence_penalty": 2.5},
        {"frequency_penalty": -3},
        {"repetition_penalty": 0},
        {"seed": 2**63},
        {"max_tokens": 2**31},
        {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)},
        {"prompt": [49152]},
        {"suffix": "no such markers"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_bad_values_are_refused_by_name(server, fields, stream):
    error = refusal(server.post(**{"prompt": "Hi", "stream": stream} | fields))
    assert [error["param"]] == list(fields)


def test_extreme_values_leave_the_engine_working(server):
    for fields in (
        {"top_k": 2**40, "max_tokens": 2.0, "logprobs": True, "min_tokens": "1"},
        {"top_p": 1e-300, "min_p": 1e-300},
        {"repetition_penalty": 1e-6, "temperature": 0.01},
        {"repetition_penalty": 1e6, "logit_bias": dict.fromkeys(map(str, range(1024)), -100)},
    ):
        assert server.choice(LOOP, **{"max_tokens": 2} | fields)["finish_reason"]


@pytest.mark.vllm
@pytest.mark.parametrize(
    "fields", [{"temperature": 0.001}, {"stop_token_ids": list(range(1, 129)), "min_tokens": 1}]
)
def test_what_vllm_cannot_do_is_refused_by_name(server, fields):
    assert refusal(server.post(prompt="Hi", **fields))["param"] == next(iter(fields))
