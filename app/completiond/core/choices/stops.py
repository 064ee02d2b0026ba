"""Find stop strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopSet:
    """A request's stop strings. The state of a search is just its `tail`: the longest end of the
    text so far that could still grow into a stop."""

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self.strings = tuple(sorted(set(stops) - {""}))
        self._initials = {stop[0] for stop in self.strings}
        self._last_bytes = {stop[-1].encode()[-1] for stop in self.strings}

    def scan(self, tail: str, text: str, *, live: bool) -> tuple[str, int, str | None]:
        """Read `text` after `tail`; return the new tail, the characters read and any match.

        The match that ends first wins, and the longest on a tie. Unless `live`, none counts.
        """
        if tail or self.may_begin(text):
            for read, char in enumerate(text, 1):
                tail += char
                if live and tail.endswith(self.strings):
                    return "", read, max(filter(tail.endswith, self.strings), key=len)
                while tail and not self._could_grow(tail):
                    tail = tail[1:]
        return tail, len(text), None

    def may_begin(self, text: str) -> bool:
        """Whether a stop could begin somewhere in this text."""
        return not self._initials.isdisjoint(text)

    def may_end(self, data: bytes) -> bool:
        """Whether a stop could end somewhere in these bytes."""
        return not self._last_bytes.isdisjoint(data)

    def could_start_with(self, unfinished: bytes) -> bool:
        """Whether a character of which we have only the first bytes could begin a stop."""
        return any(
            initial == "\ufffd" or initial.encode().startswith(unfinished)
            for initial in self._initials
        )

    def _could_grow(self, text: str) -> bool:
        after = bisect_right(self.strings, text)
        return after < len(self.strings) and self.strings[after].startswith(text)
