"""Settings that vLLM also has as engine arguments. An operator's own arguments are left alone."""

from typing import Any

from completiond.core.errors import StartupError
from completiond.settings import Settings

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM takes as `max_lora_rank`."""
_ADAPTERS_IN_A_BATCH = 4
"""Each has room on the GPU for every layer at the highest rank."""


def vllm_options(settings: Settings) -> dict[str, Any]:
    own: dict[str, Any] = {
        # Scoring reads two alternatives, whatever clients may ask for.
        "max_logprobs": -1 if settings.max_logprobs == -1 else max(settings.max_logprobs, 2),
        "logprobs_mode": settings.logprobs_mode,
    }
    given = settings.engine_options()
    needed = {"logprobs_mode"} & settings.model_fields_set
    if settings.uses_adapters:
        most = settings.max_adapters if settings.adapter_dir else len(settings.adapters)
        counts = {name: value for name, value in given.items() if isinstance(value, int)}
        own |= {
            "enable_lora": True,
            "worker_extension_cls": "completiond.engines.vllm.lora_worker.Extension",
            "max_lora_rank": next(rank for rank in _RANKS if rank >= settings.max_adapter_rank),
            "max_loras": min(_ADAPTERS_IN_A_BATCH, counts.get("max_cpu_loras", most)),
            # Beyond this many, vLLM reads weights from disk again in the middle of a step.
            "max_cpu_loras": max(2 * most, counts.get("max_loras", 0)),
        }
        needed |= {"enable_lora", "worker_extension_cls"}
    for name in needed:
        if given.get(name, own[name]) != own[name]:
            raise StartupError(
                f"The engine argument `{name}` is {given[name]}, but the settings need {own[name]}."
            )
    return own | given


def adopt_arguments(settings: Settings, arguments: Any) -> Settings:
    """An engine argument that is given without its setting is that setting too.

    `arguments` are as vLLM has parsed them. Given both, the lower of two ranks holds.
    """
    update = {
        setting: getattr(arguments, name)
        for setting, name in (
            ("max_logprobs", "max_logprobs"),
            ("logprobs_mode", "logprobs_mode"),
            ("max_adapter_rank", "max_lora_rank"),
        )
        if name in settings.engine_args and setting not in settings.model_fields_set
    }
    rank = min(settings.max_adapter_rank, arguments.max_lora_rank)
    return settings.model_copy(update={"max_adapter_rank": rank} | update)
