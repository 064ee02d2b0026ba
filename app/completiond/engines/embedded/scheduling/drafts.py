"""Guess a sequence's next tokens from what followed its last ones before: prompt lookup."""

import sys

from completiond.core.tokens.tokenizer import common_prefix

_LONG_MATCH, _SHORT_MATCH = 12, 3
_FIRST_SIZE = 2


class Drafter:
    """Drafts grow while they are right. After wrong ones they shrink, and need a longer match."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._text = ""  # A character for each token, since strings are quick to search.
        self._size, self._least_match = _FIRST_SIZE, _SHORT_MATCH
        self._last: list[int] = []

    def draft(self, ids: list[int], room: int) -> list[int]:
        """At most `room` tokens. `ids` go on from those of the last call."""
        new = ids[len(self._text) :]
        if not new:  # The step that the last draft was for has not run.
            return self._last[:room]
        self._learn(new)
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        self._last = []
        for length in (_LONG_MATCH, self._least_match):
            if (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                self._last = ids[at + length : at + length + min(self._size, self.limit, room)]
                break
        return self._last

    def _learn(self, new: list[int]) -> None:
        if not self._last:
            return
        right = common_prefix(self._last, new)
        if right == len(self._last):
            self._size = min(2 * self._size, self.limit)
        else:
            self._size = max(self._size // 2, _FIRST_SIZE)
        self._least_match = _SHORT_MATCH if right else min(self._least_match + 1, _LONG_MATCH)
