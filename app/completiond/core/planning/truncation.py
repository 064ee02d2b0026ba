"""Which tokens of a prompt, and of its suffix, a request asks to have cut."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from completiond.core.errors import invalid
from completiond.core.request.completion import TRUNCATIONS, CompletionRequest
from completiond.core.tokens.infill import Infill, find_cursor
from completiond.core.tokens.vocabulary import continues_character

_MOST_LEFT_TO_WRITE = 1024
"""For a `max_tokens` of -1, a quarter of the room is kept free, up to this many tokens."""
_MOST_LEFT_TO_HEAL = 32


@dataclass(frozen=True)
class Truncation:
    field: str
    """The one that asked for it."""
    most: int | None
    """Of the prompt's own tokens."""
    room: int
    """For everything that the model sees before it generates."""
    first: int | None
    right: bool

    @classmethod
    def of(cls, request: CompletionRequest, window: int, max_tokens: int) -> "Truncation | None":
        most, first = request.truncate_prompt_tokens, request.keep_first_tokens
        if most == 0:
            raise invalid("truncate_prompt_tokens", "should be -1 or at least 1; got 0.")
        if not (field := next((n for n in TRUNCATIONS if getattr(request, n) is not None), None)):
            return None
        room = min(request.truncation_length or window, window)
        room -= min(room // 4 or 1, _MOST_LEFT_TO_WRITE) if max_tokens == -1 else max_tokens
        if request.token_healing and max_tokens > 0:  # Healing may respell a word in more tokens.
            room = min(
                room, window - max_tokens - min(_MOST_LEFT_TO_HEAL, (window - max_tokens) // 8)
            )
        most = None if most == -1 else most
        if most and request.truncation_length and most >= room:
            field, most = "truncation_length", None
        right = request.truncation_side == "right"
        return cls(field, most, room, first, right)

    def suffix_length(self, prompt: int, suffix: int, added: int) -> int:
        """The suffix has what the prompt leaves, and they share the room if both are long."""
        room = self.room - added
        left = room - min(prompt, self.most or room - room // 2)
        return min(suffix, left) if left > 0 else suffix

    def kept(
        self, ids: list[int], added: int, markers: Infill | None, table: Sequence[bytes] | None
    ) -> list[range]:
        """The parts of a prompt that stay. For a text, `table` has each token's bytes."""
        stays, cursor = np.ones(len(ids), bool), find_cursor(ids, markers)
        places = np.arange(cursor)
        if markers and cursor < len(ids):
            if self.most:  # Here that counts the suffix and the markers too.
                whole = replace(self, most=None, room=self.most + added)
                return whole.kept(ids, added, markers, table)
            places = places[np.array(ids[:cursor]) != markers.prefix]
            added += cursor - len(places) + 2
            suffix = self.suffix_length(len(places), len(ids) - cursor - 2, added)
            stays[cursor + 1 + suffix : -1] = False
            added += suffix
        cut = self._removed(len(places), added)
        start, stop = cut.start, cut.stop
        if cut and table and self.first is not None:  # Two ends meet, so each must be whole.
            while start and continues_character(table[ids[places[start]]]):
                start -= 1
            while stop < len(places) and continues_character(table[ids[places[stop]]]):
                stop += 1
        stays[places[start:stop]] = False
        edges = np.flatnonzero(np.diff(stays, prepend=False, append=False)).tolist()
        return list(map(range, edges[::2], edges[1::2])) or [range(len(ids), len(ids))]

    def _removed(self, length: int, added: int) -> range:
        keep = self.most or self.room - added
        if not 0 < keep < length:
            return range(0)
        if self.right:
            return range(keep, length)
        if self.first is None:
            return range(length - keep)
        first = self.first if self.first < keep else keep // 2
        # While a text grows within one step, the same tokens stay, and the engine has them cached.
        step = 1 << (max((keep - first) // 4, 1).bit_length() - 1)
        return range(first, first + -((keep - length) // step) * step)
