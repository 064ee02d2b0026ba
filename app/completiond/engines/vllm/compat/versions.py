"""The releases of vLLM that we support, and how they differ."""

import logging
from typing import Any

import vllm

log = logging.getLogger(__name__)
Release = tuple[int, int]
RELEASE: Release = vllm.__version_tuple__[:2]
OLDEST, NEWEST = (0, 32), (0, 36)

CAPS_CACHE_HITS = RELEASE >= (0, 34)
"""`prompt_logprob_start` limits a prompt's cache hit. Earlier, that field has another meaning."""
PACKS_LOGPROBS = RELEASE >= (0, 36)
"""A step's logprobs come as one array, and not as one for each sequence."""
GUIDANCE_NEEDS_WHOLE_TOKENIZER = RELEASE >= (0, 35)
"""Its llguidance back end fails if the tokenizer has more tokens than the model."""
UNADAPTED_LAYERS = ("kv_b_proj",) if RELEASE < (0, 35) else ()
"""Its attention reads these layers' weights directly, past any adapter."""


def shown(release: Release) -> str:
    return "{}.{}".format(*release)


def warn_if_untested() -> None:
    if not OLDEST <= RELEASE <= NEWEST:
        log.warning(
            "vLLM %s is untested. completiond supports %s to %s",
            *map(shown, (RELEASE, OLDEST, NEWEST)),
        )


def uses_v2_runner(config: Any) -> bool:
    """V2 is the runner of GPUs, and from 0.34 on there is no other."""
    return RELEASE >= (0, 34) or bool(config.use_v2_model_runner)


def has_standalone_runner(platform: Any) -> bool:
    """From 0.34 on, CPUs other than x86 have a runner that takes no logits processor of ours."""
    return RELEASE >= (0, 34) and platform.is_cpu() and platform.uses_standalone_cpu_model_runner()


def keeps_adapters_resident(arguments: Any) -> bool:
    """From 0.36 on, data-parallel ranks that share experts must hold every adapter in a slot.

    `arguments` are the `AsyncEngineArgs`.
    """
    if RELEASE < (0, 36) or arguments.data_parallel_size == 1:
        return False
    return bool(arguments.create_model_config().is_moe)
