"""Text to token ids and back, with the offset of every token."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import Self

import tokenizers

from completiond.core.tokens.vocabulary import TextDecoder, Vocabulary


@dataclass(frozen=True, slots=True)
class Decoded:
    text: str
    offsets: list[int]
    unfinished: bytes

    @property
    def flushed(self) -> str:
        """The text where nothing follows it, so that an unfinished character is U+FFFD."""
        return self.text + self.unfinished.decode(errors="replace")


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, *, eos_ids: Iterable[int], bos_id: int | None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.vocabulary = Vocabulary(backend)
        self.eos_ids = tuple(dict.fromkeys(eos_ids))
        probe = backend.encode("a")
        self.bos: list[int] = probe.ids[: probe.sequence_ids.index(0)]
        """What the tokenizer puts before a text. Often nothing."""
        self.document_start = self.bos or ([*self.eos_ids[:1]] if bos_id is None else [bos_id])

    def padded(self, size: int) -> Self:
        """For a model with this many ids, whose config may name an EOS that it cannot draw."""
        padded = copy(self)
        padded.vocabulary = self.vocabulary.padded(size)
        padded.eos_ids = tuple(token for token in self.eos_ids if not size or token < size)
        return padded

    def encode(self, text: str) -> tokenizers.Encoding:
        """The text's own tokens. The batch call is the one that lets other threads run."""
        encoding: tokenizers.Encoding
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=False)
        return encoding

    def ids_of_each(self, texts: list[str]) -> list[list[int]]:
        """For many short texts, one call with no offsets costs less than a call for each."""
        return [
            each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def encode_inner(self, text: str) -> list[int]:
        """Tokens for text in the middle of a document, where no dummy space belongs."""
        lead = "\n" if self.vocabulary.dummy_space else ""
        ids: list[int] = self.encode(lead + text).ids
        return ids[len(self.encode(lead)) :]

    def missing_bos(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self.bos)] == self.bos else self.bos

    def decode(
        self, ids: Sequence[int], *, with_offsets: bool = False, after: Decoded | None = None
    ) -> Decoded:
        """`after` is the text that these ids go on from, if they do not start one."""
        pieces = [self.vocabulary.bytes[token] for token in ids]
        if pieces and self.vocabulary.dummy_space and not after:
            pieces[0] = pieces[0].removeprefix(b" ")
        whole, each = (TextDecoder(0, after.unfinished if after else b"") for _ in range(2))
        _, text = whole.push(b"".join(pieces))
        return Decoded(text, each.offsets(pieces) if with_offsets else [], whole.unfinished)


def token_offsets(encoding: tokenizers.Encoding) -> list[int]:
    """Where each token starts. What lies between two tokens' spans goes to the later one."""
    offsets = []
    offset = covered = 0
    for start, end in encoding.offsets:
        offset = max(offset, min(start, covered))
        covered = max(covered, end)
        offsets.append(offset)
    return offsets


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))
