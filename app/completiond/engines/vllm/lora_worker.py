"""What vLLM imports into its workers when adapters are on: a checked load, and repairs for CPUs."""

from importlib import import_module
from pathlib import Path
from typing import Any

import vllm
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.platforms import current_platform

from completiond.core.errors import first_line

_BEFORE_035 = vllm.__version_tuple__[:2] < (0, 35)
_BYPASSED = ("kv_b_proj",) if _BEFORE_035 else ()
"""Layers whose weights vLLM's attention reads directly, past any adapter."""


class Extension:
    """vLLM makes this a base class of its worker."""

    def try_adapter(
        self: Any, fields: tuple[str, int, str], layers: list[str]
    ) -> tuple[str | None, list[str]]:
        """Load it, and return any problem and those of its layers that this rank applies.

        vLLM drops the rest in silence. Nothing is raised, since after one rank's failure vLLM
        would take the other ranks' replies for those to its next call.
        """
        request = LoRARequest(*fields)
        if not Path(request.lora_path).is_dir():
            return "a node cannot read our copy. Set TMPDIR to a folder that all nodes share.", []
        try:
            self.add_lora(request)
            manager = self.model_runner.lora_manager._adapter_manager
            return None, _applied(manager, layers)
        except Exception as error:
            return first_line(error), []


def _applied(manager: Any, layers: list[str]) -> list[str]:
    adapted = set(manager.modules).union(*manager.packed_modules.values())
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    return [
        layer
        for layer in layers
        if parse_fine_tuned_lora_name(f"{layer}.lora_A.weight", mapper)[0] in adapted
        and not layer.endswith(_BYPASSED)
    ]


_add_shrink = PunicaWrapperCPU.add_shrink


def _shrink_adapted_rows(punica: Any, outputs: Any, *arguments: Any, **options: Any) -> None:
    """A row of the base model has the slot -1, which would give it the last slot's adapter."""
    _add_shrink(punica, outputs, *arguments, **options)
    if not punica.no_lora:
        for output in outputs:
            output[punica.token_lora_indices < 0] = 0


# No adapter of ours changes the output layer. Its code for CPUs has one row for each sequence, so
# prompt logprobs in a batch would kill the engine.
PunicaWrapperCPU.add_lora_logits = lambda *_, **__: None
if current_platform.is_cpu() and _BEFORE_035:
    PunicaWrapperCPU.add_shrink = _shrink_adapted_rows
    import_module(f"{__package__}.cpu_seeds")  # This extension takes the place of that one.
