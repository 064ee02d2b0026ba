"""Hold back tokens until they cannot be part of a banned string, and take back those that are."""

from collections import deque
from typing import NamedTuple

from completiond.core.events import Token
from completiond.core.stops import StopSet
from completiond.core.vocabulary import TextDecoder


class _State(NamedTuple):
    """A search after some token. Lengths count characters of the case-folded text."""

    length: int
    unfinished: bytes
    tail: str

    @property
    def reach(self) -> int:
        return self.length + bool(self.unfinished)


class BanFilter:
    def __init__(self, bans: StopSet, unfinished: bytes) -> None:
        """`bans` are case-folded. `unfinished` is the part of a character that the prompt has."""
        self._bans = bans
        self._released = _State(0, unfinished, "")
        self._held: deque[tuple[Token, _State]] = deque()

    def push(self, token: Token, data: bytes, *, last: bool) -> list[Token]:
        """Return the tokens from the one in which a match began, if this token completes one.

        A match can begin in a token that was released while another followed it. Then all that is
        held goes back.
        """
        held = self._held
        length, unfinished, tail = held[-1][1] if held else self._released
        decoder = TextDecoder(0, unfinished)
        text = (decoder.push(data)[1] + (decoder.flush() if last else "")).casefold()
        tail, read, match = self._bans.scan(tail, text, live=True)
        if match is None:
            held.append((token, _State(length + read, decoder.unfinished, "" if last else tail)))
            return []
        taken = [token]
        while held and held[-1][1].reach > length + read - len(match):
            taken.append(held.pop()[0])
        return taken[::-1]

    def release(self, *, everything: bool = False) -> list[Token]:
        held, tokens = self._held, []
        while held and (
            everything or held[0][1].reach <= held[-1][1].length - len(held[-1][1].tail)
        ):
            token, self._released = held.popleft()
            tokens.append(token)
        return tokens
