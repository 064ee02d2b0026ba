"""Tiny models of each architecture that has a fused decoder, and of its variants."""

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


def save_architecture(folder, name):
    """Norms and biases start as ones and zeros, which would hide a mix-up, so they get noise.

    So does every weight of GPT-2, whose checkpoints need all 32 bits. OPT's are float16.
    """
    options = ARCHITECTURES.get(name, {})
    save_tiny_model(folder, stock_tokenizer("byte-fallback"), name.split()[0], **options)
    weights = load_file(path := Path(folder, "model.safetensors"))
    for key, weight in weights.items():
        if weight.ndim == 1 or name in ("gpt2", "opt"):
            weight = weight + torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.01)
        weights[key] = weight.half().float() if name == "opt" else weight.clone()
    save_file(weights, path, {"format": "pt"})
    return str(folder)
