"""Token healing and banned strings: one choice as a series of sequences, each with a first mask."""

from collections import defaultdict
from dataclasses import replace
from typing import Literal, NamedTuple

from completiond.core.bans import BanFilter
from completiond.core.events import Token
from completiond.core.healing import Healing, candidates
from completiond.core.options import EngineLimits
from completiond.core.plan import Plan, Prompt, Sampling
from completiond.core.seeds import hashed_seed
from completiond.core.tokenizer import Tokenizer
from completiond.core.vocabulary import continues_character

MOST_BANS_AT_ONE_PLACE = 128
MOST_DISCARDS, DISCARDS_PER_TOKEN = 256, 8
"""Bans may cost a choice the first many tokens, and the second for each token that it keeps."""
_LIFTED = {
    name: getattr(Sampling(), name)
    for name in (
        *("min_tokens", "allowed_token_ids", "bad_words", "typical_p", "xtc", "dry"),
        *("repetition_penalty", "repetition_penalty_range"),
    )
}
"""Each could rule out the word that the client wrote, and so turn its "is" into "isn't"."""


class Attempt(NamedTuple):
    ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int | None


class Steering:
    """Run each `attempt`, and `push` its tokens while it is `wanted`. It does no I/O.

    A token that lies within the healed bytes joins `context`. So `context` and then the released
    tokens are what the model saw, and the first of those begins with `pending`.
    """

    def __init__(
        self,
        plan: Plan,
        prompt: Prompt,
        tokenizer: Tokenizer,
        limits: EngineLimits,
        seed: int | None,
    ) -> None:
        self._plan, self._prompt, self._tokenizer = plan, prompt, tokenizer
        self._limits, self._seed = limits, seed
        self.context, self.pending = prompt.healing or Healing(prompt.ids, b"")
        self._filter = BanFilter(plan.bans, prompt.unfinished)
        self._generated: list[int] = []
        self._banned: defaultdict[int, list[int]] = defaultdict(list)
        self._attempts = self._discarded = self._left = 0
        self._first: Token | None = None
        """Under a constraint, the drawn token that goes beyond the prompt."""
        self.ending: tuple[Literal["stop", "length"], str | None] | None = None
        """Once there is no further attempt, how a choice that has not finished by itself ends."""

    @property
    def wanted(self) -> bool:
        return self._left > 0

    def attempt(self) -> Attempt | None:
        sampling = self._plan.sampling
        if self.pending and not self._generated and not self.ending:
            sampling = self._healing(sampling)
        if len(self.context) >= self._limits.window:  # The healed prompt leaves no room.
            sampling = self._unheal()
        done, most = len(self._generated), self._most
        if self.ending or most <= done:
            self.ending = self.ending or ("length", None)
            return None
        self._left = most - done
        if sampling.first_allowed:
            self._left = self._left if self._first else 1
        else:
            min_tokens = max(min(sampling.min_tokens, most) - done, 0)
            banned = tuple(self._banned[done])
            sampling = replace(sampling, resumed=done, first_banned=banned, min_tokens=min_tokens)
        seed = self._seed
        if seed is not None and self._attempts:
            # With the same seed, a retry would draw the same random numbers as the first try.
            seed = hashed_seed(seed, -self._attempts)
        self._attempts += 1
        return Attempt(self.context + self._generated, sampling, self._left, seed)

    def push(self, token: Token) -> list[Token]:
        """Return the tokens that are now final."""
        self._left -= 1
        data = self._tokenizer.vocabulary.bytes[token.id]
        if self.pending and not self._generated:
            if len(data) <= len(self.pending):
                self._absorb(token.id)
                return []
            if self._plan.sampling.constraint:
                # A grammar cannot be resumed, so one sequence takes this token again and goes on.
                if not self._first:
                    self._first = token
                    return []
                token = self._first._replace(ends=token.ends)
            data = data[len(self.pending) :]
        self._generated.append(token.id)
        ends = token.ends or token.id in self._plan.sampling.stop_ids
        last = ends or len(self._generated) >= self._most
        if taken := self._filter.push(token, data if self._shows(token, ends) else b"", last=last):
            self._take_back(taken)
        elif last:
            self._left, self.ending = 0, ("length", None)
        return self._filter.release(everything=self.ending is not None)

    @property
    def _most(self) -> int:
        """A healed prompt may have a few more tokens than the one that was fitted to the window."""
        return min(self._prompt.max_tokens, self._limits.window - len(self.context))

    def _healing(self, sampling: Sampling) -> Sampling:
        """The request's masks and biases hold for what is new, and not for the client's text."""
        if self._first and sampling.constraint:
            whole = replace(sampling.constraint, prefix=self.pending.decode())
            return replace(sampling, constraint=whole, first_allowed=[self._first.id])
        while self.pending:
            within, beyond = candidates(self._tokenizer, self.pending)
            if not within:  # A tokenizer with no byte fallback may have nothing to go on with.
                return self._unheal()
            barred = {*self._banned[0], *(word[0] for word in sampling.bad_words if not word[1:])}
            barred |= sampling.stop_ids if sampling.min_tokens else set()
            only = set(sampling.allowed_token_ids) or range(self._limits.vocab_size)
            further = [token for token in beyond if token in only and token not in barred]
            if (constraint := sampling.constraint) and continues_character(self.pending):
                constraint, further = None, []  # A grammar starts with a whole character.
            if within[1:] or further:
                bias = {
                    token: by for token, by in sampling.logit_bias.items() if token not in within
                }
                return replace(
                    sampling,
                    first_allowed=within + further,
                    constraint=constraint and replace(constraint, prefix=self.pending.decode()),
                    logit_bias=bias,
                    **_LIFTED,
                )
            self._absorb(within[0])
        return sampling

    def _unheal(self) -> Sampling:
        self.context, self.pending, self._first = self._prompt.ids, b"", None
        self._banned.clear()
        return self._plan.sampling

    def _absorb(self, token: int) -> None:
        self.context = [*self.context, token]
        self.pending = self.pending[len(self._tokenizer.vocabulary.bytes[token]) :]
        self._banned.clear()

    def _shows(self, token: Token, ends: bool) -> bool:
        reply = self._plan.reply
        if reply.skip_special_tokens and token.id in self._tokenizer.vocabulary.special:
            return False
        return not ends or (reply.include_stop_str_in_output and token.id in reply.stop_token_ids)

    def _take_back(self, taken: list[Token]) -> None:
        del self._generated[-len(taken) :]
        place = len(self._generated)
        for later in range(place + 1, place + len(taken) + 1):
            self._banned.pop(later, None)
        banned = self._banned[place]
        banned.append(taken[0].id)
        self._discarded += len(taken)
        self._left = 0
        allowed = self._plan.sampling.allowed_token_ids
        if (
            len(banned) >= MOST_BANS_AT_ONE_PLACE
            or self._discarded > MOST_DISCARDS + DISCARDS_PER_TOKEN * place
            or (allowed and set(allowed) <= set(banned))
        ):
            self.ending = ("stop", "banned_strings")
