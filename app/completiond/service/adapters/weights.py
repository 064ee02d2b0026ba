"""An adapter's tensors, checked against the model's layers and written out with a scale of 1."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from completiond.core.errors import first_line, shown
from completiond.service.adapters.config import LoraConfig, bad_adapter
from completiond.service.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_LARGEST = torch.finfo(torch.float16).max
"""A weight beyond this comes from a run that diverged, and would overflow some engines' type."""


class Layer(NamedTuple):
    inputs: int
    outputs: int


def linear_layers(source: Source, trust_remote_code: bool) -> dict[str, Layer]:
    """Those that an adapter may change: all but the output layer. No weights are read."""
    repo, trust = source.model, {"trust_remote_code": trust_remote_code}
    config = AutoConfig.from_pretrained(
        source.config.parent if repo.is_folder else repo.name,
        revision=repo.revision,
        token=repo.token,
        **trust,
    )
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, **trust)  # type: ignore[no-untyped-call]
    layers, head = {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and module is not head:
            layers[name] = Layer(module.in_features, module.out_features)
        elif type(module) is Conv1D:  # GPT-2's linear layer.
            layers[name] = Layer(module.nx, module.nf)
    return layers


def rewrite(file: Path, config: LoraConfig, layers: Mapping[str, Layer], folder: Path) -> list[str]:
    """Save the adapter in `folder` with each scale multiplied into B. Returns the layers' names."""
    try:
        given = load_file(file)
    except SafetensorError as error:
        raise bad_adapter(f"has a broken {ADAPTER_WEIGHTS}: {first_line(error)}") from None
    names = sorted({_layer_of(key, layers) for key in given})
    if not names:
        raise bad_adapter("has no weights.")
    tensors, highest = {}, 0
    for name, (rank, scale) in config.ranks_and_scales(names).items():
        a, b = (f"base_model.model.{name}.lora_{half}.weight" for half in "AB")
        tensors[a] = _checked(a, given.get(a), [rank, layers[name].inputs], 1)
        tensors[b] = _checked(b, given.get(b), [layers[name].outputs, rank], scale)
        highest = max(highest, rank)
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    plain = {"peft_type": "LORA", "r": highest, "lora_alpha": highest, "target_modules": names}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(plain))
    return names


def _layer_of(key: str, layers: Mapping[str, Layer]) -> str:
    if not ((match := _KEY.fullmatch(key)) and match[1] in layers):
        raise bad_adapter(
            f"has {shown(key, 200)}, which is not LoRA for a linear layer of this model, such as "
            f"{shown(next(iter(layers), None), 200)}. Embeddings, biases and the output layer "
            "cannot be adapted."
        )
    return match[1]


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
