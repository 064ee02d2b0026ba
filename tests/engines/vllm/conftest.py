"""Small engines and awkward models, which bring out vLLM's own edge cases."""

import json
import random

import pytest

from tests.support.awkward import save_awkward_model
from tests.support.reference import reference
from tests.support.servers import run_server

SMALL_ENGINE = {
    "max_num_batched_tokens": 64,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 12,
    "scheduler_reserve_full_isl": False,
}
"""Prefill comes in chunks, and 12 blocks of 32 tokens fill up soon enough to preempt."""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_awkward_model(tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="session")
def right(model):
    return reference(model)


@pytest.fixture(scope="session")
def runner(engine, model, adapter_dir):
    arguments = SMALL_ENGINE | {"reasoning_parser": "deepseek_r1"}
    with run_server(
        engine,
        model,
        engine_args=arguments,
        max_model_len=256,
        adapter_dir=adapter_dir,
    ) as server:
        yield server


@pytest.fixture(scope="session")
def unpadded(tmp_path_factory):
    """The reference for a model that has one token fewer than its tokenizer, and loves one."""
    return reference(
        save_awkward_model(tmp_path_factory.mktemp("unpadded"), padding=-1, favourite=300)
    )


@pytest.fixture(scope="session")
def speculating(engine, unpadded):
    speculation = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    speculation["prompt_lookup_min"] = 1
    arguments = SMALL_ENGINE | {"max_num_seqs": 2, "speculative_config": json.dumps(speculation)}
    folder = unpadded.model.name_or_path
    with run_server(engine, folder, engine_args=arguments, max_model_len=128) as server:
        yield server


@pytest.fixture
def tokens(request):
    draws = random.Random(request.node.name)
    return lambda count: draws.choices(range(20, 370), k=count)
