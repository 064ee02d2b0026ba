"""Constraints as llguidance matchers."""

import asyncio
from functools import cached_property, lru_cache

import llguidance

from completiond.core.constraint import Constraint
from completiond.core.errors import invalid
from completiond.core.tokenizer import Tokenizer


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled = lru_cache(maxsize=32)(self._compile)

    async def matcher(self, constraint: Constraint | None) -> llguidance.LLMatcher | None:
        """A fresh matcher. Compiling can take a second, so it happens on a worker thread."""
        if constraint is None:
            return None
        return (await asyncio.to_thread(self._compiled, constraint)).deep_copy()

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(
            self._tokenizer.backend.to_str(),
            n_vocab=len(self._tokenizer.vocabulary.bytes),
            eos_token=list(self._tokenizer.eos_ids) or None,
        )

    def _compile(self, constraint: Constraint) -> llguidance.LLMatcher:
        try:
            grammar = llguidance.grammar_from(constraint.kind, constraint.source)
        except ValueError as error:
            problem = str(error)
        else:
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
            matcher.compute_bitmask()
            if not matcher.is_error():
                return matcher
            problem = matcher.get_error()
        raise invalid(constraint.field, f"is not usable: {' '.join(problem.split())[:300]}")
