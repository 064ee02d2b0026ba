"""PEFT's adapter_config.json: whether it is a plain LoRA, and each layer's rank and scale."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath
from typing import Self, TypeVar

from pydantic import Field, PositiveInt, ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from completiond.core.errors import shown
from completiond.core.request.fields import Fields, explain
from completiond.engines.base import bad_adapter
from completiond.service.loading.source import ADAPTER_CONFIG

T = TypeVar("T")
_MAX_PATTERNS = 2048
_HARMLESS = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config", "ensure_weight_tying"),
)
"""These shape only training, or what the weights' names show. Any other option must be off."""
_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Other initialisations, such as PiSSA, also change the base model's weights."""


class _Kind(Fields):
    peft_type: str = "LORA"
    task_type: str = "CAUSAL_LM"
    bias: str = "none"

    def check(self) -> None:
        for name, value in self:
            if field := _Kind.model_fields.get(name):
                refused = value != field.default
            else:
                refused = value and name not in (*_HARMLESS, *LoraConfig.model_fields)
            if refused:
                raise bad_adapter(
                    f"has {shown(name)} set to {shown(value)}. Only plain LoRA on the linear "
                    "layers of a causal language model can be served. Merge it into its base."
                )


class LoraConfig(Fields):
    r: PositiveInt
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field({}, max_length=_MAX_PATTERNS)
    alpha_pattern: dict[str, float] = Field({}, max_length=_MAX_PATTERNS)
    init_lora_weights: bool | str = True
    base_model_name_or_path: str = ""
    revision: str | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            _Kind.model_validate_json(data).check()
            config = cls.model_validate_json(data)
        except ValidationError as error:
            raise bad_adapter(f"has a broken {ADAPTER_CONFIG}: {explain(error).message}") from None
        if str(config.init_lora_weights).lower() not in _KEEP_THE_BASE:
            raise bad_adapter(
                f"was initialised by {shown(config.init_lora_weights)}, which changes the base "
                "model too. Save it with PEFT's `path_initial_model_for_weight_conversion`."
            )
        return config

    def check_base(self, names: Collection[str]) -> None:
        """By the name's last part, since mirrors and other machines' folders differ before it."""
        base = self.base_model_name_or_path
        if base and _short(base) not in map(_short, names):
            raise bad_adapter(
                f"was trained on {shown(base, 400)}, which is not the served model. If it is the "
                "same under another name, add that name to the setting `aliases`."
            )

    def ranks_and_scales(self, layers: Collection[str]) -> dict[str, tuple[int, float]]:
        ranks, alphas = _matches(self.rank_pattern, layers), _matches(self.alpha_pattern, layers)
        found = {}
        for layer in layers:
            rank, alpha = ranks.get(layer, self.r), alphas.get(layer, self.lora_alpha)
            found[layer] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return found


def _short(name: str) -> str:
    """A folder in the hub's cache is named after a commit, below models--OWNER--NAME."""
    cached = re.search(r"models--[^/\\]*--([^/\\]+)[/\\]snapshots[/\\]", name[-1000:])
    return (cached[1] if cached else PureWindowsPath(name).name).lower()


def _matches(patterns: Mapping[str, T], layers: Collection[str]) -> dict[str, T]:
    """PEFT's rule: the first pattern that matches the end of a layer's name gives its value."""
    found: dict[str, T] = {}
    for pattern, value in patterns.items():
        try:
            # Unlike Python's, pydantic's regular expressions take linear time on any pattern.
            regex = SchemaValidator(core_schema.str_schema(pattern=rf"^(.*\.)?({pattern})$"))
        except SchemaError:
            raise bad_adapter(f"has a pattern that cannot be read: {shown(pattern)}.") from None
        for layer in filter(regex.isinstance_python, layers):
            found.setdefault(layer, value)
    return found
