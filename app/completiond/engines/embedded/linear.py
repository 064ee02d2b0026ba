"""Linear layers with weights laid out for oneDNN, which makes them about twice as fast on x86."""

import os
import platform

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)
        self._bias = None if bias is None else bias.detach()
        self._apply_weight = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self._apply_weight(x, self.weight, self._bias, "none", [], "")
        return output


def pack_linear_layers(model: nn.Module) -> None:
    """Replace a float32 CPU model's plain linear layers, where that pays."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return
    # A kernel is kept for each shape and row count. The default 1,024 of them take 500 MiB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    for name in [name for name, _ in model.named_modules()]:
        layer = model.get_submodule(name)
        if type(layer) is nn.Linear:
            model.set_submodule(name, PackedLinear(layer.weight, layer.bias))
        elif type(layer) is Conv1D:
            model.set_submodule(name, PackedLinear(layer.weight.t(), layer.bias))
