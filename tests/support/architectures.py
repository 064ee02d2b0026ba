"""Tiny models of each architecture that is tested. `ARCHITECTURES` have a fused decoder."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.plans import stock_tokenizer
from tests.support.tiny import save_tiny_model

_PLAIN_HEADS = {"num_key_value_heads": 2}
_OPT = _PLAIN_HEADS | {"ffn_dim": 96}
_TWO_KINDS = {"sliding_window": 30, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "llama odd-sizes": {
        "hidden_size": 90,
        "intermediate_size": 101,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 22,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4},
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen2": _TWO_KINDS | {"use_sliding_window": True},
    "qwen3": {},
    "phi3": {"sliding_window": 21},
    "stablelm": {},
    "stablelm parallel": {"qk_layernorm": True, "use_parallel_residual": True},
    "nemotron": {},
    "gpt_neox": _PLAIN_HEADS,
    "gpt_neox sequential": _PLAIN_HEADS | {"use_parallel_residual": False},
    "opt": _OPT | {"word_embed_proj_dim": 64},
    "opt post-norm": _OPT | {"word_embed_proj_dim": 32, "do_layer_norm_before": False},
    "mistral": {"sliding_window": 30},
    "gemma3_text": _TWO_KINDS,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
BATCHED_IN_TORCH = {
    "gemma": {},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.1},
    "mixtral": _EXPERTS | {"sliding_window": 30},
    "olmo2": {},
    "phi": {},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 32},
    "smollm3": _TWO_KINDS | {"no_rope_layers": [1, 0], "use_sliding_window": True},
}
STOCK = {
    "bloom": {},
    "gemma2": _TWO_KINDS | {"attn_logit_softcapping": 2.0},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 30,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 16,
    },
    "gpt_oss": _TWO_KINDS | _EXPERTS,
    "gptj": {"rotary_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": _EXPERTS
    | {"floor_scale": 41, "attn_scale": 2.0, "attention_chunk_size": 30}
    | {"no_rope_layers": [1, 0], "intermediate_size_mlp": 96},
    "mamba": {},
    "openai-gpt": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
"""Families that run through their stock pass. The first GPT has no cache at all."""


def save_architecture(folder, name):
    """Norms and biases start as ones and zeros, which would hide a mix-up, so they get noise.

    So does every weight of GPT-2, whose checkpoints need all 32 bits. OPT's are float16.
    """
    options = (ARCHITECTURES | BATCHED_IN_TORCH | STOCK).get(name, {})
    save_tiny_model(folder, stock_tokenizer("byte-fallback"), name.split()[0], **options)
    weights = load_file(path := Path(folder, "model.safetensors"))
    for key, weight in weights.items():
        if weight.ndim == 1 or name in ("gpt2", "opt"):
            weight = weight + torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.01)
        weights[key] = weight.half().float() if name == "opt" else weight.clone()
    save_file(weights, path, {"format": "pt"})
    return str(folder)
