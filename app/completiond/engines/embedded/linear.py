"""float32 linear layers that read 16-bit weights, on x86.

Decoding is bound by reading weights, and most checkpoints hold only 16 bits of each. FBGEMM keeps
them that way and does the arithmetic in float32. oneDNN would also speed up true float32 weights,
but its kernels for ever new row counts make memory grow without end.
"""

import platform
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

_NEGLIGIBLE = 2.0**-24


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight.new_empty(0)  # Some models look up its dtype.
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
        self._kernel = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self._kernel(x, self._packed)
        return output


def pack_linear_layers(model: nn.Module) -> None:
    """In a float32 model on the CPU, replace the layers whose weights float16 can hold."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not is_x86 or "fbgemm" not in torch.backends.quantized.supported_engines:
        return

    def pack(name: str) -> None:
        layer = model.get_submodule(name)
        if type(layer) is nn.Linear and _fits_half(layer.weight):
            model.set_submodule(name, PackedLinear(layer))

    # The library packs on one core. The output layer comes last and is the largest, so it leads.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(pack, reversed([name for name, _ in model.named_modules()])))


def _fits_half(weight: Tensor) -> bool:
    return all((part.half() - part).abs_().max() < _NEGLIGIBLE for part in torch.split(weight, 256))
