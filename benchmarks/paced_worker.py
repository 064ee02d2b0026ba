"""A worker for vLLM 0.36 that computes nothing, and answers at a GPU's pace."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

SHORTEST_STEP = 0.005
TOKENS_PER_SECOND = 50_000


@dataclass
class _Sequence:
    prompt: list[int]
    params: Any
    computed: int


class PacedWorker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        self._sequences: dict[str, _Sequence] = {}
        self._draws = np.random.default_rng(0)
        self._last_step = 0.0

    def execute_model(self, scheduled: Any) -> ModelRunnerOutput | None:
        for name in scheduled.finished_req_ids:
            self._sequences.pop(name, None)
        if not self._sequences:  # An idle GPU has no step under way to hide the scheduler's time.
            self._last_step = time.monotonic()
        for new in scheduled.scheduled_new_reqs:
            prompt = list(new.prompt_token_ids or new.prefill_token_ids)
            self._sequences[new.req_id] = _Sequence(
                prompt, new.sampling_params, new.num_computed_tokens
            )
        self._scheduled = scheduled.num_scheduled_tokens
        return None if self._scheduled else ModelRunnerOutput(req_ids=[])

    def sample_tokens(self, grammar_output: Any) -> ModelRunnerOutput:
        names = list(self._scheduled)
        ids = self._draws.integers(1000, 40_000, len(names))
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=ids[:, None].tolist())
        widest, named = -1, {}
        for row, name in enumerate(names):
            sequence = self._sequences[name]
            prompt, params, before = sequence.prompt, sequence.params, sequence.computed
            sequence.computed += self._scheduled[name]
            if params.logprob_token_ids:
                named[row] = params.logprob_token_ids
                widest = max(widest, len(named[row]))
            elif params.logprobs is not None:
                widest = max(widest, params.logprobs)
            if sequence.computed < len(prompt):
                output.sampled_token_ids[row] = []
            elif before < len(prompt) and params.prompt_logprobs is not None:
                scored = np.array(prompt[1 + (params.prompt_logprob_start or 0) :])
                columns = self._rows(scored, params.prompt_logprobs)
                output.prompt_logprobs_dict[name] = LogprobsTensors(*map(torch.from_numpy, columns))
            elif before < len(prompt) and params.prompt_logprob_token_ids is not None:
                shape = np.shape(params.prompt_logprob_token_ids)
                output.prompt_token_id_logprobs_dict[name] = torch.full(shape, -9.0)
        if widest >= 0:
            output.logprobs = LogprobsLists(*self._rows(ids, widest))
            for row, labels in named.items():
                output.logprobs.logprob_token_ids[row, 1 : 1 + len(labels)] = labels
        due = self._last_step + max(SHORTEST_STEP, len(names) / TOKENS_PER_SECOND)
        time.sleep(max(due - time.monotonic(), 0))
        self._last_step = time.monotonic()
        return output

    def _rows(self, ids: np.ndarray, top_k: int) -> tuple[np.ndarray, ...]:
        """Each token comes second among its alternatives, and logprobs have all their digits."""
        best = ids[:, None] + np.array([1, 0, *range(2, top_k)])[:top_k]
        falling = -self._draws.random((len(ids), max(top_k, 2)), np.float32).cumsum(1)
        return (
            np.column_stack((ids, best)).astype(np.int32),
            np.column_stack((falling[:, 1], falling[:, :top_k])),
            np.full(len(ids), 2, np.int32),
        )
