"""Token healing and banned strings: one choice as a series of sequences, each with a first mask."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from completiond.core.choice import Choice
from completiond.core.events import Delta, Token
from completiond.core.healing import Healing, candidates
from completiond.core.options import EngineLimits
from completiond.core.plan import PLAIN, Opening, Plan, Prompt, Sampling
from completiond.core.seeds import hashed_seed
from completiond.core.tokenizer import Tokenizer
from completiond.core.vocabulary import continues_character

MOST_BANS_AT_ONE_PLACE = 128
MOST_DISCARDS, DISCARDS_PER_TOKEN = 256, 8
"""Bans may discard 256 tokens of a choice, and 8 more for each token that it keeps."""
_OFF_WHILE_HEALING = {
    name: getattr(Sampling(), name)
    for name in (
        *("min_tokens", "allowed_token_ids", "bad_words", "typical_p", "xtc", "dry"),
        *("repetition_penalty", "repetition_penalty_range"),
    )
}
"""Each of these could forbid the word that the client wrote, and so turn "is" into "isn't"."""


class Attempt(NamedTuple):
    ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int | None
    opening: Opening = PLAIN


class Attempts:
    """Until the choice has finished, run an `attempt` and `push` its tokens while it is `wanted`.

    A token that lies within the healed bytes joins `_context`. So that and then the choice's tokens
    are what the model saw, and the first of those begins with `_pending`.
    """

    def __init__(
        self, plan: Plan, prompt: Prompt, tokenizer: Tokenizer, limits: EngineLimits, choice: Choice
    ) -> None:
        self._plan, self._prompt, self._tokenizer = plan, prompt, tokenizer
        self._limits, self._choice = limits, choice
        self._context, self._pending = prompt.healing or Healing(prompt.ids, b"")
        self._repeated: list[float] = []
        self._generated: list[int] = []
        self._banned: defaultdict[int, list[int]] = defaultdict(list)
        self._attempts = self._discarded = self._left = 0
        self._first: Token | None = None
        """Under a constraint, the drawn token that goes beyond the prompt."""

    @property
    def wanted(self) -> bool:
        return self._left > 0 and not self._choice.finished

    def attempt(self) -> Attempt:
        sampling, done = self._plan.sampling, len(self._generated)
        allowed: list[int] = []
        if self._pending and not done:
            sampling, allowed = self._healing(sampling)
        if len(self._context) >= self._limits.window:  # The healed prompt leaves no room.
            sampling, allowed = self._unheal()
        # A healed prompt may have a few more tokens than the one that was fitted to the window.
        most = min(self._prompt.max_tokens, self._limits.window - len(self._context))
        if self._prompt.healing and not done:
            self._choice.heal(self._context, self._pending, self._repeated, most)
        self._left = 1 if allowed and not self._first else most - done
        if allowed:
            opening = Opening(allowed=allowed)
        else:
            opening = Opening(done, banned=tuple(self._banned[done]))
            sampling = replace(sampling, min_tokens=max(min(sampling.min_tokens, most) - done, 0))
        seed = self._choice.seed
        if seed is not None and self._attempts:
            # With the same seed, a retry would draw the same random numbers as the first try.
            seed = hashed_seed(seed, -self._attempts)
        # A token that was run only for its logprob must not change a candidate's later seeds.
        if len(allowed) != 1 or self._first:
            self._attempts += 1
        return Attempt(self._context + self._generated, sampling, self._left, seed, opening)

    def push(self, token: Token) -> list[Delta]:
        self._left -= 1
        if self._pending and not self._generated:
            if len(self._tokenizer.vocabulary.bytes[token.id]) <= len(self._pending):
                self._absorb(token.id)
                self._repeated.append(token.logprob)
                return []
            if self._plan.sampling.constraint:
                # A grammar cannot be resumed, so one sequence takes this token again and goes on.
                if not self._first:
                    self._first = token
                    return []
                token = self._first._replace(ends=token.ends)
        self._generated.append(token.id)
        choice = self._choice
        deltas = choice.push(token)
        if choice.sampled < len(self._generated) and not self._go_back():
            while not choice.finished:
                deltas += choice.end("banned_strings")
        return deltas

    def _healing(self, sampling: Sampling) -> tuple[Sampling, list[int]]:
        """The sampling of the next token, and the ids that it may be if any bytes are pending.

        The request's masks and biases hold for what is new, and not for the client's text.
        """
        if self._first and sampling.constraint:
            whole = replace(sampling.constraint, prefix=self._pending.decode())
            return replace(sampling, constraint=whole), [self._first.id]
        while self._pending:
            within, beyond = candidates(self._tokenizer, self._pending)
            if not within:  # A tokenizer with no byte fallback may have nothing to go on with.
                return self._unheal()
            barred = {*self._banned[0], *(word[0] for word in sampling.bad_words if not word[1:])}
            barred |= sampling.stop_ids if sampling.min_tokens else set()
            only = set(sampling.allowed_token_ids) or range(self._limits.vocab_size)
            further = [token for token in beyond if token in only and token not in barred]
            if (constraint := sampling.constraint) and continues_character(self._pending):
                constraint, further = None, []  # A grammar starts with a whole character.
            if within[1:] or further or self._plan.is_ranked:
                bias = {
                    token: by for token, by in sampling.logit_bias.items() if token not in within
                }
                constraint = constraint and replace(constraint, prefix=self._pending.decode())
                relaxed = replace(
                    sampling, constraint=constraint, logit_bias=bias, **_OFF_WHILE_HEALING
                )
                return relaxed, within + further
            self._absorb(within[0])
        return sampling, []

    def _unheal(self) -> tuple[Sampling, list[int]]:
        self._context, self._pending, self._first = self._prompt.ids, b"", None
        self._banned.clear()
        self._repeated.clear()
        return self._plan.sampling, []

    def _absorb(self, token: int) -> None:
        self._context = [*self._context, token]
        self._pending = self._pending[len(self._tokenizer.vocabulary.bytes[token]) :]
        self._banned.clear()

    def _go_back(self) -> bool:
        """Follow the choice back to where a ban began. Return whether to try again from there."""
        place, generated = self._choice.sampled, self._generated
        for later in range(place + 1, len(generated) + 1):
            self._banned.pop(later, None)
        (banned := self._banned[place]).append(generated[place])
        self._discarded += len(generated) - place
        del generated[place:]
        self._left = 0
        allowed = self._plan.sampling.allowed_token_ids
        return not (
            len(banned) >= MOST_BANS_AT_ONE_PLACE
            or self._discarded > MOST_DISCARDS + DISCARDS_PER_TOKEN * place
            or (allowed and set(allowed) <= set(banned))
        )
