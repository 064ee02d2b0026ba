"""A repair for vLLM's V1 sampler, which its workers import.

If one request of a batch names `logprob_token_ids`, that sampler drops every other request's top k.
So the others are made to name their own top k.
"""

from typing import Any

from vllm.v1.sample.sampler import Sampler

_forward, _gather = Sampler.forward, Sampler.gather_specific_token_logprobs


def _note_top_k(sampler: Any, logits: Any, sampling_metadata: Any, *rest: Any, **named: Any) -> Any:
    sampler.widest_top_k = sampling_metadata.max_num_logprobs or 0
    return _forward(sampler, logits, sampling_metadata, *rest, **named)


def _gather_for_all(sampler: Any, logprobs: Any, named: dict[int, list[int]], sampled: Any) -> Any:
    tops = logprobs.topk(sampler.widest_top_k).indices.tolist()
    return _gather(sampler, logprobs, dict(enumerate(tops)) | named, sampled)


Sampler.forward, Sampler.gather_specific_token_logprobs = _note_top_k, _gather_for_all
