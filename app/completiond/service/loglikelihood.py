"""A job that scores continuations, a window at a time."""

import asyncio
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from completiond.core.loglikelihood.plan import LoglikelihoodPlan, Window
from completiond.core.tokenizer import common_prefix
from completiond.engines.base import Load, ScoreRequest
from completiond.service.admission import Ticket
from completiond.service.fairness import Pacer, Permit
from completiond.service.job import Job
from completiond.service.model import ServedModel


@dataclass
class Scored:
    """One continuation."""

    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    summaries: NDArray[np.float32]
    """As in `Rows`, if they are wanted. The last row is for the position after the last token."""
    is_greedy: bool = True


class LoglikelihoodJob(Job[None]):
    def __init__(self, plan: LoglikelihoodPlan, model: ServedModel, ticket: Ticket) -> None:
        super().__init__(model, ticket, plan.tokens, plan.window_count)
        self.plan = plan
        self._word_starts = model.word_starts if plan.entropy or plan.correct_words else b""
        self._scored = [
            Scored(
                np.empty(count, np.float32),
                np.empty(count, np.int32),
                np.empty((count + 1 if self._word_starts else 0, 2), np.float32),
            )
            for count in (len(each.ids) for each in plan.split.continuations)
        ]

    async def results(self) -> list[Scored]:
        await self._has_output()  # Nothing is emitted, so this waits for the end or an error.
        return self._scored

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        pace = Pacer()
        previous: list[int] = []
        for window in self.plan.windows():
            shared = min(common_prefix(window.ids, previous), window.start - 1)
            permit = await self._acquire(Load(1, len(window.ids) - shared))
            tasks.create_task(self._score(window, permit, first=not previous))
            previous = window.ids
            await asyncio.sleep(0)  # Let it start, so that its cost is paced too.
            await pace()

    async def _score(self, window: Window, permit: Permit, *, first: bool) -> None:
        request = ScoreRequest(
            window.ids, self.plan.namespace, window.start, len(window.ids) - 1, 1, self._word_starts
        )
        rows, cached = await self._model.scores.score(request)
        permit.release()
        scored, at = self._scored[window.continuation], window.offset
        if rows.summaries is not None:
            scored.summaries[at : at + len(rows)] = rows.summaries
        rows = rows[: len(scored.logprobs) - at]
        context = min(cached, window.start) if first else 0  # It counts once, in `usage` too.
        self._record_prefill(context + min(max(cached - window.start, 0), len(rows)))
        actual, best = rows.logprobs.T
        scored.logprobs[at : at + len(rows)] = actual
        # vLLM counts the tokens that tie with one as likelier than it.
        scored.ranks[at : at + len(rows)] = np.where(actual >= best, 1, rows.ranks)
        scored.is_greedy &= bool((actual >= best).all())
