"""Pick one sequence's tokens, in the same order of operations as vLLM. Runs on the CPU."""

from collections import Counter

import llguidance
import numpy as np
from numpy.typing import NDArray

from completiond.core.errors import CompletionError
from completiond.core.plan import Sampling

Logits = NDArray[np.float32]


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: list[int],
        seed: int | None,
        matcher: llguidance.LLMatcher | None = None,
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
            raise CompletionError(
                "No token can follow: the constraint or the model failed.", status=500
            )
        if self._sampling.temperature:
            token = self._draw(np.exp((logits - logits[token]) / self._sampling.temperature))
        self._sampled += 1
        self._seen.add(token)
        self._counts[token] += 1
        if self._matcher:
            self._matcher.consume_token(token)
        return token

    def _adjusted(self, raw: Logits) -> Logits:
        sampling, logits = self._sampling, raw.copy()
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            logits[(allowed == 0) | self._matcher.is_error()] = -np.inf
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
        """Hold a race in which each token has its own random clock. The best token weighs 1.

        Rounding noise in the logits changes the winner only in a near tie, whereas one uniform
        draw against a cumulative sum lands on another token far more often.
        """
        sampling = self._sampling
        floor = sampling.min_p
        if sampling.top_k:
            floor = max(floor, np.partition(weights, -sampling.top_k)[-sampling.top_k])
        if floor:
            weights *= weights >= floor
        speeds = weights / self._random.standard_exponential(len(weights))
        nucleus = sampling.top_p * weights.sum()
        while True:
            # Top-p without a sort: a winner outside the nucleus rules out all that are no likelier.
            token = int(speeds.argmax())
            if sampling.top_p == 1:
                return token
            likelier = weights > weights[token]
            if (weights * likelier).sum() < nucleus:
                return token
            speeds *= likelier
