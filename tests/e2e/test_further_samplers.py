"""DRY, XTC, the further filters and the masks on real models, against a plain reference."""

import numpy as np
import pytest

from completiond.core.planning.plan import Dry, Sampling
from tests.support.reference import reference
from tests.support.sampling import (
    as_sampling,
    assert_certain_cases,
    assert_drawn_from,
    distribution,
)
from tests.support.wire import refusal

pytestmark = pytest.mark.slow
PROMPT = [1, *[300, 301, 302] * 3]
LOOP = "the cat sat, the cat sat, the cat sat, the"


def test_each_sampler_in_a_mixed_batch(tiny_server, tiny_model):
    assert_certain_cases(tiny_server, reference(tiny_model), PROMPT, 12)


@pytest.mark.parametrize(
    "fields",
    [
        {"xtc_probability": 0.5, "xtc_threshold": 0.05, "top_k": 8},
        {"top_n_sigma": 3, "typical_p": 0.7, "temperature": 1.5},
        {"temperature_last": True, "temperature": 4, "min_p": 0.01, "top_p": 0.9},
        {"dry_multiplier": 0.2, "dry_sequence_breakers": [], "logit_bias": {300: 9}, "top_p": 0.8},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_frequencies_fit_the_reference(tiny_server, tiny_model, fields):
    logits, sampling = reference(tiny_model).logits(PROMPT)[-1].tolist(), as_sampling(fields)
    either = [distribution(logits, sampling, PROMPT, 0, xtc_acts=acts) for acts in (False, True)]
    reply = tiny_server.complete(
        PROMPT, n=600, max_tokens=1, seed=1, return_token_ids=True, **fields
    )
    assert_drawn_from([choice["token_ids"][0] for choice in reply["choices"]], np.mean(either, 0))


def test_a_seed_replays_xtcs_coins(tiny_server):
    fields = {"xtc_probability": 0.5, "xtc_threshold": 0.01, "top_k": 3, "return_token_ids": True}
    choices = tiny_server.complete(PROMPT, n=3, seed=-5, max_tokens=20, **fields)["choices"]
    for choice in choices:
        again = tiny_server.choice(PROMPT, seed=choice["seed"], max_tokens=20, **fields)
        assert again["token_ids"] == choice["token_ids"]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "fields",
    [
        {"custom_token_bans": [300]},
        {"min_tokens": 1, "stop_token_ids": [300]},
        {"guided_regex": "[0-9]", "typical_p": 0.5},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_no_token_left_is_a_clear_error(tiny_server, fields, temperature):
    fields = fields | {"allowed_token_ids": [300], "temperature": temperature, "top_p": 0.9}
    error = refusal(tiny_server.post(prompt=PROMPT, **fields))
    assert (error["code"], error["param"]) == ("no_token_left", "allowed_token_ids")
    assert tiny_server.choice(PROMPT, max_tokens=1)["finish_reason"]


def test_dry_ends_a_loop(server, smol):
    ids = smol.encode(LOOP)
    fields = {"dry_multiplier": 0.8, "dry_sequence_breakers": [], "return_token_ids": True}
    got = server.choice(LOOP, temperature=0, max_tokens=8, **fields)["token_ids"]
    assert got != smol.greedy(ids, 8)
    sampling = Sampling(temperature=0, dry=Dry(0.8, 1.75, 2, 0, []))
    for at, logits in enumerate(smol.logits(ids + got[:-1])[len(ids) - 1 :]):
        assert distribution(logits.tolist(), sampling, ids + got[:at], at)[got[at]] == 1


def test_many_allowed_ids_and_a_bad_word_of_several_tokens(server, smol):
    ids, word = smol.encode(LOOP), smol.encode(" cat sat")
    assert smol.greedy(ids, 2) == word
    allowed = [token for token in range(49152) if token != smol.encode(",")[0]]
    fields = {"allowed_token_ids": allowed, "bad_words": ["cat sat"], "return_token_ids": True}
    expected = smol.greedy(ids, 6, bad_words_ids=[word, smol.encode(",")])
    assert server.choice(LOOP, temperature=0, max_tokens=6, **fields)["token_ids"] == expected
