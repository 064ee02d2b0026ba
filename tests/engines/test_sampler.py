"""The embedded sampler on given logits."""

from dataclasses import replace

import numpy as np
import pytest

from completiond.core.errors import CompletionError
from completiond.core.plan import CacheNamespace, Sampling
from completiond.engines.base import GenerateRequest
from completiond.engines.embedded.sampler import Sampler

FALLING = -np.arange(600, dtype=np.float32) / 4


def sampler(sampling, ids=(9,), seed=0):
    return Sampler(GenerateRequest(list(ids), CacheNamespace(), sampling, 99, seed), None)


def picks(sampling, count, ids=(9,), seed=0):
    each = sampler(sampling, ids, seed)
    return [each.pick(FALLING) for _ in range(count)]


@pytest.mark.parametrize(
    ("fields", "ids", "expected"),
    [
        ({"allowed_token_ids": [7, 5]}, [9], [5, 5, 5]),
        ({"first_allowed": [7, 5]}, [9], [5, 0, 0]),
        ({"first_banned": [0, 1], "resumed": 1}, [9, 9], [2, 0, 0]),
        ({"bad_words": [[0], [1, 1, 1]]}, [1, 1], [1, 1, 2]),
        ({"bad_words": [[0], [1, 1, 1]], "resumed": 1}, [1, 1], [1, 2, 1]),
        ({"presence_penalty": 2, "resumed": 1}, [0, 1], [0, 2, 3]),
        ({"min_tokens": 2, "stop_ids": frozenset([0]), "resumed": 1}, [9, 9], [1, 1, 0]),
    ],
)
def test_masks(fields, ids, expected):
    assert picks(Sampling(temperature=0, **fields), 3, ids) == expected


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
