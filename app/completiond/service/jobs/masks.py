"""The sampling masks of a job's choices, from the engine's steps until their tokens are sent."""

from collections import defaultdict
from collections.abc import Sequence

from completiond.core.choices.events import Delta
from completiond.core.errors import invalid
from completiond.core.planning.plan import Plan
from completiond.engines.base import Mask
from completiond.service.admission.replies import Room

_BYTES_PER_ID = 11
"""In an array and then in JSON."""


class Masks:
    def __init__(self, plan: Plan, room: Room, limit: int) -> None:
        self._plan, self._room, self._limit = plan, room, limit
        self._masks: defaultdict[int, dict[int, Mask]] = defaultdict(dict)
        self._sent: defaultdict[int, int] = defaultdict(int)
        self._ids = 0

    def add(self, choice: int, first: int, masks: Sequence[Mask]) -> None:
        """They are for the tokens from `first` on, and replace any that a ban took back."""
        self._ids += sum(map(len, masks))
        if self._ids > self._limit:
            raise invalid(
                "top_p",
                f"leaves too many tokens: sampling masks are limited to {self._limit} ids in one "
                "reply, by `max_logprob_entries`. Lower it, or add `top_k`.",
            )
        self._room.grow(_BYTES_PER_ID * self._ids)
        self._masks[choice].update(enumerate(masks, first))

    def take(self, delta: Delta) -> list[Mask] | list[list[int]] | None:
        """Those of a choice's next tokens. None where nothing was filtered, or none are kept."""
        if self._plan.reply.greedy_masks:
            return [[token] for token in delta.token_ids]
        if not self._plan.sampling.returns_mask:
            return None
        first = self._sent[delta.choice]
        self._sent[delta.choice] = end = first + len(delta.token_ids)
        return [self._masks[delta.choice].pop(at) for at in range(first, end)]
