"""Weigh a prompt's spellings in the engine, with one round trip for all of its candidates."""

import asyncio
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from completiond.core.healing.draw import LEAST_SHARE, Spellings, first_token_bias, log_total
from completiond.core.healing.filters import Floats
from completiond.core.healing.passes import Branch, Tree
from completiond.core.planning.plan import Plan
from completiond.core.request.constraint import Constraint
from completiond.core.tokens.vocabulary import continues_character
from completiond.engines.base import NamedScores, not_numbers
from completiond.service.admission.fairness import Permit
from completiond.service.model import ServedModel


class Weighed(NamedTuple):
    spellings: Spellings
    weight_version: str
    """A trainer may replace the weights before the last candidate draws."""


class Weigher:
    """One for each job."""

    def __init__(self, plan: Plan, model: ServedModel) -> None:
        self._plan, self._model, self._engine = plan, model, model.engine

    def start(self, tree: Tree, permit: Permit, tasks: asyncio.TaskGroup) -> asyncio.Task[Weighed]:
        """The passes start in the same turn of the event loop, so that they can share a step."""
        passes = [
            tasks.create_task(self._engine.score_named(ids, self._plan.namespace, start, named))
            for ids, start, named in tree.passes()
        ]
        return tasks.create_task(self._weigh(tree, passes, permit))

    @cached_property
    def _bias(self) -> Floats:
        return first_token_bias(self._plan.sampling, self._engine.info.limits.vocab_size)

    async def _weigh(
        self, tree: Tree, passes: list[asyncio.Task[NamedScores]], permit: Permit
    ) -> Weighed:
        results = [(await each).logprobs for each in passes]
        version = self._model.weight_version
        permit.release()
        if any(np.isnan(result).any() for result in results):
            raise not_numbers()
        branches = tree.branches(results)
        biases = [self._bias[each.tokens] if each.rest else np.zeros(1) for each in branches]
        if constraint := self._plan.sampling.constraint:
            await self._constrain(constraint, branches, biases)
        return Weighed(Spellings(branches, biases, self._plan.sampling), version)

    async def _constrain(
        self, constraint: Constraint, branches: list[Branch], biases: list[Floats]
    ) -> None:
        """Each stem needs a grammar of its own, so none is compiled for one that is too light."""
        least = log_total(branches[0].weights) + math.log(LEAST_SHARE)
        for branch, bias in zip(branches, biases, strict=True):
            if not branch.rest:
                continue
            # A grammar cannot start inside a character.
            if continues_character(branch.rest) or log_total(branch.weights) < least:
                bias[:] = -np.inf
            else:
                prefixed = replace(constraint, prefix=branch.rest.decode())
                bias[~(await self._engine.first_tokens(prefixed))[branch.tokens]] = -np.inf
