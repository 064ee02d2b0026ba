"""A tiny model with the oddities of real ones, each of which has caught an engine out."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import CODE_LLAMA, byte_fallback_tokenizer, save_tiny_model

IMPOSSIBLE = 10
"""Its logit is always -inf."""
TIED_PROMPT = [1, 300, 301, 302]
"""After it, the likeliest token ties with these."""
TIED = [11, 12, 13]
BEYOND = "<beyond>"
"""The tokenizer's last token. A model with a `padding` of -1 lacks it."""


def save_awkward_model(folder, padding=5, favourite=None):
    """It has no generation_config.json, and only config.json names the EOS 3, and one too high."""
    tokenizer = byte_fallback_tokenizer((*CODE_LLAMA, "<think>", "</think>", BEYOND))
    # Phi's output layer has a bias, which can hold the -inf.
    save_tiny_model(folder, tokenizer, "phi", eos=[2, 3, 9999], vocab_size=len(tokenizer) + padding)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model.lm_head.bias[IMPOSSIBLE] = -torch.inf
    if favourite:
        model.lm_head.bias[favourite] = 12
    best = model(torch.tensor([TIED_PROMPT])).logits[0, -1].argmax()
    model.lm_head.weight[TIED] = model.lm_head.weight[best].clone()
    model.save_pretrained(folder)
    Path(folder, "generation_config.json").unlink()
    assert json.loads(Path(folder, "config.json").read_text())["eos_token_id"] == [2, 3, 9999]
    return str(folder)
