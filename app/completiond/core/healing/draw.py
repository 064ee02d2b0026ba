"""Draw a candidate's spelling from those of its prompt, which are weighed once for all."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.events import FLOOR, Token
from completiond.core.healing.filters import Floats, filtered, softmax, top_choices
from completiond.core.healing.passes import Branch
from completiond.core.planning.plan import Sampling

LEAST_SHARE = 1e-4
"""A lighter branch is left out, or a high temperature or a bias could lift it over a whole word."""
_GROUP = 256


class Spelling(NamedTuple):
    number: int
    """0 is the prompt's own."""
    branch: Branch
    token: Token | None
    """The one that goes beyond the prompt, if it has one."""


def first_token_bias(sampling: Sampling, size: int) -> Floats:
    """For each id, its `logit_bias`, or -inf if a choice may not begin with it."""
    bias = np.full(size, -np.inf if sampling.allowed_token_ids else 0.0)
    bias[list(sampling.allowed_token_ids)] = 0
    bias[[word[0] for word in sampling.bad_words if len(word) == 1]] = -np.inf
    bias[list(sampling.stop_ids if sampling.min_tokens else ())] = -np.inf
    bias[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    return bias


def log_total(weights: Floats) -> float:
    if (best := float(weights.max())) == -np.inf:
        return best
    return best + float(np.log(np.exp(weights - best).sum()))


class Spellings:
    """Masks, biases and XTC act only on a token that goes beyond the prompt, and no penalty acts.

    So whatever a request forbids, the client's own words remain possible.
    """

    def __init__(self, branches: list[Branch], biases: list[Floats], sampling: Sampling) -> None:
        """Each branch has a bias for each of its spellings, which is -inf where one is masked."""
        self._branches, self._sampling = branches, sampling
        self._starts = list(accumulate((len(each.logprobs) for each in branches), initial=0))
        self._bias = np.concatenate(biases)
        self._unbanned: dict[bool, Floats] = {}
        """The shares that all candidates first draw from, by whether XTC acts."""

    def draw(self, random: np.random.Generator, banned: Sequence[int]) -> Spelling:
        """`banned` has the numbers of earlier draws whose tokens began a banned string."""
        sampling = self._sampling
        xtc_acts = sampling.xtc is not None and random.random() < sampling.xtc.probability
        if banned:
            shares = self._shares(banned, xtc_acts)
        elif xtc_acts in self._unbanned:
            shares = self._unbanned[xtc_acts]
        else:
            shares = self._unbanned[xtc_acts] = self._shares((), xtc_acts)
        number = _race(shares, random) if sampling.temperature else int(shares.argmax())
        at = bisect_right(self._starts, number) - 1
        branch, start = self._branches[at], self._starts[at]
        if not branch.rest:
            return Spelling(number, branch, None)
        logprobs: NDArray[np.floating] = branch.logprobs
        if sampling.processed_logprobs:
            with np.errstate(divide="ignore"):
                logprobs = np.log(shares[start : start + len(logprobs)]).clip(FLOOR)
        return Spelling(number, branch, self._token(branch, logprobs, number - start))

    def _shares(self, banned: Sequence[int], xtc_acts: bool) -> Floats:
        sampling, branches = self._sampling, self._branches
        weights = np.concatenate([branch.weights for branch in branches])
        weights += self._bias.clip(max=0)
        weights[list(banned)] = -np.inf
        totals = np.add.reduceat(softmax(weights), self._starts[:-1])
        weights[np.repeat(totals < LEAST_SHARE, np.diff(self._starts))] = -np.inf
        weights += self._bias.clip(min=0)
        if not sampling.temperature:
            return softmax(weights)
        weights = filtered(weights, sampling)
        if xtc_acts and (xtc := sampling.xtc):
            kept = [np.isin(each.tokens, xtc.kept) if each.rest else [True] for each in branches]
            weights[top_choices(weights, sampling, xtc.threshold) & ~np.concatenate(kept)] = -np.inf
        return softmax(weights, sampling.temperature)

    def _token(self, branch: Branch, logprobs: NDArray[np.floating], at: int) -> Token:
        """Its alternatives are of the same branch. Any other would contradict the prompt."""
        sampling, tokens = self._sampling, branch.tokens
        if sampling.logprobs is None:
            return Token(int(tokens[at]))
        if named := sampling.logprob_token_ids:
            listed = np.concatenate([np.flatnonzero(tokens == token) for token in named])
        elif count := min(sampling.logprobs, len(tokens)):
            listed = np.argpartition(-logprobs, count - 1)[:count]
            listed = listed[np.argsort(-logprobs[listed], kind="stable")]
        else:
            listed = tokens[:0]
        top = zip(tokens[listed].tolist(), logprobs[listed].tolist(), strict=True)
        return Token(int(tokens[at]), float(logprobs[at]), tuple(top))


def _race(shares: Floats, random: np.random.Generator) -> int:
    """Groups race with random clocks, and then the winner's members do.

    Unlike one draw against a cumulative sum, a race rarely changes with an engine's rounding.
    """
    groups = np.add.reduceat(shares, np.arange(0, len(shares), _GROUP))
    start = _GROUP * int((groups / random.standard_exponential(len(groups))).argmax())
    members = shares[start : start + _GROUP]
    return start + int((members / random.standard_exponential(len(members))).argmax())
