"""Right answers from plain transformers."""

from functools import cache

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)


class Reference:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        has_tower = hasattr(AutoConfig.from_pretrained(name), "vision_config")
        kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        self.model = kind.from_pretrained(name, dtype=torch.float32)

    def encode(self, text):
        return self.tokenizer(text).input_ids

    @torch.inference_mode()
    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0]

    def scores(self, ids):
        """The logprob of each token after the first."""
        logprobs = self.logits(ids).log_softmax(-1)
        return [logprobs[at, token].item() for at, token in enumerate(ids[1:])]

    def greedy(self, ids, count, **options):
        inputs = torch.tensor([ids])
        mask = torch.ones_like(inputs)
        output = self.model.generate(
            inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, **options
        )
        return output[0, len(ids) :].tolist()


reference = cache(Reference)
