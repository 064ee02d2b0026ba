"""Tiny multimodal models, each with a vision tower that no text passes through."""

import torch
import transformers

from tests.support.tiny import byte_fallback_tokenizer, tiny_sizes

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
_QWEN_TOWER |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
_QWEN_TEXT = {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MULTIMODAL = {
    "gemma3": ({"layer_types": ["sliding_attention", "full_attention"]}, _TOWER),
    "mistral3": ({"model_type": "mistral"}, _TOWER | {"head_dim": 32}),
    "qwen3_vl": (_QWEN_TEXT, _QWEN_TOWER),
    "qwen3_5": (_QWEN_TEXT | _GATED_DELTA, _QWEN_TOWER),
}


def save_multimodal_model(folder, architecture):
    tokenizer, (text, tower) = byte_fallback_tokenizer(), MULTIMODAL[architecture]
    config = transformers.AutoConfig.for_model(
        architecture, text_config=tiny_sizes(tokenizer) | text, vision_config=dict(tower)
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
