"""float32 linear layers with weights laid out for x86 kernels, two to four times as fast."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_NEGLIGIBLE = 2.0**-24


class PackedLinear(nn.Module):
    """Arithmetic is float32 either way.

    Decoding is bound by reading weights, and most checkpoints hold only 16 bits of each. Where
    float16 storage loses nothing above the smallest of its steps, FBGEMM reads half the bytes.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.new_empty(0)  # Some models look up its dtype.
        weight = weight.contiguous()
        if "fbgemm" in torch.backends.quantized.supported_engines and _fits_half(weight):
            self._kernel = torch.ops.quantized.linear_dynamic_fp16.default
            self._operands: tuple[object, ...] = (
                torch.ops.quantized.linear_prepack_fp16(weight, bias),
            )
        else:
            self._kernel = torch.ops.mkldnn._linear_pointwise.default
            self._operands = (
                torch.ops.mkldnn._reorder_linear_weight(weight, 16),
                bias,
                "none",
                [],
                "",
            )

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self._kernel(x, *self._operands)
        return output


def _fits_half(weight: Tensor) -> bool:
    return all((part.half() - part).abs_().max() < _NEGLIGIBLE for part in torch.split(weight, 256))


def pack_linear_layers(model: nn.Module) -> None:
    """Replace the plain linear layers of a float32 model on the CPU, if that is an x86."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return
    # oneDNN keeps a kernel for each shape and row count. The default 1,024 of them take 500 MiB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")

    def pack(name: str) -> None:
        layer = model.get_submodule(name)
        if type(layer) is nn.Linear:
            model.set_submodule(name, PackedLinear(layer.weight, layer.bias))
        elif type(layer) is Conv1D:
            model.set_submodule(name, PackedLinear(layer.weight.t(), layer.bias))

    # The library packs on one core. The output layer comes last and is the largest, so it leads.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(pack, reversed([name for name, _ in model.named_modules()])))
