"""Adapters on multimodal models and on experts, and the memory that vLLM sets aside for them."""

import json
import re

import pytest

from tests.support.adapters import check_together, load, loaded, save_adapter
from tests.support.forked import fork_vllms_processes
from tests.support.multimodal import MULTIMODAL, save_multimodal_model
from tests.support.reference import reference
from tests.support.servers import run_server
from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model
from tests.support.wire import refusal

pytestmark = [pytest.mark.vllm, pytest.mark.lengthy]
ENGINE = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "enable_prefix_caching": False}
ENGINE["worker_cls"] = "tests.support.worker.Worker"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def holdings(log):
    return json.loads(re.search("The worker holds (.*)", log)[1])


def kinds(names):
    return {name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_an_adapter_on_a_multimodal_model_whose_tower_stays_on_disk(
    architecture, open_model, tmp_path, tokens, capfd
):
    fork_vllms_processes()
    model, ids = save_multimodal_model(tmp_path / "model", architecture), tokens(8)
    merged = save_adapter(model, tmp_path / "adapter")
    # On a CPU, vLLM's gated delta rule takes only 16 bits.
    dtype, tolerance = ("bfloat16", 0.15) if architecture == "qwen3_5" else ("float32", 1e-3)
    expected = {"tuned": merged.scores(ids), model: reference(model).scores(ids)}
    assert expected["tuned"] != pytest.approx(expected[model], abs=1.5)
    adapters = {"tuned": tmp_path / "adapter"}
    with open_model(model, ENGINE, adapters=adapters, dtype=dtype, max_model_len=64) as opened:
        for name, scores in expected.items():
            found = opened.score(ids, model=name).choices[0].logprobs.token_logprobs[1:]
            assert found == pytest.approx(scores, abs=tolerance)
    held = holdings(capfd.readouterr().out)
    assert all(name.startswith("language_model.") for name in held["weights"])
    assert "lm_head" not in kinds(held["wrapped"])
    assert held["rank"] == 8


def test_adapters_on_data_parallel_ranks_that_share_experts(tmp_path, tokens):
    model = save_tiny_model(tmp_path / "model", byte_fallback_tokenizer(), "qwen3_moe", **EXPERTS)
    attention = {"target_modules": ["q_proj", "o_proj"]}
    arguments = ENGINE | {"data_parallel_size": 2, "max_loras": 2}
    with run_server("vllm", model, engine_args=arguments, adapter_dir=tmp_path) as server:
        assert kinds(holdings(server.log())["wrapped"]) == {"qkv_proj", "o_proj"}
        first = save_adapter(model, tmp_path / "first", 1, **attention)
        with loaded(server, tuned="first"):
            check_together(server, {None: reference(model), "tuned": first}, tokens(8), 2)
            for seed in (2, 3):  # Each takes the slot that the one before it left.
                retrained = save_adapter(model, tmp_path / "first", seed, **attention)
                load(server, "tuned", "first", load_inplace=True)
                check_together(server, {None: reference(model), "tuned": retrained}, tokens(8), 1)
            for seed, name in enumerate(("second", "third"), 4):
                save_adapter(model, tmp_path / name, seed, **attention)
            load(server, "second", "second")
            third = server.post("/v1/load_lora_adapter", lora_name="third", lora_path="third")
            assert "`max_loras`" in refusal(third)["message"]
