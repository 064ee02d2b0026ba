"""What engines report, and what choices are made of."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple, Protocol

FLOOR = -9999.0
"""JSON has no -inf, so logprobs stop here."""

Alternatives = Sequence[tuple[int, float]]
"""The likeliest tokens at one position, best first, with their logprobs."""


class Token(NamedTuple):
    """A sampled token. Logprobs are there only if asked for."""

    id: int
    logprob: float = 0.0
    top: Alternatives = ()
    ends: bool = False
    """Whether the engine ended the sequence on it, which it may do on an EOS unknown to us."""


class Entry(NamedTuple):
    """A token as `logprobs` lists it. The first token of a prompt has no logprob."""

    id: int
    offset: int
    logprob: float | None
    top: Alternatives
    healed: int = 0
    """How many leading bytes of the token, and of each alternative, belong to the prompt."""


class PromptScores(Protocol):
    """Its length is that of the prompt as `echo` lists it."""

    def __len__(self) -> int: ...

    @property
    def offsets(self) -> Sequence[int]: ...

    def entries(self, start: int, end: int) -> list[Entry]: ...

    def identity(self, start: int, end: int) -> bytes:
        """Equal for two runs of entries of the same length, if only their offsets differ."""

    def ranked(self, start: int) -> Iterator[tuple[Token, int]]:
        """Each token of a prompt after the one at `start`, with its rank."""


class WeightSpan(NamedTuple):
    """A choice's tokens from `start` to before `end` were sampled by these weights."""

    version: str
    start: int
    end: int


FinishReason = Literal["stop", "length", "abort"]


class Delta(NamedTuple):
    """A piece of one choice. A whole choice is the `fold` of its pieces, and is a Delta too."""

    choice: int
    seed: int | None
    text: str
    entries: Sequence[Entry] = ()
    """With `logprobs`, those of the generated tokens."""
    token_ids: Sequence[int] = ()
    """Sampled ids. Those of a removed stop come with the last piece."""
    prompt_ids: Sequence[int] | None = None
    """On a choice's first piece."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    sampled_logprobs: Sequence[float] = ()
    """With `logprobs`, one for each of `token_ids`."""
    prompt_scores: PromptScores | None = None
    """On a choice's first piece, with `prompt_logprobs`, or with `echo` and `logprobs`."""
    weight_versions: Sequence[WeightSpan] = ()
    """On a choice's last piece."""

    @property
    def listed(self) -> int:
        """How many tokens it has logprobs for, those of the prompt included."""
        return len(self.entries) + len(self.prompt_scores or ())


def fold(deltas: Sequence[Delta]) -> Delta:
    first, last, joined = deltas[0], deltas[-1], chain.from_iterable
    return Delta(
        last.choice,
        last.seed,
        "".join([delta.text for delta in deltas]),
        list(joined([delta.entries for delta in deltas])),
        list(joined([delta.token_ids for delta in deltas])),
        first.prompt_ids,
        last.finish_reason,
        last.stop_reason,
        list(joined([delta.sampled_logprobs for delta in deltas])),
        first.prompt_scores,
        last.weight_versions,
    )
