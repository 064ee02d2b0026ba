"""Settings that vLLM also has as engine arguments. An operator's own arguments are left alone."""

from collections.abc import Collection
from typing import Any

from completiond.core.errors import StartupError
from completiond.engines.vllm import WORKER_EXTENSION
from completiond.settings import Settings

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM takes as `max_lora_rank`."""
_ADAPTERS_IN_A_BATCH = 4
"""Each has a slot on the GPU, with room for every wrapped layer at the highest rank."""
_MEMORY_ARGUMENTS = ("gpu_memory_utilization", "kv_cache_memory_bytes")
_MEMORY_IN_TRAINING = 0.9
"""vLLM would fill the GPU, but an update needs 2 GiB of buffers and room for the largest layer."""


def vllm_options(settings: Settings) -> dict[str, Any]:
    own: dict[str, Any] = {
        # Scoring takes three alternatives, whatever clients may ask for.
        "max_logprobs": -1 if settings.max_logprobs == -1 else max(settings.max_logprobs, 3),
        "logprobs_mode": settings.logprobs_mode,
        # We serve only text, so a vision or audio tower would take GPU memory for nothing.
        "language_model_only": True,
    }
    if settings.served_name:
        own["served_model_name"] = settings.served_name  # Its metrics carry this name.
    given = settings.engine_options()
    needed = {"logprobs_mode"} & settings.model_fields_set
    if settings.return_sampling_mask:
        own["return_sampling_mask"] = True
        needed.add("return_sampling_mask")
    if settings.uses_adapters:
        own["enable_lora"] = True
        needed.add("enable_lora")
    if settings.uses_adapters or settings.weights_dir:
        own["worker_extension_cls"] = WORKER_EXTENSION
        needed.add("worker_extension_cls")
    if settings.training and given.keys().isdisjoint(_MEMORY_ARGUMENTS):
        own["gpu_memory_utilization"] = _MEMORY_IN_TRAINING
    for name in needed:
        if given.get(name, own[name]) != own[name]:
            raise StartupError(
                f"The engine argument `{name}` is {given[name]}, but the settings need {own[name]}."
            )
    return own | given


def adapter_options(
    settings: Settings, layers: Collection[str], rank: int, *, resident: bool
) -> dict[str, Any]:
    """Room for adapters of this rank on these layers, and for nothing else.

    By default vLLM also wraps the experts, whose slots take tens of GiB in a large model, and the
    output layer, which no adapter of ours changes. With `resident`, every loaded adapter needs a
    slot of its own.
    """
    given = settings.engine_options()
    counts = {name: value for name, value in given.items() if isinstance(value, int)}
    if resident:
        spare = _ADAPTERS_IN_A_BATCH if settings.adapter_dir else 0
        slots = counts.get("max_loras", counts.get("max_cpu_loras", len(settings.adapters) + spare))
        kept = slots
    else:
        most = settings.max_adapters if settings.adapter_dir else len(settings.adapters)
        slots = min(_ADAPTERS_IN_A_BATCH, counts.get("max_cpu_loras", most))
        # Beyond this many, vLLM reads weights from disk again in the middle of a step.
        kept = max(2 * most, counts.get("max_loras", 0))
    own = {
        "max_lora_rank": next(size for size in _RANKS if size >= rank),
        "max_loras": slots,
        "max_cpu_loras": kept,
    }
    named = given.get("lora_target_modules") or sorted(set(map(_target, layers)))
    named = [named] if isinstance(named, str) else named
    targets = {"lora_target_modules": [name for name in named if "lm_head" not in name]}
    return {name: given.get(name, value) for name, value in own.items()} | targets


def _target(layer: str) -> str:
    """Where transformers has a linear layer for each expert, vLLM has one module for them all."""
    return "experts" if ".experts." in layer else layer.rpartition(".")[2]


def adopt_arguments(settings: Settings, arguments: Any) -> Settings:
    """An engine argument that is given without its setting is that setting too.

    `arguments` are as vLLM has parsed them. Given both, the lower of two ranks holds.
    """
    update = {
        setting: getattr(arguments, name)
        for setting, name in (
            ("max_logprobs", "max_logprobs"),
            ("logprobs_mode", "logprobs_mode"),
            ("return_sampling_mask", "return_sampling_mask"),
            ("max_adapter_rank", "max_lora_rank"),
        )
        if name in settings.engine_args and setting not in settings.model_fields_set
    }
    if "max_lora_rank" in settings.engine_args:
        rank = min(settings.max_adapter_rank, arguments.max_lora_rank)
        update.setdefault("max_adapter_rank", rank)
    return settings.model_copy(update=update)
