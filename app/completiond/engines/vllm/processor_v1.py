"""The shared samplers as a logits processor for vLLM's V1 runner. Its workers import this."""

from functools import partial
from typing import Any

import torch
from vllm.utils import torch_utils
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from completiond.engines.sampling.batch import HostTokens, host_history
from completiond.engines.sampling.chain import process
from completiond.engines.sampling.params import SamplerParams
from completiond.engines.vllm.compat import (
    summaries,
    worker,  # noqa: F401  (It repairs the V1 sampler.)
)
from completiond.engines.vllm.params import sent_params

summaries.repair_v1()


class Samplers(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._upload = partial(torch_utils.async_tensor_h2d, device=device)
        self._sequences: dict[int, tuple[SamplerParams, HostTokens]] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._sequences, batch_update, _sequence)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        """Ids are read no sooner than here: async scheduling has only now filled in the last."""
        if sequences := self._sequences.items():
            rows = [tokens.row(place, params) for place, (params, tokens) in sequences]
            tokens = {place: tokens for place, (_, tokens) in sequences}
            process(logits, rows, host_history(tokens, self._upload), self._upload)
        return logits


def _sequence(
    params: Any, prompt: list[int], output: list[int]
) -> tuple[SamplerParams, HostTokens] | None:
    ours = sent_params(params)
    return (ours, HostTokens(prompt, output)) if ours else None
