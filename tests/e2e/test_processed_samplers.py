"""Processed logprobs after the shared samplers."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import reference
from tests.support.sampling import as_sampling, distribution

pytestmark = pytest.mark.slow
PROMPT = [1, *[300, 301, 302] * 3]
DRY = {"dry_multiplier": 0.5, "dry_sequence_breakers": [], "logit_bias": {300: 9, 301: 9}}
CASES = [
    {"temperature": 1.1},
    {"top_n_sigma": 3, "temperature": 1.5, "top_p": 0.9},
    {"typical_p": 0.6, "temperature": 0.8, "top_k": 20},
    {"temperature_last": True, "temperature": 4, "min_p": 0.01},
    {"temperature_last": True, "temperature": 0.5, "top_p": 0.7},
    {"xtc_probability": 1, "xtc_threshold": 0.03, "temperature": 1.2},
    DRY | {"repetition_penalty": 1.2, "presence_penalty": 0.5, "top_p": 0.9, "top_k": 30},
    DRY | {"dry_multiplier": 900, "dry_base": 1, "temperature": 0.7, "top_p": 0.8},
]
REPLY = {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
REPLY |= {"logprobs_mode": "processed_logprobs", "max_tokens": 3, "seed": 3, "ignore_eos": True}


def test_logprobs_are_those_of_the_reference(trainer, engine, tiny_model):
    with ThreadPoolExecutor(len(CASES)) as pool:
        choices = pool.map(lambda fields: trainer.choice(PROMPT, **fields | REPLY), CASES)
    for fields, choice in zip(CASES, choices, strict=True):
        for at, top in enumerate(choice["logprobs"]["top_logprobs"]):
            ids = PROMPT + choice["token_ids"][:at]
            logits = reference(tiny_model).logits(ids)[-1].tolist()
            if engine == "vllm":
                logits[302] = -math.inf
            shares = distribution(logits, as_sampling(fields), ids, at)
            assert shares[choice["token_ids"][at]] > 0
            expected = [shares[int(label.removeprefix("token_id:"))] for label in top]
            assert list(map(math.exp, top.values())) == pytest.approx(expected, abs=1e-3), fields
