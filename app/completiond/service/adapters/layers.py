"""The linear layers that an adapter may change, under the names that trainers give them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.pytorch_utils import Conv1D

from completiond.core.errors import StartupError
from completiond.service.loading.source import Source
from completiond.settings import Settings

_WRAPPERS = re.compile(r"^((model|language_model)\.)*")
"""A multimodal model's text layers lie under these, in an order that depends on the version of
transformers and on the class that the trainer loaded."""


class Shape(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Layers:
    shapes: Mapping[str, Shape]
    """Of the text model's linear layers but the output layer, as the engine names them."""
    towers: Collection[str]
    """The parts that no text passes through, such as a vision tower and its projector."""
    numbers_per_rank: int
    """The weights in an adapter of rank 1 on every linear layer, those of towers included."""
    embeddings: Mapping[str, int]
    """The number of weights in the embedding and in the output layer, by their inner names."""
    tied: Collection[str]
    """Both those names, if they share their weights."""

    def find(self, name: str) -> str | None:
        """The engine's name for the layer that an adapter calls `name`."""
        return name if name in self.shapes else self._by_inner_name.get(inner_name(name))

    def in_tower(self, name: str) -> bool:
        return _part(name) in self.towers

    @cached_property
    def _by_inner_name(self) -> dict[str, str]:
        return {inner_name(name): name for name in self.shapes}


def read_layers(settings: Settings, source: Source, *, whole: bool) -> Layers:
    """No weights are read. `whole` is for an engine that builds a multimodal model as a whole."""
    if source.config.name != "config.json":
        raise StartupError(f"Adapters need a config.json, and {settings.model} has none.")
    repo = source.model
    trust = {"trust_remote_code": bool(settings.engine_args.get("trust_remote_code"))}
    config = AutoConfig.from_pretrained(
        source.config.parent if repo.is_folder else repo.name,
        revision=repo.revision,
        token=repo.token,
        **trust,
    )
    multimodal = whole and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config, **trust)
    is_composite = model.config.get_text_config() is not model.config
    text = set((model.get_decoder() if is_composite else model).modules())
    head = model.get_output_embeddings()
    linear = {}
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and module is not head:
            linear[name] = Shape(module.in_features, module.out_features)
        elif type(module) is Conv1D:  # GPT-2's linear layer.
            linear[name] = Shape(module.nx, module.nf)
    shapes = {name: shape for name, shape in linear.items() if model.get_submodule(name) in text}
    towers = set(map(_part, linear)) - set(map(_part, shapes))
    ends = (model.get_input_embeddings(), head)
    embeddings = {
        inner_name(name): module.weight.numel()
        for name, module in model.named_modules()
        if module in ends
    }
    tied = list(embeddings) if head and head.weight is ends[0].weight else []
    return Layers(shapes, towers, sum(map(sum, linear.values())), embeddings, tied)


def inner_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _part(name: str) -> str:
    return inner_name(name).partition(".")[0]
