"""Pick one sequence's tokens, in the same order of operations as vLLM. Runs on the CPU.

Saved seeds depend on this order, on the arithmetic, and on how many random numbers a draw takes.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from completiond.core.plan import Sampling
from completiond.engines.base import GenerateRequest, not_numbers
from completiond.engines.grammar import Matcher, dead_end
from completiond.engines.sampling.batch import HostTokens, host_history
from completiond.engines.sampling.chain import process
from completiond.engines.sampling.guard import Guard
from completiond.engines.sampling.recipe import Recipe, split

Logits = NDArray[np.float32]
_GROUP = 256
"""A draw picks a group of tokens and then one of them, which takes few random numbers."""


@dataclass
class History:
    prompt: list[int]
    matcher: Matcher | None
    generated: list[int] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)
    """Of the generated tokens."""


Processor = Callable[[Logits, Sampling, History], None]
"""Changes the logits in place, if the request asks for it."""


def _constraint(logits: Logits, sampling: Sampling, history: History) -> None:
    if history.matcher:
        logits[~history.matcher.allowed()[: len(logits)]] = -np.inf


def _min_tokens(logits: Logits, sampling: Sampling, history: History) -> None:
    if len(history.generated) < sampling.min_tokens:
        logits[list(sampling.stop_ids)] = -np.inf


def _bias(logits: Logits, sampling: Sampling, history: History) -> None:
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())


def _repetition(logits: Logits, sampling: Sampling, history: History) -> None:
    if (penalty := sampling.repetition_penalty) != 1:
        # An index that repeats is assigned the same value again, so each token is penalised once.
        seen = np.array(history.prompt + history.generated)
        logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)


def _presence_and_frequency(logits: Logits, sampling: Sampling, history: History) -> None:
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = np.fromiter(history.counts.values(), np.float32)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[list(history.counts)] -= penalties


_PROCESSORS: list[Processor] = [
    _constraint,
    _min_tokens,
    _bias,
    _repetition,
    _presence_and_frequency,
]


def _floored(weights: Logits, sampling: Sampling) -> Logits:
    """Min-p and top-k, for weights of which the greatest is 1."""
    floor = sampling.min_p
    if sampling.top_k:
        floor = max(floor, np.partition(weights, -sampling.top_k)[-sampling.top_k])
    if floor:
        weights *= weights >= floor
    return weights


def _groups(weights: Logits) -> Logits:
    return np.add.reduceat(weights, np.arange(0, len(weights), _GROUP))


def _least_in_nucleus(weights: Logits, top_p: float) -> np.float32:
    """The least weight that a draw accepts. It adds up as a draw does, so both round alike."""
    values = np.unique(weights[weights > 0])
    nucleus = top_p * _groups(weights).sum()

    def accepted(value: np.float32) -> bool:
        return top_p == 1 or bool(_groups(weights * (weights > value)).sum() < nucleus)

    least: np.float32 = values[bisect_left(values, True, key=accepted)]
    return least


class _Shared:
    """The samplers that both engines share, for one sequence."""

    def __init__(self, recipe: Recipe, request: GenerateRequest, generated: list[int]) -> None:
        self._recipe = recipe
        self._tokens = HostTokens(request.ids, generated)
        self._history = host_history({0: self._tokens}, torch.from_numpy)
        self.guard = Guard(request)

    def apply(self, logits: Logits) -> None:
        rows = [self._tokens.row(0, self._recipe)]
        process(torch.from_numpy(logits)[None], rows, self._history, torch.from_numpy)


class Sampler:
    def __init__(self, request: GenerateRequest, matcher: Matcher | None) -> None:
        recipe, self._sampling = split(request.sampling, request.opening, request.seed)
        self._history = History(request.ids, matcher)
        self._shared = _Shared(recipe, request, self._history.generated) if recipe else None
        self._random = np.random.default_rng(None if request.seed is None else request.seed % 2**64)
        self.processed: Logits | None = None
        """With `processed_logprobs`, the logits of the last pick's distribution."""

    def pick(self, raw: Logits) -> int:
        sampling, history, logits = self._sampling, self._history, raw.copy()
        for processor in _PROCESSORS:
            processor(logits, sampling, history)
        if self._shared:
            self._shared.apply(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise dead_end(sampling.constraint) if sampling.constraint else not_numbers()
        if sampling.temperature:
            logits = (logits - logits[token]) / sampling.temperature
            weights = _floored(np.exp(logits), sampling)
            if sampling.processed_logprobs:
                logits[weights < _least_in_nucleus(weights, sampling.top_p)] = -np.inf
            token = self._draw(weights)
        if self._shared and not self._shared.guard.admits(token):
            raise self._shared.guard.error()
        if sampling.processed_logprobs:
            self.processed = logits
        history.generated.append(token)
        history.counts[token] += 1
        if history.matcher:
            history.matcher.consume(token)
        return token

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
