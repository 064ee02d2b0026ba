"""A prompt's scores as the entries that `echo` and `prompt_logprobs` list."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.events import Entry, Token
from completiond.core.planning.plan import Prompt
from completiond.engines.base import Rows


@dataclass(frozen=True, eq=False)
class Echo:
    """Entries are made as they are read. Until then a long prompt's are two small arrays."""

    prompt: Prompt
    rows: Rows
    """Row i is position i + 1."""
    top_k: int
    ranked_k: int
    """The alternatives of `prompt_logprobs`."""

    def __len__(self) -> int:
        return len(self.prompt.ids) - self.prompt.hidden

    @property
    def offsets(self) -> Sequence[int]:
        return self.prompt.offsets

    def entries(self, start: int, end: int) -> list[Entry]:
        prompt, scored = self.prompt, max(start, 1)
        # The first listed token has no logprob, even after a hidden BOS.
        first = [] if start else [Entry(prompt.ids[prompt.hidden], 0, None, ())]
        ids, logprobs, tops = Rows(*self._columns(scored, end), self.rows.ranks).columns()
        rest = zip(ids, prompt.offsets[scored:end], logprobs, tops, repeat(0))
        return [*first, *map(Entry._make, rest)]

    def identity(self, start: int, end: int) -> bytes:
        first = b"" if start else b"%d" % self.prompt.ids[self.prompt.hidden]
        ids, logprobs = self._columns(max(start, 1), end)
        return first + ids.tobytes() + logprobs.tobytes()

    def _columns(self, start: int, end: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        shift = self.prompt.hidden - 1
        cells = slice(start + shift, end + shift), slice(self.top_k + 1)
        return self.rows.ids[cells], self.rows.logprobs[cells]

    def ranked(self, start: int) -> Iterator[tuple[Token, int]]:
        rows = self.rows[start : len(self.prompt.ids) - 1].narrowed(self.ranked_k)
        return zip(rows.tokens(), rows.ranks.tolist(), strict=True)

    def likeliest(self) -> Token | None:
        """The greedy token after the prompt, which must not fill the window.

        None unless the best two are known and differ. 16-bit logits often tie, and an engine need
        not list first the token that its sampler would take.
        """
        (after,) = self.rows[-1:].tokens()
        if len(after.top) < 2 or after.top[0][1] == after.top[1][1]:
            return None
        return Token(*after.top[0], after.top[: self.top_k])
