"""The embedded sampler on given logits."""

from dataclasses import replace

import numpy as np
import pytest

from completiond.core.errors import CompletionError
from completiond.core.planning.plan import PLAIN, CacheNamespace, Dry, Opening, Sampling, Xtc
from completiond.engines.base import GenerateRequest
from completiond.engines.embedded.sampler import Sampler
from tests.support.sampling import assert_drawn_from, distribution

FALLING = -np.arange(600, dtype=np.float32) / 4


def sampler(sampling, ids=(9,), seed=0, opening=PLAIN):
    return Sampler(GenerateRequest(list(ids), CacheNamespace(), sampling, 99, seed, opening), None)


def picks(sampling, count, ids=(9,), seed=0, opening=PLAIN):
    each = sampler(sampling, ids, seed, opening)
    return [each.pick(FALLING) for _ in range(count)]


@pytest.mark.parametrize(
    ("fields", "opening", "ids", "expected"),
    [
        ({"allowed_token_ids": [7, 5]}, PLAIN, [9], [5, 5, 5]),
        ({}, Opening(allowed=[7, 5]), [9], [5, 0, 0]),
        ({}, Opening(1, banned=[0, 1]), [9, 9], [2, 0, 0]),
        ({"bad_words": [[0], [1, 1, 1]]}, PLAIN, [1, 1], [1, 1, 2]),
        ({"bad_words": [[0], [1, 1, 1]]}, Opening(1), [1, 1], [1, 2, 1]),
        ({"presence_penalty": 2}, Opening(1), [0, 1], [0, 2, 3]),
        ({"min_tokens": 2, "stop_ids": frozenset([0])}, Opening(1), [9, 9], [1, 1, 0]),
    ],
)
def test_masks(fields, opening, ids, expected):
    assert picks(Sampling(temperature=0, **fields), 3, ids, opening=opening) == expected


def test_no_token_left_is_an_error_that_names_the_fields():
    with pytest.raises(CompletionError, match="`allowed_token_ids` and `bad_words`") as caught:
        picks(Sampling(allowed_token_ids=[3], bad_words=[[3, 3]]), 2)
    assert (caught.value.status, caught.value.code) == (400, "no_token_left")


def test_processed_logits_are_those_of_the_draw_and_do_not_change_it():
    plain = Sampling(temperature=0.5, top_p=0.8, top_k=9)
    each = sampler(replace(plain, processed_logprobs=True))
    drawn = [each.pick(FALLING) for _ in range(200)]
    assert drawn == picks(plain, 200)
    assert set(drawn) == set(np.flatnonzero(np.isfinite(each.processed))) == {0, 1, 2, 3}
    assert each.processed[:4].tolist() == [0, -0.5, -1, -1.5]
    assert each.processed.dtype == np.float32


@pytest.mark.parametrize(
    "fields",
    [
        {"dry": Dry(0.8, 1.75, 2, 0, []), "top_p": 0.9},
        {"xtc": Xtc(0.4, 0.1, [1])},
        {"top_n_sigma": 0.03, "temperature": 2},
        {"typical_p": 0.5},
        {"repetition_penalty": 4, "repetition_penalty_range": 2},
        {"temperature_last": True, "temperature": 4, "min_p": 0.2},
    ],
)
def test_frequencies_and_processed_logits_fit_the_reference(fields):
    sampling, ids = Sampling(processed_logprobs=True, **fields), [1, 2, 3, 0, 1, 2, 3]
    off, on = (
        np.array(distribution(FALLING.tolist(), sampling, ids, 0, xtc_acts=x))
        for x in (False, True)
    )
    chance = sampling.xtc.probability if sampling.xtc else 0
    drawn = [picks(sampling, 1, ids, seed)[0] for seed in range(800)]
    assert_drawn_from(drawn, (1 - chance) * off + chance * on)
    each = sampler(sampling, ids)
    each.pick(FALLING)
    shares = np.exp(each.processed) / np.exp(each.processed).sum()
    assert np.allclose(shares, on, atol=1e-6) or np.allclose(shares, off, atol=1e-6)


def test_xtcs_coin_is_tossed_anew_at_each_position_and_replays():
    sampling = Sampling(top_k=2, temperature=0.02, xtc=Xtc(0.25, 0, []))
    drawn = picks(sampling, 400, seed=5)
    assert_drawn_from(drawn, [0.75, 0.25])
    assert drawn == picks(sampling, 400, seed=5) != picks(sampling, 400, seed=6)


def test_a_resumed_sequence_goes_on_as_it_would_have():
    sampling = Sampling(
        temperature=0,
        presence_penalty=0.4,
        frequency_penalty=0.1,
        repetition_penalty=1.3,
        repetition_penalty_range=5,
        bad_words=[[0, 1, 2], [3, 0]],
        dry=Dry(0.5, 1.75, 1, 0, []),
    )
    whole = picks(sampling, 30, [0, 1])
    for at in range(1, 30, 4):
        assert picks(sampling, 30 - at, [0, 1, *whole[:at]], opening=Opening(at)) == whole[at:]
