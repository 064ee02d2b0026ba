"""A prompt's scores as the entries that `echo` lists."""

from collections.abc import Sequence
from typing import NamedTuple

from completiond.core.events import Entry, Token
from completiond.core.plan import Prompt
from completiond.engines.base import Scores


class Echo(NamedTuple):
    entries: Sequence[Entry] = ()
    likeliest: Token | None = None
    """The greedy token after the prompt, unless the prompt fills the window."""


def read_scores(prompt: Prompt, scores: Scores, top_k: int) -> Echo:
    """Row i is position i + 1. The first listed token has no logprob, even after a hidden BOS."""
    rows = scores.rows
    ids, logprobs = rows.ids.tolist(), rows.logprobs.tolist()
    entries = [Entry(token, 0, None, ()) for token in prompt.ids[prompt.hidden :][:1]]
    for row, offset in enumerate(prompt.offsets[1:], prompt.hidden):
        (token, logprob), *top = zip(ids[row], logprobs[row], strict=True)
        entries.append(Entry(token, offset, logprob, top[:top_k]))
    likeliest = None
    if len(rows) == len(prompt.ids):
        _, *top = zip(ids[-1], logprobs[-1], strict=True)
        likeliest = Token(*top[0], top[:top_k])
    return Echo(entries, likeliest)
