"""A prompt's scores as the entries that `echo` lists."""

from collections.abc import Sequence
from typing import NamedTuple

from completiond.core.events import Entry, Token
from completiond.core.plan import Prompt
from completiond.engines.base import Rows


class Echo(NamedTuple):
    entries: Sequence[Entry] = ()
    likeliest: Token | None = None
    """The greedy token after the prompt, unless the prompt fills the window."""


def read_scores(prompt: Prompt, rows: Rows, top_k: int) -> Echo:
    """Row i is position i + 1. The first listed token has no logprob, even after a hidden BOS."""
    entries = [Entry(token, 0, None, ()) for token in prompt.ids[prompt.hidden :][:1]]
    scored = rows[prompt.hidden : len(prompt.ids) - 1].narrowed(top_k).tokens()
    for (token, logprob, top), offset in zip(scored, prompt.offsets[1:], strict=True):
        entries.append(Entry(token, offset, logprob, top))
    if len(rows) < len(prompt.ids):
        return Echo(entries)
    (after,) = rows[-1:].tokens()
    return Echo(entries, Token(*after.top[0], after.top[:top_k]))
