"""Whether vLLM can run the shared samplers, and what it can serve without them."""

from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from completiond.core.errors import CompletionError, invalid
from completiond.core.plan import Opening, Sampling
from completiond.engines.sampling.params import needs
from completiond.engines.vllm.compat.versions import has_standalone_runner, uses_v2_runner

_MOST_ALLOWED_IDS = 1024
"""With more, vLLM's GPU runner dies."""


def logits_processors(config: Any) -> list[Any]:
    """The operator's, and ours if it can run. Ours is last, since it may apply the filters."""
    theirs, ours = list(config.model_config.logits_processors or ()), _ours(config)
    return theirs if ours in theirs or why_no_processor(config) else [*theirs, ours]


def why_no_processor(config: Any) -> str | None:
    """Why our processor is not loaded, as the end of a sentence."""
    model, parallel, platform = config.model_config, config.parallel_config, current_platform
    if config.speculative_config:
        return "with `speculative_config`"
    if _ours(config) in (model.logits_processors or ()):
        return None
    if model.return_sampling_mask:
        return "with `return_sampling_mask`"
    known = platform.is_cuda_alike() or platform.is_xpu() or platform.is_cpu()
    if not known or has_standalone_runner(platform):
        return "on this device"
    if model.is_diffusion or model.runner_type != "generate":
        return "for this kind of model"
    # Ray's nodes may have vLLM but not completiond.
    if parallel.use_ray or parallel.data_parallel_backend == "ray":
        return f"on Ray, unless `logits_processors` has {_ours(config)}"
    # There, any custom processor makes every step of every request wait for the step before it.
    if not uses_v2_runner(config) and config.scheduler_config.async_scheduling:
        return None if model.logits_processors else "on the V1 runner with `async_scheduling`"
    return None


def check_without_processor(sampling: Sampling, opening: Opening, reason: str) -> None:
    """vLLM's own fields do for a few allowed ids and bad words, if some token is always left."""

    def refusal(field: str, case: str = "") -> CompletionError:
        return invalid(field, f"{case}is not available on the vllm engine {reason}.")

    if sampling.logprob_token_ids:  # Our processor brings the repair that these need.
        raise refusal("logprob_token_ids")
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


def _ours(config: Any) -> str:
    return f"{__package__}.processor_v{2 if uses_v2_runner(config) else 1}:Samplers"
