"""Repairs in vLLM's workers. Importing this module applies them, so only workers may import it."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from completiond.core.errors import first_line
from completiond.engines.vllm.compat.repair import Repair

_CPU_TIED_HEAD = Repair("on a CPU, new weights do not reach its packed copy of a tied output layer")
_IGNORED_LAYERS = Repair("it drops in silence an adapter's weights for layers that it cannot adapt")
_RELOAD = Repair("it does not say whether a reload that failed has changed any weight")
_RELOAD.find("vllm.v1.worker.gpu.model_runner:GPUModelRunner.reload_weights")
_layer_name = _IGNORED_LAYERS.find("vllm.lora.utils:parse_fine_tuned_lora_name")


class Extension:
    """The `worker_extension_cls`, which vLLM makes a base class of its worker.

    Its methods return a problem and never raise, since after one rank's failure vLLM would take
    the other ranks' replies for those to its next call.
    """

    def try_weights(self: Any, folder: str) -> tuple[str | None, bool]:
        """Load them, and return any problem and whether this rank's weights may have changed."""
        runner = self.model_runner
        with patch.object(runner, "reload_weights", wraps=runner.reload_weights) as reload:
            try:
                self.reload_weights(weights_path=folder)
            except Exception as error:
                return first_line(error), reload.called
        return None, True

    def try_adapter(
        self: Any, fields: tuple[str, int, str], layers: list[str]
    ) -> tuple[str | None, list[str]]:
        """Load it, and return any problem and those of its layers that this rank applies."""
        request = LoRARequest(*fields)
        if not Path(request.lora_path).is_dir():
            return "a node cannot read our copy. Set TMPDIR to a folder that all nodes share.", []
        try:
            self.add_lora(request)
            manager = _IGNORED_LAYERS.find("model_runner.lora_manager._adapter_manager", self)
            return None, _applied(manager, layers)
        except Exception as error:
            return first_line(error), []


def _applied(manager: Any, layers: list[str]) -> list[str]:
    """Those of the layers, named as in transformers, that vLLM has wrapped for adapters."""
    adapted = set(manager.modules).union(*manager.packed_modules.values())
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    return [name for name in layers if _layer_name(f"{name}.lora_A.weight", mapper)[0] in adapted]


def _repack_output_layer(worker: Any, update: Any, *arguments: Any, **options: Any) -> None:
    update(worker, *arguments, **options)
    for layer in worker.get_model().modules():
        if isinstance(layer, _Embedding) and getattr(layer, "cpu_linear", None):
            _pack(layer, remove_weight=False)


if current_platform.is_cpu():
    _LAYERS = "vllm.model_executor.layers"
    _Embedding = _CPU_TIED_HEAD.find(f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbedding")
    _pack = _CPU_TIED_HEAD.find(f"{_LAYERS}.utils:dispatch_cpu_unquantized_gemm")
    for _update in ("reload_weights", "finish_weight_update"):
        _CPU_TIED_HEAD.wrap(f"vllm.v1.worker.gpu_worker:Worker.{_update}", _repack_output_layer)
