"""Put packed matrices in the place of a model's linear layers and embeddings."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from completiond.engines.embedded.cpu.products.matmul import (
    FloatMatrix,
    Matrix,
    allocate,
    narrowest,
    packed_size,
)
from completiond.engines.embedded.cpu.program import Program


class PackedWeight:
    """Stands in for a layer's `weight`, since some models read one without calling its layer.

    Rows are looked up in the packed matrix. For any other use it is unpacked.
    """

    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        self.matrix, self.dtype, self.device = matrix, dtype, torch.device("cpu")
        self.shape = torch.Size((matrix.outputs, matrix.inputs))

    def __getitem__(self, index: Any) -> Tensor:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        return self.matrix.rows(torch.arange(self.shape[0])[rows]).to(self.dtype)[..., *columns]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self[:] @ other

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_"):  # A change in place would reach only a copy.
            raise AttributeError(f"a packed weight has no {name}")
        return getattr(self[:], name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.embedding:
            ids, weight = args[:2]
            return weight.matrix.rows(ids).to(weight.dtype)
        args, kwargs = tree_map_only(cls, lambda weight: weight[:], (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinear(nn.Module):
    def __init__(self, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.matrix = PackedWeight(matrix, dtype), matrix
        self.in_features, self.out_features = matrix.inputs, matrix.outputs
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, self.matrix.inputs).float().contiguous()
        out, program = torch.empty(len(flat), self.matrix.outputs), Program()
        self.matrix.multiply(program, torch.tensor([0, len(flat)]), flat, out, self.bias)
        program.run()
        return out.view(*x.shape[:-1], self.matrix.outputs).to(x.dtype)


def pack_layers(model: Any, dtype: torch.dtype, release: Callable[[Tensor], None]) -> None:
    """One by one, so that only one is in memory twice. Each is given to `release` afterwards."""
    tied = defaultdict(list)
    for name, layer in model.named_modules():
        if type(layer) in (nn.Linear, Conv1D) or isinstance(layer, nn.Embedding):
            tied[id(layer.weight)].append(name)

    def weight(name: str) -> Tensor:
        layer = model.get_submodule(name)
        tensor: Tensor = layer.weight.T if type(layer) is Conv1D else layer.weight
        return tensor

    dtypes, sizes = [], []
    for name, *_ in tied.values():
        dtypes.append(narrowest(weight(name)))
        sizes.append(packed_size(weight(name)) * dtypes[-1].itemsize)
    memory = allocate(sum(sizes), torch.uint8).split_with_sizes(sizes)
    for names, stored, own in zip(tied.values(), dtypes, memory, strict=True):
        matrix = FloatMatrix(weight(names[0]), own.view(stored))
        release(weight(names[0]))
        for name in names:
            install(model, name, matrix, dtype)


def install(model: Any, name: str, matrix: Matrix, dtype: torch.dtype) -> None:
    layer: Any = model.get_submodule(name)
    if not hasattr(layer, "num_embeddings"):
        model.set_submodule(name, PackedLinear(matrix, layer.bias, dtype))
        return
    # An embedding keeps its class, which may scale the rows or shift the ids.
    del layer.weight
    layer.weight = PackedWeight(matrix, dtype)
    # transformers takes a model's dtype and device from its first parameter.
    layer.like = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
