"""Token healing and banned strings: one choice as a series of the engine's sequences."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from completiond.core.choices.choice import Choice
from completiond.core.choices.events import Delta, Token
from completiond.core.healing.draw import Spelling, Spellings
from completiond.core.planning.plan import PLAIN, Opening, Plan, Prompt, Sampling
from completiond.core.planning.seeds import generator, hashed_seed

MOST_BANS_AT_ONE_PLACE = 128
MOST_DISCARDS, DISCARDS_PER_TOKEN = 256, 8
"""Bans may discard 256 tokens of a choice, and 8 more for each token that it keeps."""


class Attempt(NamedTuple):
    ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int | None
    opening: Opening = PLAIN


class Attempts:
    """Until the choice has finished, `push` the token that is `drawn`, if there is one. Otherwise
    run an `attempt`, and `push` its tokens while it is `wanted`.

    A healed prompt needs `heal` before any `push`. Until then, an attempt follows its own spelling.
    """

    def __init__(self, plan: Plan, prompt: Prompt, window: int, choice: Choice) -> None:
        self._plan, self._prompt, self._window, self._choice = plan, prompt, window, choice
        healing = prompt.healing
        self._shared = healing.context if healing else prompt.ids
        self._context = [*self._shared, *healing.own] if healing else prompt.ids
        """What the model sees before the choice's tokens."""
        self._generated: list[int] = []
        self._banned: defaultdict[int, list[int]] = defaultdict(list)
        self._attempts = self._discarded = self._left = 0
        self._spelling: Spelling | None = None
        self._banned_spellings: list[int] = []
        self._repeats_first = False

    @property
    def wanted(self) -> bool:
        return self._left > 0 and not self._choice.finished

    @property
    def drawn(self) -> Token | None:
        """The token with which the spelling goes beyond the prompt, if it has yet to be pushed."""
        return self._spelling.token if self._spelling and not self._generated else None

    def heal(self, spellings: Spellings) -> None:
        """Draw a spelling. An attempt under way stays wanted if that is the prompt's own."""
        # A child of the seed's generator, since the embedded engine draws from that one itself.
        (self._random,) = generator(self._choice.seed).spawn(1)
        self._spellings = spellings
        if self._respell().number:
            self._attempts = self._left = 0

    def attempt(self) -> Attempt:
        sampling, generated, most = self._plan.sampling, self._generated, self._max_tokens
        opening = Opening(len(generated), banned=tuple(self._banned[len(generated)]))
        if sampling.constraint and self._spelling and self._spelling.token:
            # A grammar cannot be resumed, so the engine is made to pick the drawn token again.
            constraint = replace(sampling.constraint, prefix=self._spelling.branch.rest.decode())
            sampling, opening = replace(sampling, constraint=constraint), Opening(0, generated[:1])
            generated, self._repeats_first = [], True
        self._left = most - len(generated)
        least = max(min(sampling.min_tokens, most) - len(generated), 0)
        seed = self._choice.seed
        if seed is not None and self._attempts:
            # With the same seed, a retry would draw the same random numbers as the first try.
            seed = hashed_seed(seed, -self._attempts)
        self._attempts += 1
        ids = self._context + generated
        return Attempt(ids, replace(sampling, min_tokens=least), self._left, seed, opening)

    def push(self, token: Token) -> list[Delta]:
        self._left -= 1
        if self._repeats_first:
            self._repeats_first = False
            return []
        self._generated.append(token.id)
        choice = self._choice
        deltas = choice.push(token)
        if choice.sampled < len(self._generated) and not self._go_back():
            while not choice.finished:
                deltas += choice.end("banned_strings")
        return deltas

    @property
    def _max_tokens(self) -> int:
        """A spelling may have a few more tokens than the prompt that was fitted to the window."""
        return min(self._prompt.max_tokens, self._window - len(self._context))

    def _respell(self) -> Spelling:
        self._spelling = self._spellings.draw(self._random, self._banned_spellings)
        branch = self._spelling.branch
        self._context = [*self._shared, *branch.path]
        self._choice.heal(self._context, branch.rest, branch.path_logprobs, self._max_tokens)
        return self._spelling

    def _go_back(self) -> bool:
        """Follow the choice back to where a ban began. Return whether to try again from there."""
        place, generated = self._choice.sampled, self._generated
        for later in range(place + 1, len(generated) + 1):
            self._banned.pop(later, None)
        token = generated[place]
        self._discarded += len(generated) - place
        del generated[place:]
        self._left = 0
        if self._discarded > MOST_DISCARDS + DISCARDS_PER_TOKEN * place:
            return False
        if self._spelling and self.drawn:
            self._banned_spellings.append(self._spelling.number)
            if len(self._banned_spellings) >= MOST_BANS_AT_ONE_PLACE:
                return False
            self._respell()
            return True
        (banned := self._banned[place]).append(token)
        allowed = self._plan.sampling.allowed_token_ids
        return not (
            len(banned) >= MOST_BANS_AT_ONE_PLACE or (allowed and set(allowed) <= set(banned))
        )
