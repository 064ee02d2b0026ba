"""A prompt's scores as the entries that `echo` and `prompt_logprobs` list."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from completiond.core.events import Entry, Token
from completiond.core.plan import Prompt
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

    def __iter__(self) -> Iterator[Entry]:
        prompt = self.prompt
        # The first listed token has no logprob, even after a hidden BOS.
        first = [Entry(token, 0, None, ()) for token in prompt.ids[prompt.hidden :][:1]]
        scored = self.rows[prompt.hidden : len(prompt.ids) - 1].narrowed(self.top_k)
        ids, logprobs, tops = scored.columns()
        rest = zip(ids, prompt.offsets[1:], logprobs, tops, [0] * len(ids), strict=True)
        return chain(first, map(Entry._make, rest))

    def ranked(self) -> Iterator[tuple[Token, int]]:
        rows = self.rows[: len(self.prompt.ids) - 1].narrowed(self.ranked_k)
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
