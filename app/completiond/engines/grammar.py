"""Constraints as llguidance grammars and matchers."""

import asyncio
import json
from dataclasses import replace
from functools import cached_property, lru_cache

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from completiond.core.constraint import Constraint
from completiond.core.errors import CompletionError, invalid
from completiond.core.tokenizer import Tokenizer

# By default llguidance looks ahead through all text that a grammar forces. That never ends for a
# rule such as `/a+/ "a"`, and it turns text that spells a special token into that token.
_NO_LOOKAHEAD = '\n%llguidance {"no_forcing": true}\n'


class Grammars:
    """Compiling can take a second, so it happens on a worker thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled = lru_cache(maxsize=32)(self._compile)

    async def matcher(self, constraint: Constraint | None) -> llguidance.LLMatcher | None:
        """A fresh matcher, or a 400."""
        if constraint is None:
            return None
        _, matcher = await asyncio.to_thread(self._compiled, constraint)
        return matcher.deep_copy()

    async def as_lark(self, constraint: Constraint) -> Constraint:
        """The same constraint as a grammar that is known to compile, or a 400."""
        lark, _ = await asyncio.to_thread(self._compiled, constraint)
        return replace(constraint, kind="grammar", source=lark)

    async def check_ending(self, constraint: Constraint, generated: list[int]) -> None:
        """Raise if these tokens end on an EOS where the constraint was not yet met."""

        def met() -> bool:
            matcher = self._compiled(constraint)[1].deep_copy()
            return matcher.consume_tokens(generated[:-1]) and matcher.is_accepting()

        if generated[-1] in self._tokenizer.eos_ids and not await asyncio.to_thread(met):
            raise dead_end(constraint)

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(
            self._tokenizer.backend.to_str(),
            n_vocab=len(self._tokenizer.vocabulary.bytes),
            eos_token=list(self._tokenizer.eos_ids) or None,
        )

    def _compile(self, constraint: Constraint) -> tuple[str, llguidance.LLMatcher]:
        try:
            lark = _lark(constraint) + _NO_LOOKAHEAD
        except Exception as error:  # The GBNF converter has no error class of its own.
            problem = str(error)
        else:
            grammar = llguidance.LLMatcher.grammar_from_lark(lark)
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
            matcher.compute_bitmask()
            if not matcher.is_error():
                return lark, matcher
            problem = matcher.get_error()
        raise invalid(constraint.field, f"is not usable: {' '.join(problem.split())[:300]}")


def dead_end(constraint: Constraint) -> CompletionError:
    return invalid(constraint.field, "led to a point where it allows no token, or is too complex.")


def _lark(constraint: Constraint) -> str:
    if constraint.kind == "json":
        return f"start: %json {constraint.source}"
    if constraint.kind == "grammar":
        return any_to_lark(constraint.source)
    if constraint.kind == "regex":
        return f"start: /{llguidance.regex_to_lark(constraint.source, '')}/"
    return "start: " + " | ".join(map(json.dumps, json.loads(constraint.source)))
