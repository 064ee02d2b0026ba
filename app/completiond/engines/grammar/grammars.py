"""Compile each constraint once: first in a child process that can be stopped, and then here.

A matcher cannot pass between processes, but the child shows that building it is safe.
"""

import asyncio
import json
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray

from completiond.core.errors import invalid
from completiond.core.request.constraint import Constraint
from completiond.core.tokens.tokenizer import Tokenizer
from completiond.engines.grammar.matcher import Follower, Matcher
from completiond.engines.grammar.translate import build
from completiond.engines.grammar.worker import MAX_COMPILE_BYTES
from completiond.engines.pool import Message, Pool

# Length does not tell what a compile will cost. So each gets a brief try, and one that needs more
# starts again among its like.
QUICK_WORKERS, QUICK_SECONDS = 2, 0.25
SLOW_WORKERS, MAX_COMPILE_SECONDS = 1, 2.0
MAX_CACHED = 32
MAX_CACHED_SECONDS = 4.0
"""The cache's memory cannot be measured, but it follows the CPU time that went into it."""

_Key = tuple[str, str]


@dataclass(frozen=True, slots=True)
class _Compiled:
    lark: str
    matcher: llguidance.LLMatcher
    seconds: float


@dataclass(slots=True)
class _Compiling:
    task: asyncio.Task[_Compiled]
    waiters: int = 0


class Grammars:
    """Use it from one event loop at a time."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int = 0) -> None:
        """`vocab_size` is the model's, which may be larger than the tokenizer's."""
        self._tokenizer = tokenizer = tokenizer.padded(vocab_size)
        self._cache: OrderedDict[_Key, _Compiled] = OrderedDict()
        self._compiling: dict[_Key, _Compiling] = {}

        def greeting() -> Message:
            tokens = [token.decode("latin-1") for token in tokenizer.vocabulary.bytes]
            return {"tokens": tokens, "special": list(tokenizer.backend.get_added_tokens_decoder())}

        self._quick = Pool(__package__, QUICK_WORKERS, greeting)
        self._slow = Pool(__package__, SLOW_WORKERS, greeting)

    async def matcher(self, constraint: Constraint | None) -> Matcher | None:
        """A fresh matcher, or a 400."""
        return await self._matcher(constraint) if constraint else None

    async def follower(self, constraint: Constraint) -> Follower:
        return Follower(await self._matcher(constraint), self._tokenizer.eos_ids)

    async def first_tokens(self, constraint: Constraint) -> NDArray[np.bool_]:
        return await (await self._matcher(constraint)).allowed_on_a_thread()

    async def as_lark(self, constraint: Constraint) -> Constraint:
        """The same constraint as a grammar that is known to compile, or a 400."""
        # vLLM takes a grammar for GBNF unless it finds such a line, and its search can be slow.
        lark = "%llguidance {}\n" + (await self._compiled(constraint)).lark
        return replace(constraint, kind="grammar", source=lark, prefix="")

    def close(self) -> None:
        self._quick.close()
        self._slow.close()

    async def _matcher(self, constraint: Constraint) -> Matcher:
        matcher = (await self._compiled(constraint)).matcher.deep_copy()
        return Matcher(matcher, constraint, self._vocabulary.vocab_size)

    async def _compiled(self, constraint: Constraint) -> _Compiled:
        """All who ask at once share one compile, which stops when the last of them leaves."""
        key: _Key = (constraint.kind, constraint.source)
        if constraint.prefix:
            rest = (await self._compiled(replace(constraint, prefix=""))).lark
            literal = json.dumps(constraint.prefix, ensure_ascii=False).replace("\x7f", r"\u007f")
            key = ("grammar", f"start: {literal} rest\nrest: %lark {{\n{rest}}}")
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        if key not in self._compiling:
            self._compiling[key] = _Compiling(asyncio.create_task(self._compile_and_cache(key)))
        compiling = self._compiling[key]
        compiling.waiters += 1
        try:
            return await asyncio.shield(compiling.task)
        except ValueError as error:
            problem = " ".join(str(error).split())[:300]
            raise invalid(constraint.field, f"is not usable: {problem}") from None
        finally:
            compiling.waiters -= 1
            if not compiling.waiters:
                self._compiling.pop(key).task.cancel()

    async def _compile_and_cache(self, key: _Key) -> _Compiled:
        for pool, seconds in [(self._quick, QUICK_SECONDS), (self._slow, MAX_COMPILE_SECONDS)]:
            message = {"kind": key[0], "source": key[1], "seconds": seconds}
            if compiled := await pool.run(message, self._compile):
                break
        else:
            raise ValueError(
                f"it does not compile within {MAX_COMPILE_SECONDS:g} s of CPU time and "
                f"{MAX_COMPILE_BYTES >> 20} MiB. Look for a huge count, such as in maxItems."
            )
        cache = self._cache
        cache[key] = compiled
        while (
            len(cache) > MAX_CACHED or sum(c.seconds for c in cache.values()) > MAX_CACHED_SECONDS
        ):
            cache.popitem(last=False)
        return compiled

    def _compile(self, reply: Message) -> _Compiled:
        if "problem" in reply:
            raise ValueError(reply["problem"])
        return _Compiled(reply["lark"], build(self._vocabulary, reply["lark"]), reply["seconds"])

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(
            self._tokenizer.backend.to_str(),
            n_vocab=len(self._tokenizer.vocabulary.bytes),
            eos_token=list(self._tokenizer.eos_ids) or None,
        )
