"""A job that scores every token of the vocabulary at a prompt's last positions."""

import asyncio

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.events import FLOOR
from completiond.core.planning.distributions import DistributionsPlan
from completiond.engines.base import Load, not_numbers
from completiond.service.admission.tickets import Ticket
from completiond.service.jobs.job import Job
from completiond.service.model import ServedModel


class DistributionsJob(Job[None]):
    def __init__(self, plan: DistributionsPlan, model: ServedModel, ticket: Ticket) -> None:
        super().__init__(model, ticket, len(plan.ids), 1)
        self._plan = plan

    async def result(self) -> bytes:
        """A row of little-endian float32 logprobs for each position."""
        await self._has_output()  # Nothing is emitted, so this waits for the end or an error.
        return self._result

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        plan, every = self._plan, np.arange(self._model.limits.vocab_size, dtype=np.int64)
        shape = len(plan.ids) - plan.start, len(every)
        named = np.lib.stride_tricks.as_strided(every, shape, (0, every.itemsize))
        permit = await self._acquire(Load(1, len(plan.ids)))
        engine = self._model.engine
        logprobs, cached = await engine.score_named(plan.ids, plan.namespace, plan.start - 1, named)
        permit.release()
        self._record_prefill(cached)
        self._result = await asyncio.to_thread(_as_bytes, logprobs)


def _as_bytes(logprobs: NDArray[np.float32]) -> bytes:
    if np.isnan(least := logprobs.min()):
        raise not_numbers()
    floored = logprobs if least >= FLOOR else logprobs.clip(FLOOR)
    return floored.astype("<f4", copy=False).tobytes()
