"""Adapters on the embedded engine, against PEFT."""

import asyncio

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from completiond import CompletionError
from completiond.core.planning.plan import CacheNamespace
from completiond.engines.base import Adapter, ScoreRequest
from completiond.engines.embedded.cpu import program
from completiond.engines.embedded.engine import EmbeddedEngine
from tests.support.architectures import save_architecture
from tests.support.plans import files

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
IDS = list(range(20, 60))


def save_adapter(model, folder, targets, rank):
    """Return the adapter, and PEFT's scores of `IDS` with it."""
    torch.manual_seed(rank)
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False
    )
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).eval()
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return Adapter(folder.name, folder, tuned.base_model.targeted_module_names), scores(tuned)


@torch.inference_mode()
def scores(model):
    logprobs = model(torch.tensor([IDS])).logits[0].log_softmax(-1)
    return logprobs[range(len(IDS) - 1), IDS[1:]].numpy()


async def score(engine, adapter):
    request = ScoreRequest(IDS, CacheNamespace(adapter=adapter), 1, len(IDS) - 1, 1)
    return (await engine.score(request)).rows.logprobs[:, 0]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", ["v_proj", "up_proj"]),
        ("gpt2", ["c_attn"]),
        ("opt", ["k_proj", "fc2"]),
        ("olmo2", ["q_proj"]),
        ("lfm2", ["q_proj"]),
    ],
)
def test_adapters_and_the_base_share_a_step(tmp_path, monkeypatch, kernels, name, targets):
    monkeypatch.setattr(program, "AVAILABLE", kernels)
    model = save_architecture(tmp_path, name)
    wide, wide_scores = save_adapter(model, tmp_path / "wide", "all-linear", 4)
    narrow, narrow_scores = save_adapter(model, tmp_path / "narrow", targets, 3)
    base_scores = scores(AutoModelForCausalLM.from_pretrained(model))
    assert np.abs(wide_scores - base_scores).max() > 0.01

    async def use(engine):
        await engine.add_adapter(wide)
        await engine.add_adapter(narrow)
        got = await asyncio.gather(*(score(engine, name) for name in ("wide", None, "narrow")))
        np.testing.assert_allclose(got, [wide_scores, base_scores, narrow_scores], atol=1e-3)
        await engine.remove_adapter("wide")
        np.testing.assert_allclose(await score(engine, "narrow"), narrow_scores, atol=1e-3)
        with pytest.raises(CompletionError, match="not loaded"):
            await score(engine, "wide")

    engine = EmbeddedEngine({"model": model}, lambda: files(model).tokenizer)
    try:
        asyncio.run(use(engine))
    finally:
        engine.close()
