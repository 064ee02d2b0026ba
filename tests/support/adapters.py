"""LoRA adapters that PEFT made, and the checks that every engine must pass with them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.reference import Reference

PATTERNED = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, r"layers\.1\..*o_proj|dense": 12},
    "alpha_pattern": {"v_proj": 3, r"^model\.layers\.0\.self_attn\.q_proj": 20.5},
}


def save_adapter(model, folder, seed=0, **options):
    """Save a random adapter for any model. Returns a `Reference` with it merged in."""
    merged = Reference(str(model))
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    torch.manual_seed(seed)
    adapted = get_peft_model(
        merged.model, LoraConfig(init_lora_weights=False, **defaults | options)
    )
    adapted.save_pretrained(folder)
    merged.model = adapted.merge_and_unload()
    return merged


def load(server, name, path, **fields):
    response = server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **fields)
    assert response.status_code == 200, response.text
    return response


@contextmanager
def loaded(server, **paths):
    try:
        for name, path in paths.items():
            load(server, name, path)
        yield
    finally:
        for name in paths:
            server.post("/v1/unload_lora_adapter", lora_name=name)


def assert_logprobs(found, right, ids):
    """`found` are those of the last of the ids."""
    expected = [max(score, -9999) for score in right.scores(ids)[-len(found) :]]
    assert found == pytest.approx(expected, abs=1e-3)


def check(server, name, right, ids, max_tokens=3):
    """Prompt and sampled logprobs equal the reference's. Returns the reply."""
    fields = {"echo": True, "logprobs": 0, "return_token_ids": True, "ignore_eos": True, "seed": 1}
    reply = server.complete(ids, model=name, max_tokens=max_tokens, **fields)
    (choice,) = reply["choices"]
    assert_logprobs(choice["logprobs"]["token_logprobs"][1:], right, ids + choice["token_ids"])
    return reply


def check_together(server, references, ids, max_tokens=3):
    """The same for several models at once, so that they share steps."""
    with ThreadPoolExecutor(len(references)) as pool:
        jobs = [pool.submit(check, server, *each, ids, max_tokens) for each in references.items()]
        return [job.result() for job in jobs]
