"""Repairs in our own process, to AsyncLLM and to what we send it."""

import os
from copy import copy
from typing import Any

from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams

from completiond.engines.vllm.compat.repair import Repair

_BAD_WORDS = Repair("its public `bad_words` takes text, and tokenizes it anew for each sequence")
BAD_WORD_IDS = "_bad_words_token_ids"
"""The field of `SamplingParams` that takes ids."""

_NAMED_IDS = Repair("it limits named ids by `max_logprobs`, and reserves GPU memory if that is -1")
_IGNORED_EOS = Repair("its `min_tokens` masks EOS even under `ignore_eos`")
_PROCESSES = Repair("it leaves a frozen worker behind when that worker's core dies")
_EOS_IDS = Repair("its `min_tokens` kills it if a config names an EOS beyond the vocabulary")
_MASKS = Repair("with `return_sampling_mask` it refuses scoring, greedy sampling and top-p alone")
_CPU_RELOAD = Repair("its default way of changing weights fails on a CPU")
_UNLOADING = Repair("it refuses to unload adapters from data-parallel ranks that share experts")
_SEVERAL = Repair("only its own command tells the engine how many request processes share it")
_REPLICAS = Repair("its `collective_rpc` returns the replies of only one data-parallel replica")


class Params(SamplingParams):  # type: ignore[misc]
    def update_from_generation_config(self, *arguments: Any) -> None:
        """This only adds EOS ids to those that end a sequence and that `min_tokens` masks."""
        if not self.ignore_eos:
            SamplingParams.update_from_generation_config(self, *arguments)

    def _validate_logprobs(self, config: Any) -> None:
        """Our own validation bounds named ids, which may be the whole vocabulary."""
        if self.prompt_logprob_token_ids is not None:
            config = copy(config)
            config.max_logprobs = -1
        SamplingParams._validate_logprobs(self, config)


def reload_by_layer_on_a_cpu() -> None:
    """Run this before the config is made."""
    if current_platform.is_cpu():
        _CPU_RELOAD.find("vllm.envs:VLLM_RELOAD_MODE")
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")


def check_requests() -> None:
    """Run this before the engine starts, which can take minutes."""
    _BAD_WORDS.find(f"vllm.sampling_params:SamplingParams.{BAD_WORD_IDS}")
    _IGNORED_EOS.find("vllm.sampling_params:SamplingParams.update_from_generation_config")
    _NAMED_IDS.find("vllm.sampling_params:SamplingParams._validate_logprobs")
    _REPLICAS.find("vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async")


async def call_workers(llm: Any, method: str, *arguments: Any) -> list[Any]:
    """The replies of every worker of every replica."""
    call = llm.engine_core.call_utility_all_async
    replicas = await call("collective_rpc", method, None, arguments, None)
    return [reply for workers in replicas for reply in workers]


def count_request_processes(arguments: Any, count: int) -> None:
    _SEVERAL.find("_api_process_count", arguments)
    arguments._api_process_count = count


def process_ids(llm: Any) -> list[int]:
    resources = _PROCESSES.find("engine_core.resources", llm)
    return pids_of(
        *(_PROCESSES.find(name, resources) for name in ("engine_manager", "coordinator"))
    )


def pids_of(manager: Any, coordinator: Any) -> list[int]:
    """Those of this node's engine cores, whose children the workers are, and of the coordinator."""
    processes = []
    # Under Ray the cores are actors, which Ray ends.
    if isinstance(manager, _PROCESSES.find("vllm.v1.engine.utils:CoreEngineProcManager")):
        processes += _PROCESSES.find("processes", manager)
    if coordinator:
        processes.append(_PROCESSES.find("proc", coordinator))
    return [process.pid for process in processes]


def drop_impossible_eos(llm: Any, vocab_size: int) -> None:
    fields = _EOS_IDS.find("input_processor.generation_config_fields", llm)
    if (eos := fields.get("eos_token_id")) is not None:
        listed = eos if isinstance(eos, list) else [eos]
        fields["eos_token_id"] = [token for token in listed if 0 <= token < vocab_size]


def allow_any_sampling(llm: Any) -> None:
    """Only the check of requests reads this copy of the config. The workers have their own."""
    _MASKS.find("input_processor.model_config", llm).return_sampling_mask = False


def allow_unloading(llm: Any) -> None:
    """vLLM's rule is there to keep each adapter in the same slot on every rank.

    The caller must keep that true: it loads and unloads on all ranks, one adapter at a time, and
    never holds more adapters than there are slots.
    """
    _UNLOADING.find("_dp_lora_manager", llm)
    llm._dp_lora_manager = _UNLOADING.find("vllm.lora.dp_manager:DPLoRAManager")(llm.engine_core)
