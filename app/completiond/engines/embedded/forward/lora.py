"""LoRA adapters: their weights, and hooks that apply each to the rows of its own sequences."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from completiond.engines.base import Adapter


class Update(NamedTuple):
    """What an adapter adds to one layer's output: `x @ a.T @ b.T`."""

    a: Tensor
    b: Tensor


def read_updates(adapter: Adapter) -> dict[str, Update]:
    """In float32, by the layer's name. They are copies, which outlast the adapter's file."""
    weights, updates = load_file(adapter.folder / "adapter_model.safetensors"), {}
    for name in adapter.layers:
        a, b = (weights[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
        updates[name] = Update(a.to(torch.float32, copy=True), b.to(torch.float32, copy=True))
    return updates


class Hooks:
    """Only layers that some adapter changes have a hook, so the base model alone pays nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.adapters: dict[str, dict[str, Update]] = {}
        self._hooks: list[RemovableHandle] = []
        self._tokens: dict[str, Tensor] = {}
        self._for_all: str | None = None

    def add(self, adapter: Adapter) -> None:
        like = (self._model.device, self._model.dtype)
        self.adapters[adapter.digest] = {
            name: Update(a.to(*like), b.to(*like)) for name, (a, b) in read_updates(adapter).items()
        }
        self._place_hooks()

    def remove(self, digest: str) -> None:
        self.adapters.pop(digest, None)
        self._place_hooks()

    def select(self, tokens: Sequence[str | None]) -> None:
        """Name each token's adapter for the next pass."""
        groups = defaultdict(list)
        for row, digest in enumerate(tokens):
            if digest:
                groups[digest].append(row)
        device = self._model.device
        self._tokens = {key: torch.tensor(rows, device=device) for key, rows in groups.items()}

    def select_all(self, digest: str | None) -> None:
        """The next pass has one adapter, so it does not matter how a layer arranges its tokens."""
        self._for_all = digest

    def _place_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            self._model.get_submodule(name).register_forward_hook(partial(self._apply, name))
            for name in set().union(*self.adapters.values())
        ]

    def _apply(self, name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if self._for_all and (update := self.adapters[self._for_all].get(name)):
            output += inputs[0] @ update.a.T @ update.b.T
        for digest, rows in self._tokens.items():
            if update := self.adapters[digest].get(name):
                x = inputs[0].index_select(-2, rows)
                output.index_add_(-2, rows, x @ update.a.T @ update.b.T)
