"""A job that scores continuations, a window at a time."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from completiond.core.loglikelihood.boundary import Split
from completiond.core.loglikelihood.plan import LoglikelihoodPlan
from completiond.core.loglikelihood.windows import Labels, Window
from completiond.core.planning.plan import PLAIN, Sampling
from completiond.core.tokens.tokenizer import common_prefix
from completiond.engines.base import GenerateRequest, Load, ScoreRequest
from completiond.service.admission.fairness import Pacer, Permit
from completiond.service.admission.tickets import Ticket
from completiond.service.jobs.job import Job
from completiond.service.model import ServedModel

_BURST = 64
"""Labels go to the engine so many at a time, since each of its steps has a fixed cost here too."""


@dataclass(slots=True)
class Scored:
    """One continuation."""

    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    """Only with a `detail` of tokens."""
    entropy_and_boundary: NDArray[np.float32]
    """As in `Rows`, if they are wanted. The last row is for the position after the last token."""
    is_greedy: bool = True


class LoglikelihoodJob(Job[None]):
    def __init__(self, plan: LoglikelihoodPlan, model: ServedModel, ticket: Ticket) -> None:
        super().__init__(model, ticket, plan.context_tokens + plan.scored_tokens, plan.sequences)
        self.plan = plan
        self.tokenizer = model.files.tokenizer
        self.empty_document = 0.0
        """With `correct_words`, the probability that a document ends before its first word."""
        self._word_starts = model.word_starts if plan.entropy or plan.correct_words else b""
        self._scored: list[list[Scored]] = []

    async def results(self) -> list[list[Scored]]:
        """For each context, those of its continuations."""
        await self._has_output()  # Nothing is emitted, so this waits for the end or an error.
        return self._scored

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        pace, unstarted = Pacer(self._model.engine.info), 0
        previous: list[int] = []
        start = self.tokenizer.document_start
        if self.plan.correct_words and any(c.split.context == start for c in self.plan.contexts):
            tasks.create_task(self._score_empty_document())
        for windows in self.plan.contexts:
            split = windows.split
            self._scored.append(scored := [self._blank(each.ids) for each in split.continuations])
            for number, window in enumerate(windows):
                shared = min(common_prefix(window.ids, previous), window.start - 1)
                permit = await self._acquire(Load(1, len(window.ids) - shared))
                if isinstance(window, Labels):
                    tasks.create_task(self._score_labels(window, split, scored, permit, not number))
                else:
                    own = scored[window.continuation]
                    tasks.create_task(self._score(window, own, permit, not number))
                previous = window.ids
                unstarted += 1
                if unstarted >= _BURST or not isinstance(window, Labels):
                    unstarted = 0
                    await asyncio.sleep(0)  # Let them start, so that their cost is paced too.
                    await pace()

    def _blank(self, ids: list[int]) -> Scored:
        entropy_and_boundary = np.empty((len(ids) + 1 if self._word_starts else 0, 2), np.float32)
        return Scored(
            np.empty(len(ids), np.float32), np.empty(len(ids), np.int32), entropy_and_boundary
        )

    async def _score(self, window: Window, scored: Scored, permit: Permit, first: bool) -> None:
        request = ScoreRequest(
            window.ids, self.plan.namespace, window.start, len(window.ids) - 1, 1, self._word_starts
        )
        rows, cached = await self._model.scores.score(request)
        permit.release()
        at = window.offset
        if rows.entropy_and_boundary is not None:
            scored.entropy_and_boundary[at : at + len(rows)] = rows.entropy_and_boundary
        rows = rows[: len(scored.logprobs) - at]
        context = min(cached, window.start) if first else 0  # It counts once, in `usage` too.
        self._record_prefill(context + min(max(cached - window.start, 0), len(rows)))
        actual, best = rows.logprobs.T
        scored.logprobs[at : at + len(rows)] = actual
        # vLLM counts the tokens that tie with one as likelier than it.
        scored.ranks[at : at + len(rows)] = np.where(actual >= best, 1, rows.ranks)
        scored.is_greedy &= bool((actual >= best).all())

    async def _score_labels(
        self, labels: Labels, split: Split, scored: list[Scored], permit: Permit, first: bool
    ) -> None:
        """Draw the greedy token, with the labels as its alternatives."""
        tokens = {number: split.continuations[number].ids[0] for number in labels.continuations}
        sampling = _greedy_beside(frozenset(tokens.values()))
        await self._model.engine.check(sampling, PLAIN)  # vLLM then reuses what it has checked.
        request = GenerateRequest(labels.ids, self.plan.namespace, sampling, 1, None)
        async with aclosing(self._model.engine.generate(request)) as steps:
            step = await anext(steps)
        permit.release()
        self._record_prefill(step.cached if first else 0)
        (best,) = step.tokens
        logprobs = dict(best.top)
        for number, token in tokens.items():
            scored[number].logprobs[0] = logprobs[token]
            scored[number].is_greedy = logprobs[token] >= best.logprob

    async def _score_empty_document(self) -> None:
        start = self.tokenizer.document_start
        for end in self.tokenizer.eos_ids:
            request = ScoreRequest([*start, end], self.plan.namespace, len(start), len(start), 1)
            rows, _ = await self._model.scores.score(request)
            self.empty_document += math.exp(rows.logprobs[0, 0])


@lru_cache(16)
def _greedy_beside(labels: frozenset[int]) -> Sampling:
    return Sampling(temperature=0, logprobs=0, logprob_token_ids=list(labels))
