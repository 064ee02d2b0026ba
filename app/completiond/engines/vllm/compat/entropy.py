"""Makes a worker compute entropy and word-boundary mass beside a prompt's logprobs.

Such a prompt asks for two more alternatives than it needs, and these two take their place.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from completiond.engines.sampling.entropy import entropy_columns, word_starts
from completiond.engines.vllm.compat.repair import Repair
from completiond.engines.vllm.scoring import ENTROPY_ID, WORD_STARTS

_ENTROPY = Repair("it has no way to reduce a prompt's logits where they are, as for an entropy")
_ROWS_AT_ONCE = 256


@lru_cache(maxsize=1)
def _word_starts_on(device: torch.device, bitmap: bytes, size: int) -> Tensor:
    """Every request sends the same bitmap, and an upload makes the host wait for the GPU."""
    return word_starts(bitmap, size).to(device)


class _Entropies:
    """Row i is for the prompt's position i + 1. One that was cached stays NaN."""

    def __init__(self, params: Any) -> None:
        self._bitmap = params.extra_args[WORD_STARTS]
        self._first = params.prompt_logprob_start or 0
        self._rows: Tensor | None = None

    def add(self, logits_of: Callable[..., Tensor], hidden: Tensor, done: int, length: int) -> None:
        """`hidden` is this step's part of the prompt, which follows its first `done` tokens."""
        if self._rows is None:
            self._rows = torch.full((length - 1, 2), torch.nan, device=hidden.device)
        end = min(done + len(hidden), length - 1)
        for start in range(max(done, self._first), end, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, end)
            logprobs = logits_of(hidden[start - done : stop - done]).float().log_softmax(-1)
            starts = _word_starts_on(hidden.device, self._bitmap, logprobs.shape[1])
            self._rows[start:stop] = entropy_columns(logprobs, starts)

    def put_into(self, result: Any) -> None:
        """The entropy is negated, so that it passes for a logprob."""
        if result is not None and self._rows is not None:
            rows = self._rows[len(self._rows) - len(result.logprobs) :]
            result.logprobs[:, -2:] = torch.stack((-rows[:, 0], rows[:, 1]), 1)
            result.logprob_token_ids[:, -2:] = ENTROPY_ID


def _add(worker: Any, add: Any, name: str, slot: int, params: Any) -> None:
    add(worker, name, slot, params)
    if params.prompt_logprobs is not None and WORD_STARTS in (params.extra_args or ()):
        vars(worker).setdefault("entropies", {})[name] = _Entropies(params)


def _remove(worker: Any, remove: Any, name: str) -> None:
    remove(worker, name)
    vars(worker).get("entropies", {}).pop(name, None)


def _score(worker: Any, score: Any, logits_of: Any, hidden: Tensor, batch: Any, *rest: Any) -> Any:
    results = score(worker, logits_of, hidden, batch, *rest)
    if wanted := vars(worker).get("entropies"):
        lengths, borders = rest[-1], batch.query_start_loc_np
        for row, name in enumerate(batch.req_ids):
            if own := wanted.get(name):
                done = int(batch.num_computed_prefill_tokens_np[row])
                part = hidden[borders[row] : borders[row + 1]]
                own.add(logits_of, part, done, int(lengths[batch.idx_mapping_np[row]]))
                own.put_into(results.get(name))
    return results


def repair() -> None:
    worker = "vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker"
    _ENTROPY.wrap(f"{worker}.add_request", _add)
    _ENTROPY.wrap(f"{worker}.remove_request", _remove)
    _ENTROPY.wrap(f"{worker}.compute_prompt_logprobs", _score)
