"""Whether vLLM can run the shared samplers, and what it can serve without them."""

from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from completiond.core.errors import CompletionError, invalid
from completiond.core.planning.plan import Opening, Sampling
from completiond.engines.sampling.params import needs

_OURS = f"{__package__}.processor_v2:Samplers"
_MOST_ALLOWED_IDS = 1024
"""With more, vLLM's GPU runner dies."""


def logits_processors(config: Any) -> list[Any]:
    """The operator's, and ours if it can run. Ours is last, since it may apply the filters."""
    theirs = list(config.model_config.logits_processors or ())
    return theirs if _OURS in theirs or why_no_processor(config) else [*theirs, _OURS]


def why_no_processor(config: Any) -> str | None:
    """Why our processor is not loaded, as the end of a sentence."""
    model, parallel, platform = config.model_config, config.parallel_config, current_platform
    if config.speculative_config:
        return "with `speculative_config`"
    if _OURS in (model.logits_processors or ()):
        return None
    if model.return_sampling_mask:
        return "with `return_sampling_mask`"
    known = platform.is_cuda_alike() or platform.is_xpu() or platform.is_cpu()
    # CPUs other than x86 have a runner that takes no logits processor of ours.
    if not known or (platform.is_cpu() and platform.uses_standalone_cpu_model_runner()):
        return "on this device"
    if model.is_diffusion or model.runner_type != "generate":
        return "for this kind of model"
    # Ray's nodes may have vLLM but not completiond.
    if parallel.use_ray or parallel.data_parallel_backend == "ray":
        return f"on Ray, unless `logits_processors` has {_OURS}"
    return None


def check_without_processor(sampling: Sampling, opening: Opening, reason: str) -> None:
    """vLLM's own fields do for a few allowed ids and bad words, if some token is always left."""

    def refusal(field: str, case: str = "") -> CompletionError:
        return invalid(field, f"{case}is not available on the vllm engine {reason}.")

    allowed, words = sampling.allowed_token_ids, sampling.bad_words
    for field in needs(sampling, opening):
        if field not in ("allowed_token_ids", "bad_words"):
            raise refusal(field)
        if sampling.constraint:
            raise refusal(field, f"with `{sampling.constraint.field}` ")
    if len(allowed) > _MOST_ALLOWED_IDS:
        raise refusal("allowed_token_ids", f"with over {_MOST_ALLOWED_IDS} ids ")
    most, longest = envs.VLLM_MAX_NUM_BAD_WORDS, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if len(words) > most or sum(map(len, words)) > longest:
        raise refusal("bad_words", f"with over {most} spellings or {longest} tokens ")
    at_risk = {word[-1] for word in words} | (sampling.stop_ids if sampling.min_tokens else set())
    if len(allowed) and at_risk.issuperset(allowed):
        raise refusal("allowed_token_ids", "that `bad_words` or `min_tokens` could leave empty ")
