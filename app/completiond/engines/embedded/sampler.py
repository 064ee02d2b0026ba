"""Pick one sequence's tokens, in the same order of operations as vLLM. Runs on the CPU."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from completiond.core.plan import Sampling
from completiond.engines.base import not_numbers
from completiond.engines.grammar import Matcher, dead_end

Logits = NDArray[np.float32]
_GROUP = 256
"""A draw picks a group of tokens and then one of them, which takes few random numbers."""


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        seed: int | None,
        matcher: Matcher | None = None,
    ) -> None:
        self._sampling = sampling
        self._matcher = matcher
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._sampled = 0

    def pick(self, raw: Logits) -> int:
        logits = self._adjusted(raw)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            if self._sampling.constraint:
                raise dead_end(self._sampling.constraint)
            raise not_numbers()
        if self._sampling.temperature:
            token = self._draw(np.exp((logits - logits[token]) / self._sampling.temperature))
        self._sampled += 1
        self._seen.add(token)
        self._counts[token] += 1
        if self._matcher:
            self._matcher.consume(token)
        return token

    def _adjusted(self, raw: Logits) -> Logits:
        sampling, logits = self._sampling, raw.copy()
        if self._matcher:
            logits[~self._matcher.allowed()[: len(logits)]] = -np.inf
        if self._sampled < sampling.min_tokens:
            logits[list(sampling.stop_ids)] = -np.inf
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= (
                sampling.presence_penalty + sampling.frequency_penalty * counts
            )
        return logits

    def _draw(self, weights: Logits) -> int:
        """Sample in proportion to `weights`, of which the greatest is 1."""
        sampling = self._sampling
        floor = sampling.min_p
        if sampling.top_k:
            floor = max(floor, np.partition(weights, -sampling.top_k)[-sampling.top_k])
        if floor:
            weights *= weights >= floor
        starts = np.arange(0, len(weights), _GROUP)
        groups = np.add.reduceat(weights, starts)
        nucleus = sampling.top_p * groups.sum()
        while True:
            start = _GROUP * self._race(groups)
            token = start + self._race(weights[start : start + _GROUP])
            if sampling.top_p == 1:
                return token
            # Top-p without a sort: a draw outside the nucleus rules out all that are no likelier.
            weights *= weights > weights[token]
            groups = np.add.reduceat(weights, starts)
            if groups.sum() < nucleus:
                return token

    def _race(self, weights: Logits) -> int:
        """Give each entrant a random clock, and take the first to finish.

        Rounding noise in the logits changes the winner only in a near tie, whereas one uniform
        draw against a cumulative sum lands on another token far more often.
        """
        return int((weights / self._random.standard_exponential(len(weights))).argmax())
