"""PEFT saves the embeddings with some adapters, trained or not."""

import json

import torch
from safetensors import safe_open

from completiond.engines.base import bad_adapter
from completiond.service.adapters.layers import Layers, inner_name
from completiond.service.loading.source import WEIGHTS, WEIGHTS_INDEX, Source


def is_untrained(source: Source, layers: Layers, layer: str, tensor: torch.Tensor) -> bool:
    """Whether these weights of an embedding or the output layer are the base model's."""
    for name in (layer, *layers.tied):
        if (base := _base_weights(source, f"{name}.weight")) is not None:
            # A trainer may have loaded the base in a narrower type, or in a wider one.
            return base.shape == tensor.shape and torch.equal(base.to(tensor.dtype), tensor)
    raise bad_adapter(f"has weights for {layer}, and the base has no safetensors to compare with.")


def _base_weights(source: Source, wanted: str) -> torch.Tensor | None:
    name = WEIGHTS
    if index := source.model.find(WEIGHTS_INDEX):
        files = json.loads(index.read_bytes())["weight_map"]
        name = next((file for key, file in files.items() if _is_key_of(key, wanted)), "")
    if not (path := name and source.model.find(name)):
        return None
    with safe_open(path, "pt") as file:
        key = next((key for key in file.keys() if _is_key_of(key, wanted)), None)  # noqa: SIM118
        return file.get_tensor(key) if key else None


def _is_key_of(key: str, weights: str) -> bool:
    """Some checkpoints, such as GPT-2's, leave out the first part of a name."""
    return inner_name(key) in (weights, weights.partition(".")[2])
