"""Repairs in vLLM's workers. Importing this module applies them, so only workers may import it."""

from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from completiond.core.errors import first_line
from completiond.engines.vllm.compat.repair import Repair
from completiond.engines.vllm.compat.versions import UNADAPTED_LAYERS

_NAMED_IDS = Repair(
    "its V1 sampler drops the top k of a whole batch if one request names `logprob_token_ids`",
    through=(0, 33),
)
_CPU_SEEDS = Repair(
    "its V1 runner rewinds the generator of a partly prefilled prompt, which kills it on a CPU",
    through=(0, 33),
)
_CPU_BASE_ROWS = Repair(
    "on a CPU it gives rows of the base model the adapter in its last slot", through=(0, 32)
)
_CPU_TIED_HEAD = Repair("on a CPU, new weights do not reach its packed copy of a tied output layer")
_IGNORED_LAYERS = Repair("it drops in silence an adapter's weights for layers that it cannot adapt")
_Embedding = _CPU_TIED_HEAD.find(
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding"
)
_pack = _CPU_TIED_HEAD.find("vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm")
_layer_name = _IGNORED_LAYERS.find("vllm.lora.utils:parse_fine_tuned_lora_name")


class Extension:
    """The `worker_extension_cls`, which vLLM makes a base class of its worker."""

    def try_adapter(
        self: Any, fields: tuple[str, int, str], layers: list[str]
    ) -> tuple[str | None, list[str]]:
        """Load it, and return any problem and those of its layers that this rank applies.

        Nothing is raised, since after one rank's failure vLLM would take the other ranks' replies
        for those to its next call.
        """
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
    return [
        layer
        for layer in layers
        if _layer_name(f"{layer}.lora_A.weight", mapper)[0] in adapted
        and not layer.endswith(UNADAPTED_LAYERS)
    ]


def _note_top_k(
    sampler: Any, forward: Any, logits: Any, sampling_metadata: Any, *rest: Any, **named: Any
) -> Any:
    sampler.widest_top_k = sampling_metadata.max_num_logprobs or 0
    return forward(sampler, logits, sampling_metadata, *rest, **named)


def _gather_for_all(
    sampler: Any, gather: Any, logprobs: Any, named: dict[int, list[int]], sampled: Any
) -> Any:
    """The requests that name no ids are made to name their own top k."""
    tops = logprobs.topk(sampler.widest_top_k).indices.tolist()
    return gather(sampler, logprobs, dict(enumerate(tops)) | named, sampled)


def _sample_finished_prompts(runner: Any, sample: Any, *arguments: Any, **options: Any) -> Any:
    """The generators of unfinished prompts are set aside for the step."""
    generators = runner.input_batch.generators
    unfinished = runner.discard_request_mask.np
    aside = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
    try:
        return sample(runner, *arguments, **options)
    finally:
        generators.update(aside)


def _shrink_adapted_rows(
    punica: Any, shrink: Any, outputs: Any, *arguments: Any, **options: Any
) -> None:
    """A row of the base model has the slot -1."""
    shrink(punica, outputs, *arguments, **options)
    if not punica.no_lora:
        for output in outputs:
            output[punica.token_lora_indices < 0] = 0


def _repack_output_layer(worker: Any, update: Any, *arguments: Any, **options: Any) -> None:
    update(worker, *arguments, **options)
    for layer in worker.get_model().modules():
        if isinstance(layer, _Embedding) and getattr(layer, "cpu_linear", None):
            _pack(layer, remove_weight=False)


_NAMED_IDS.wrap("vllm.v1.sample.sampler:Sampler.forward", _note_top_k)
_NAMED_IDS.wrap("vllm.v1.sample.sampler:Sampler.gather_specific_token_logprobs", _gather_for_all)
if current_platform.is_cpu():
    for _update in ("reload_weights", "finish_weight_update"):
        _CPU_TIED_HEAD.wrap(f"vllm.v1.worker.gpu_worker:Worker.{_update}", _repack_output_layer)
    _CPU_SEEDS.wrap(
        "vllm.v1.worker.cpu_model_runner:CPUModelRunner.sample_tokens", _sample_finished_prompts
    )
    _CPU_BASE_ROWS.wrap(
        "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.add_shrink", _shrink_adapted_rows
    )
