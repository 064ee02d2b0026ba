"""The shared samplers as a logits processor for vLLM's model runner. Its workers import this."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.utils import torch_utils
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from completiond.engines.sampling.batch import Row
from completiond.engines.sampling.chain import process
from completiond.engines.sampling.params import SamplerParams
from completiond.engines.vllm.compat import entropy
from completiond.engines.vllm.params import sent_params

entropy.repair()


class Samplers(LogitsProcessor):  # type: ignore[misc]
    """Without speculation a sequence has one row, and the host knows its exact length."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states = req_states
        self._upload = partial(torch_utils.async_tensor_h2d, device=req_states.device)
        self._params: list[SamplerParams | None] = [None] * req_states.max_num_reqs
        self._in_use = np.zeros(req_states.max_num_reqs, bool)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._params[req_idx] = params = sent_params(sampling_params)
        self._in_use[req_idx] = params is not None
        return params is not None

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        slots, rows = ctx.idx_mapping_np, []
        for place in np.flatnonzero(self._in_use[slots]).tolist():
            slot, length = slots[place], int(ctx.seq_lens_upper_bound_np[place])
            # Until a prefill's last chunk, vLLM throws away what it samples.
            if (params := self._params[slot]) and length >= self._states.prefill_len.np[slot]:
                picked = length - int(self._states.prompt_len.np[slot])
                rows.append(Row(place, params, length, picked))
        if rows:
            process(logits, rows, partial(self._history, slots), self._upload)
        return logits

    def _history(self, slots: Any, rows: Sequence[Row], width: int) -> torch.Tensor:
        ends = self._upload(
            np.array([(slots[row.place], row.length - 1) for row in rows], np.int64)
        )
        positions = (ends[:, 1:] - torch.arange(width, device=ends.device)).clamp_(min=0)
        ids: torch.Tensor = self._states.all_token_ids.gpu[ends[:, :1], positions]
        return ids.long()
