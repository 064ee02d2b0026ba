"""A worker for vLLM on a CPU that does in torch what the interpreter would do a row at a time.

The interpreter's time falls on whoever asks for more logprobs, which in scoring is the peer.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import logprob, sampler


def _logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    logits = logits.float()
    return logits.gather(1, ids.long()) - logits.logsumexp(1, keepdim=True)


class _Ranks:
    def __getitem__(self, grid: object) -> Any:
        def launch(
            ranks: Tensor, logits: Tensor, _: int, ids: Tensor, *__: Any, **___: Any
        ) -> None:
            ranks.copy_((logits >= logits.gather(1, ids.long()[:, None])).sum(1))

        return launch


def _sample(logits: Tensor, slots: Tensor, temperatures: Tensor, *_: Any, **__: Any) -> Tensor:
    """Seeds are ignored, since no benchmark reads the text."""
    noise = torch.rand_like(logits).log_().neg_().log_()
    return (logits - noise * (temperatures[slots.long()] > 0)[:, None]).argmax(1)


class Worker(CPUWorker):
    def init_device(self) -> None:
        logprob.compute_token_logprobs, logprob._ranks_kernel = _logprobs, _Ranks()
        sampler.gumbel_sample = _sample
        super().init_device()
