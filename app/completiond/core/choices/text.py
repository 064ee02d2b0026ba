"""A choice's text as it grows, with the search for stops and bans in it."""

from typing import NamedTuple

from completiond.core.planning.plan import Plan, Prompt
from completiond.core.tokens.vocabulary import TextDecoder


class Mark(NamedTuple):
    """The state of a `ChoiceText` between two tokens."""

    length: int
    unfinished: bytes
    stop_tail: str
    checked: int
    ban_tail: str


class ChoiceText:
    """Positions count characters from the start of the prompt, or from 0 if the plan says so.

    - The text before `sent` has been taken, and `unsent` is the rest of what is decoded. The
      decoder keeps the bytes of an unfinished character.
    - `_stop_tail` is the longest end of the text that could grow into a stop.
    - Bans are sought only in text that no stop can remove any more, which ends at `_checked`.
      `_ban_tail` is the longest end of that, case-folded, that could grow into a ban. It starts out
      as the end of the prompt.
    """

    def __init__(self, plan: Plan, prompt: Prompt) -> None:
        self._stops, self._bans = plan.stops, plan.bans
        self._keeps_stops = plan.reply.include_stop_str_in_output
        self.sent = self._checked = 0 if plan.reply.offsets_from_zero else len(prompt.text)
        self.unsent = self._stop_tail = ""
        self._ban_tail = prompt.ban_tail
        self.decoder = TextDecoder(self.sent, prompt.unfinished)

    def push(self, data: bytes) -> tuple[int, str]:
        """Add a token's bytes. Return its offset and the characters that it completes."""
        offset, new = self.decoder.push(data)
        self.unsent += new
        return offset, new

    def flush(self) -> str:
        new = self.decoder.flush()
        self.unsent += new
        return new

    def take(self, end: int) -> str:
        size = end - self.sent
        taken, self.unsent, self.sent = self.unsent[:size], self.unsent[size:], end
        return taken

    @property
    def is_settled(self) -> bool:
        """Whether the text ends on a whole character, and on no start of a stop."""
        return not (self._stop_tail or self.decoder.unfinished)

    def skip_to(self, end: int) -> None:
        """Count characters as sent that need no decoding and no search. Nothing may be unsent."""
        self.sent = self.decoder.length = end

    def cut_at_stop(self, new: str, *, live: bool) -> tuple[int, str] | None:
        """If the newest characters complete a stop, end the text there. Return where, and which."""
        self._stop_tail, read, stop = self._stops.scan(self._stop_tail, new, live=live)
        if stop is None:
            return None
        cut = self.decoder.length - len(new) + read - (0 if self._keeps_stops else len(stop))
        self.unsent = self.unsent[: cut - self.sent]
        return cut, stop

    def stop_could_start(self, mark: Mark) -> int | None:
        """The position from which the text at `mark` could become a stop that is removed."""
        begun = mark.stop_tail or (
            mark.unfinished and self._stops.could_start_with(mark.unfinished)
        )
        return mark.length - len(mark.stop_tail) if begun and not self._keeps_stops else None

    def find_ban(self, *, final: bool) -> tuple[int, bool]:
        """Where a ban begins, and true; or else where one could yet begin, and false.

        One that begins before the unsent text counts as beginning just before it.
        """
        end = self.sent + len(self.unsent)
        if not (final or self._keeps_stops):
            end -= len(self._stop_tail)
        for char in self.unsent[self._checked - self.sent : end - self.sent]:
            self._checked += 1
            folded = char.casefold()
            self._ban_tail, read, match = self._bans.scan(self._ban_tail, folded, live=True)
            if match:
                return self._before(len(match) + len(folded) - read), True
        return self._before(len(self._ban_tail)), False

    def mark(self) -> Mark:
        decoder = self.decoder
        return Mark(
            decoder.length, decoder.unfinished, self._stop_tail, self._checked, self._ban_tail
        )

    def rewind(self, mark: Mark) -> None:
        length, unfinished, self._stop_tail, self._checked, self._ban_tail = mark
        self.decoder = TextDecoder(length, unfinished)
        self.unsent = self.unsent[: length - self.sent]

    def _before(self, folded: int) -> int:
        """The position that lies so many case-folded characters before `_checked`."""
        at = self._checked
        while folded > 0:
            if (at := at - 1) < self.sent:
                break
            folded -= len(self.unsent[at - self.sent].casefold())
        return at
