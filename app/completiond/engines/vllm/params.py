"""Our sampling fields as those of vLLM's `SamplingParams`."""

import json
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from completiond.core.planning.plan import Opening, Sampling
from completiond.core.planning.seeds import hashed_seed
from completiond.engines.sampling.params import SamplerParams, split
from completiond.engines.vllm.compat.server import BAD_WORD_IDS

MAX_STOP_IDS = 128
_OURS = "completiond"


def sampling_params(
    sampling: Sampling, opening: Opening, max_tokens: int, seed: int | None, *, processor: bool
) -> dict[str, Any]:
    """`processor` says whether vLLM has loaded the shared samplers."""
    ours, sampling = split(sampling, opening, seed) if processor else (None, sampling)
    params: dict[str, Any] = {
        "max_tokens": max_tokens,
        "min_tokens": sampling.min_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": dict(sampling.logit_bias) or None,
        # Choices end on every stop id anyway. vLLM needs them for `min_tokens`, and to stop sooner.
        "stop_token_ids": list(sampling.stop_ids) if len(sampling.stop_ids) <= MAX_STOP_IDS else [],
        "ignore_eos": sampling.ignore_eos,
        "logprobs": None if sampling.logprob_token_ids else sampling.logprobs,
        "logprob_token_ids": list(sampling.logprob_token_ids) or None,
    }
    if ours:
        params["extra_args"] = {_OURS: list(ours)}
    elif not processor:
        params["allowed_token_ids"] = list(sampling.allowed_token_ids) or None
        params[BAD_WORD_IDS] = list(map(list, sampling.bad_words)) or None
    params["seed"] = vllm_seed(sampling, seed)
    if constraint := sampling.constraint:
        source = json.loads(constraint.source) if constraint.kind == "choice" else constraint.source
        params["structured_outputs"] = StructuredOutputsParams(**{constraint.kind: source})
    return params


def vllm_seed(sampling: Sampling, seed: int | None) -> int | None:
    """A seed turns off the GPU's fused sampler for its whole batch, and greedy needs none."""
    if seed is None or not sampling.temperature:
        return None
    # torch's CPU generator reads only the low 32 bits, so a wider seed is hashed into them.
    return seed if 0 <= seed < 2**32 else hashed_seed(seed)


def sent_params(params: Any) -> SamplerParams | None:
    """In a worker, our part of what came with these `SamplingParams`."""
    fields = (params.extra_args or {}).get(_OURS)
    return SamplerParams(*fields) if fields else None
