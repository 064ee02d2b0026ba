"""Pick one sequence's tokens, in the same order of operations as vLLM. Runs on the CPU.

Saved seeds depend on this order, on the arithmetic, and on how many random numbers a draw takes.
"""

from bisect import bisect_left

import numpy as np
import torch
from numpy.typing import NDArray

from completiond.core.planning.seeds import generator
from completiond.engines.base import GenerateRequest, not_numbers
from completiond.engines.grammar.matcher import Matcher, dead_end
from completiond.engines.sampling.batch import HostTokens, host_history
from completiond.engines.sampling.chain import process
from completiond.engines.sampling.guard import Guard
from completiond.engines.sampling.params import split

Logits = NDArray[np.float32]
_GROUP = 256
"""A draw picks a group of tokens and then one of them, which takes few random numbers."""


def _groups(weights: Logits) -> Logits:
    return np.add.reduceat(weights, np.arange(0, len(weights), _GROUP))


def _least_in_nucleus(weights: Logits, top_p: float) -> np.float32:
    """The least weight that a draw accepts. It adds up as a draw does, so both round alike."""
    values = np.unique(weights[weights > 0])
    nucleus = top_p * _groups(weights).sum()

    def accepted(value: np.float32) -> bool:
        return top_p == 1 or bool(_groups(np.where(weights > value, weights, 0)).sum() < nucleus)

    least: np.float32 = values[bisect_left(values, True, key=accepted)]
    return least


class Sampler:
    """Penalties and filters are the shared samplers'. Top-p is part of the draw."""

    def __init__(self, request: GenerateRequest, matcher: Matcher | None) -> None:
        self._shared, self._sampling = split(
            request.sampling, request.opening, request.seed, only_draws=True
        )
        self._matcher = matcher
        self._generated: list[int] = []
        if self._shared:
            self._tokens = HostTokens(request.ids, self._generated)
            self._history = host_history({0: self._tokens}, torch.from_numpy)
            self._guard = Guard(request)
        self._random = generator(request.seed)
        self.processed: Logits | None = None
        """With `processed_logprobs` or a mask, the logits of the last pick's distribution."""

    def pick(self, raw: Logits) -> int:
        sampling, logits = self._sampling, raw.copy()
        self._process(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise dead_end(sampling.constraint) if sampling.constraint else not_numbers()
        if sampling.temperature:
            logits = (logits - logits[token]) / sampling.temperature
            weights = np.exp(logits)
            if sampling.processed_logprobs or sampling.returns_mask:
                logits[weights < _least_in_nucleus(weights, sampling.top_p)] = -np.inf
            token = self._draw(weights)
        if self._shared and not self._guard.admits(token):
            raise self._guard.error()
        if sampling.processed_logprobs or sampling.returns_mask:
            self.processed = logits
        self._generated.append(token)
        if self._matcher:
            self._matcher.consume(token)
        return token

    def _process(self, logits: Logits) -> None:
        sampling = self._sampling
        if self._matcher:
            logits[~self._matcher.allowed()[: len(logits)]] = -np.inf
        if len(self._generated) < sampling.min_tokens:
            logits[list(sampling.stop_ids)] = -np.inf
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if self._shared:
            rows = [self._tokens.row(0, self._shared)]
            process(torch.from_numpy(logits)[None], rows, self._history, torch.from_numpy)

    def _draw(self, weights: Logits) -> int:
        """Sample in proportion to `weights`, of which the greatest is 1."""
        sampling = self._sampling
        groups = _groups(weights)
        nucleus = sampling.top_p * groups.sum()
        while True:
            start = _GROUP * self._race(groups)
            token = start + self._race(weights[start : start + _GROUP])
            if sampling.top_p == 1:
                return token
            # Top-p without a sort: a draw outside the nucleus rules out all that are no likelier.
            # Multiplying by the mask is four times as fast as assigning through it.
            weights *= weights > weights[token]
            groups = _groups(weights)
            if groups.sum() < nucleus:
                return token

    def _race(self, weights: Logits) -> int:
        """Give each entrant a random clock, and take the first to finish.

        Rounding noise in the logits changes the winner only in a near tie, whereas one uniform
        draw against a cumulative sum lands on another token far more often.
        """
        return int((weights / self._random.standard_exponential(len(weights))).argmax())
