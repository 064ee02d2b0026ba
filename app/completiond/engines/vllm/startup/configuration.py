"""vLLM's config as completiond needs it, settled before any of vLLM's processes starts."""

import logging
from typing import Any, NamedTuple

from vllm.usage.usage_lib import UsageContext

from completiond.core.errors import StartupError
from completiond.core.tokens.tokenizer import Tokenizer
from completiond.engines.vllm.adapters import must_stay_resident
from completiond.engines.vllm.compat import server
from completiond.engines.vllm.processors import logits_processors, why_no_processor

log = logging.getLogger(__name__)


class Configuration(NamedTuple):
    config: Any
    """A `VllmConfig`."""
    checks_grammars: bool
    """Whether constraints are held to what llguidance takes, as on the embedded engine."""
    resident_adapters: bool
    logs_requests: bool
    has_stock_worker: bool


def local_ranks(arguments: Any) -> int:
    """The data-parallel ranks that this server sends requests to, if several processes may."""
    if arguments.enable_elastic_ep or arguments.enable_fault_tolerance:
        return 1
    if arguments.data_parallel_external_lb or arguments.data_parallel_rank is not None:
        return 1
    if arguments.data_parallel_hybrid_lb or arguments.data_parallel_start_rank is not None:
        return arguments.data_parallel_size_local or 1
    return int(arguments.data_parallel_size)


def engine_config(arguments: Any, processes: int = 1) -> Any:
    """In this context vLLM picks a server's batch sizes, which are larger than a script's."""
    server.reload_by_layer_on_a_cpu()
    server.count_request_processes(arguments, processes)
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if (runner := config.model_config.runner_type) != "generate":
        raise StartupError(f"completiond only completes text, and vLLM's runner is `{runner}`.")
    if config.cache_config.kv_sharing_fast_prefill:
        raise StartupError("With `kv_sharing_fast_prefill`, vLLM scores prompts wrongly.")
    return config


def configure(arguments: Any, config: Any, tokenizer: Tokenizer) -> Configuration:
    model, outputs = config.model_config, config.structured_outputs_config
    checks_grammars = outputs.backend == "guidance"
    if checks_grammars and len(tokenizer.vocabulary.bytes) > model.get_vocab_size():
        log.warning("Constraints use xgrammar, since the tokenizer is larger than the model")
        outputs.backend, outputs.disable_any_whitespace = "xgrammar", True
    if reason := why_no_processor(config):
        log.warning("Samplers that vLLM lacks are not available %s", reason)
    if model.max_logprobs < 0:
        log.warning(
            "With `max_logprobs` -1, vLLM keeps GPU memory free for logprobs of the whole "
            "vocabulary: an estimated 17 GB for 152,000 tokens. Trainers need 100"
        )
    model.logits_processors = logits_processors(config) or None
    server.check_requests()
    return Configuration(
        config,
        checks_grammars,
        must_stay_resident(arguments),
        arguments.enable_log_requests,
        arguments.worker_cls == "auto",
    )
