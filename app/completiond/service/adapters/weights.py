"""An adapter's tensors, checked against the model's layers and written out with a scale of 1."""

import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from completiond.core.errors import first_line, shown
from completiond.engines.base import bad_adapter
from completiond.service.adapters.config import LoraConfig
from completiond.service.adapters.embeddings import is_untrained
from completiond.service.adapters.layers import Layers, inner_name
from completiond.service.loading.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source

_PREFIX = "base_model.model."
_KEY = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
_WRAPPERS = re.compile(r"\b_orig_mod\.|(?<=lora_[AB])\.default(?=\.weight$)")
"""torch.compile leaves the first in a key, and a raw state dict has PEFT's name for the adapter."""
_LARGEST = torch.finfo(torch.float16).max
"""A weight beyond this comes from a run that diverged, and would overflow some engines' type."""


def rewrite(
    file: Path, config: LoraConfig, source: Source, layers: Layers, folder: Path
) -> list[str]:
    """Save the adapter in `folder` with each scale multiplied into B. Returns the layers' names."""
    try:
        saved = load_file(file)
    except SafetensorError as error:
        raise bad_adapter(f"has a broken {ADAPTER_WEIGHTS}: {first_line(error)}") from None
    given = {_WRAPPERS.sub("", key): tensor for key, tensor in saved.items()}
    if len(given) < len(saved):
        raise bad_adapter("has weights for one layer under two names.")
    for key in list(given):
        layer = inner_name(key.removeprefix(_PREFIX)).removesuffix(".weight")
        if (layer := layer.removesuffix(".base_layer")) in layers.embeddings and not is_untrained(
            source, layers, layer, given.pop(key)
        ):
            raise bad_adapter(
                f"has {shown(key, 200)}, which differs from the base model's. Embeddings and the "
                "output layer cannot be adapted, so merge it into its base."
            )
    # Only text is served, so what an adapter does to a tower changes no result.
    keys = [key for key in given if not layers.in_tower(key.removeprefix(_PREFIX))]
    names = dict(sorted({_layer_of(key, layers) for key in keys}))
    if not names:
        raise bad_adapter("has no weights for a layer that text passes through.")
    tensors, highest = {}, 0
    for theirs, (rank, scale) in config.ranks_and_scales(names).items():
        (a, b), (our_a, our_b) = _keys(theirs), _keys(names[theirs])
        if our_a in tensors:
            raise bad_adapter(f"has weights for {names[theirs]} under two names.")
        shape = layers.shapes[names[theirs]]
        tensors[our_a] = _checked(a, given.get(a), [rank, shape.inputs], 1)
        tensors[our_b] = _checked(b, given.get(b), [shape.outputs, rank], scale)
        highest = max(highest, rank)
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    ours = sorted(names.values())
    plain = {"peft_type": "LORA", "r": highest, "lora_alpha": highest, "target_modules": ours}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(plain))
    return ours


def _keys(layer: str) -> list[str]:
    return [f"{_PREFIX}{layer}.lora_{half}.weight" for half in "AB"]


def _layer_of(key: str, layers: Layers) -> tuple[str, str]:
    """The adapter's name for the key's layer, and the engine's."""
    if not ((match := _KEY.fullmatch(key)) and (ours := layers.find(match[1]))):
        raise bad_adapter(
            f"has {shown(key, 200)}, which is not LoRA for a linear layer of this model, such as "
            f"{shown(next(iter(layers.shapes), None), 200)}. Embeddings, biases and the output "
            "layer cannot be adapted."
        )
    return match[1], ours


def _checked(key: str, tensor: torch.Tensor | None, shape: list[int], scale: float) -> torch.Tensor:
    if tensor is None:
        raise bad_adapter(f"lacks {key}.")
    if list(tensor.shape) != shape:
        raise bad_adapter(
            f"has {key} in the shape {shown(list(tensor.shape))}, where this model and the "
            f"adapter's rank need {shape}."
        )
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise bad_adapter(f"has {key} as {tensor.dtype}, and not as floats of 16 bits or more.")
    scaled = tensor.float() * scale
    if not scaled.abs().max() <= _LARGEST:
        raise bad_adapter(f"has a weight in {key} that is not a number, or is over {_LARGEST:.0f}.")
    return scaled
