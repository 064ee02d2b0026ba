"""LoRA adapters, each applied to the rows of its own sequences."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from completiond.engines.base import Adapter


class _Update(NamedTuple):
    """What an adapter adds to one layer's output: `x @ a.T @ b.T`. The scale is part of `b`."""

    a: Tensor
    b: Tensor


class Adapters:
    """Only layers that some adapter changes have a hook, so the base model alone pays nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._updates: dict[str, dict[str, _Update]] = {}
        self._hooks: list[RemovableHandle] = []
        self._tokens: dict[str, Tensor] = {}
        self._rows: dict[str, Tensor] = {}

    def __contains__(self, digest: str | None) -> bool:
        return digest is None or digest in self._updates

    def add(self, adapter: Adapter) -> None:
        weights = load_file(adapter.folder / "adapter_model.safetensors")
        like = {"device": self._model.device, "dtype": self._model.dtype, "copy": True}
        updates = {}
        for name, scale in adapter.scales.items():
            a, b = (weights[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
            updates[name] = _Update(a.to(**like), (b.float() * scale).to(**like))
        self._updates[adapter.digest] = updates
        self._place_hooks()

    def remove(self, digest: str) -> None:
        self._updates.pop(digest, None)
        self._place_hooks()

    def select(self, tokens: Sequence[str | None], rows: Sequence[int]) -> None:
        """Name each token's adapter for the next pass. The output layer sees only `rows`."""
        if self._updates:
            self._tokens = self._group(tokens)
            self._rows = self._group([tokens[row] for row in rows])

    def _group(self, digests: Sequence[str | None]) -> dict[str, Tensor]:
        groups = defaultdict(list)
        for row, digest in enumerate(digests):
            if digest:
                groups[digest].append(row)
        return {key: torch.tensor(rows, device=self._model.device) for key, rows in groups.items()}

    def _place_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            self._model.get_submodule(name).register_forward_hook(partial(self._apply, name))
            for name in set().union(*self._updates.values())
        ]

    def _apply(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        is_head = layer is self._model.get_output_embeddings()
        for digest, rows in (self._rows if is_head else self._tokens).items():
            if update := self._updates[digest].get(name):
                x = inputs[0].index_select(-2, rows)
                output.index_add_(-2, rows, x @ update.a.T @ update.b.T)
