"""float32 linear layers that read 16-bit weights, on x86.

Decoding is bound by reading weights, and most checkpoints hold only 16 bits of each. FBGEMM keeps
them that way and does the arithmetic in float32. oneDNN would also speed up true float32 weights,
but its kernels for ever new row counts make memory grow without end.
"""

import platform
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

_NEGLIGIBLE = 2.0**-24
_COLUMNS = 4000
"""The kernel reads all of a matrix for every few rows, so a wider one is cut to stay in cache."""
_READS_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
"""Layers that usually get the same input as a sibling."""


class _Product:
    """The weights of sibling layers side by side, so that one call serves them all."""

    def __init__(self, layers: list[Any], *, reuse_output: bool) -> None:
        self._widths = [len(layer.weight) for layer in layers]
        weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._parts = [
            torch.ops.quantized.linear_prepack_fp16(
                weight[at : at + _COLUMNS], None if bias is None else bias[at : at + _COLUMNS]
            )
            for at in range(0, len(weight), _COLUMNS)
        ]
        self._kernel = torch.ops.quantized.linear_dynamic_fp16.op
        self._kept = torch.empty(0) if reuse_output else None
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def output(self, number: int, x: Tensor) -> Tensor:
        """What the layer with this number makes of `x`."""
        if len(self._widths) == 1:
            return self._multiply(x)
        if x is not self._input or number not in self._unread:
            self._unread = dict(enumerate(self._multiply(x).split_with_sizes(self._widths, -1)))
        self._input = x if len(self._unread) > 1 else None
        return self._unread.pop(number)

    def _multiply(self, x: Tensor) -> Tensor:
        output: Tensor
        if len(self._parts) == 1:
            output = self._kernel(x, self._parts[0])
        else:
            output = self._room(torch.Size((*x.shape[:-1], sum(self._widths))))
            for part, columns in zip(self._parts, torch.split(output, _COLUMNS, -1), strict=True):
                columns.copy_(self._kernel(x, part))
        return output

    def _room(self, shape: torch.Size) -> Tensor:
        if self._kept is None:
            return torch.empty(shape)
        if len(self._kept) < shape.numel():
            self._kept = torch.empty(shape.numel())
        return self._kept[: shape.numel()].view(shape)


class PackedLinear(nn.Module):
    def __init__(self, product: _Product, number: int) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # Some models look up its dtype.
        self._product, self._number = product, number

    def forward(self, x: Tensor) -> Tensor:
        return self._product.output(self._number, x)


def pack_linear_layers(model: Any) -> None:
    """In a float32 model on the CPU, replace the layers whose weights float16 can hold.

    Each pass then overwrites the logits of the last: fresh pages cost as much as filling them.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not is_x86 or "fbgemm" not in torch.backends.quantized.supported_engines:
        return
    head = model.get_output_embeddings()

    def pack(names: list[str]) -> None:
        layers = [model.get_submodule(name) for name in names]
        if all(_fits_half(layer.weight) for layer in layers):
            product = _Product(layers, reuse_output=layers[0] is head)
            for number, name in enumerate(names):
                model.set_submodule(name, PackedLinear(product, number))

    # The library packs on one core. The output layer comes last and is the largest, so it leads.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(pack, reversed(_siblings(model))))


def _siblings(model: nn.Module) -> list[list[str]]:
    found = defaultdict(list)
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear:
            parent, _, own = name.rpartition(".")
            kind = (parent, _READS_WITH.get(own, own), layer.in_features, layer.bias is None)
            found[kind].append(name)
    return list(found.values())


def _fits_half(weight: Tensor) -> bool:
    return all((part.half() - part).abs_().max() < _NEGLIGIBLE for part in torch.split(weight, 256))
