"""The bytes of each token, its label in logprobs, and text from a run of tokens."""

import json
import re
from bisect import bisect_left, bisect_right
from codecs import utf_8_decode
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from completiond.core.errors import StartupError

SEPARATOR = b"\xff"
"""The bytes 0xFF and 0xFE never occur in UTF-8, so one can part texts and the other replace it."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Tables by token id. `tokenizers` offers strings only, which cannot hold half a character."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        steps = list(
            _flatten(json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else None)
        )
        kinds = {step["type"] for step in steps}
        if not kinds & {"ByteLevel", "Metaspace", "Replace"}:
            raise StartupError("Only byte-level and SentencePiece tokenizers are supported.")
        added = tokenizer.get_added_tokens_decoder()
        pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        alphabet = _byte_alphabet()
        fallbacks = set()

        self.bytes = [b""] * (max(pieces) + 1)
        for token, piece in pieces.items():
            if "ByteLevel" in kinds:
                literal = token in added or not alphabet.keys() >= set(piece)
                self.bytes[token] = (
                    piece.encode() if literal else bytes(map(alphabet.__getitem__, piece))
                )
            elif "ByteFallback" in kinds and (match := _BYTE_TOKEN.fullmatch(piece)):
                self.bytes[token] = bytes.fromhex(match[1])
                fallbacks.add(token)
            else:
                self.bytes[token] = piece.replace("▁", " ").encode()

        self.labels = _labels(self.bytes, fallbacks)
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.plain = [
            label if label.encode() == data and token not in self.special else ""
            for token, (label, data) in enumerate(zip(self.labels, self.bytes, strict=True))
        ]
        """The text of nearly every token that is whole characters and not special, or else ""."""
        self.longest = max(map(len, self.bytes))
        self.dummy_space = any(map(_strips_first_space, steps))
        """Whether the tokenizer puts a space of its own before a text."""
        ordinary = (t for t, data in enumerate(self.bytes) if data and t not in self.special)
        ids = sorted(ordinary, key=self.bytes.__getitem__)
        self._sorted = np.array(ids, np.int64), [self.bytes[token] for token in ids]

    def padded(self, size: int) -> Self:
        """A copy that covers the ids that a model has beyond its tokenizer. They have no text."""
        padded, beyond = copy(self), range(len(self.bytes), size)
        padded.labels = self.labels + [f"token_id:{token}" for token in beyond]
        vars(padded).pop("packed", None)
        padded.plain = self.plain + [""] * len(beyond)
        padded.bytes = self.bytes + [b""] * len(beyond)
        return padded

    def within(self, data: bytes) -> list[int]:
        """The tokens that `data` starts with. Like the searches below, it skips special ones."""
        ids, texts = self._sorted
        starts = (data[:end] for end in range(1, len(data) + 1))
        spans = (ids[bisect_left(texts, start) : bisect_right(texts, start)] for start in starts)
        return [token for span in spans for token in span.tolist()]

    def beyond(self, data: bytes) -> NDArray[np.int64]:
        """The tokens that start with `data` and go on."""
        ids, texts = self._sorted
        return ids[bisect_right(texts, data) : bisect_right(texts, data + b"\xff" * self.longest)]

    def goes_beyond(self, data: bytes) -> bool:
        """Whether `beyond` would find any, for a third of its cost."""
        _, texts = self._sorted
        at = bisect_right(texts, data)
        return at < len(texts) and texts[at].startswith(data)

    def containing(self, data: bytes) -> Iterator[int]:
        """`data` is UTF-8, and so has no separator."""
        (ids, _), (joined, ends) = self._sorted, self._joined
        at = 0
        while (at := joined.find(data, at)) >= 0:
            number = bisect_right(ends, at)
            yield int(ids[number])
            at = ends[number]

    @cached_property
    def packed(self) -> bytes:
        """Each token's bytes and a separator, in order of id."""
        return b"".join(data.replace(SEPARATOR, b"\xfe") + SEPARATOR for data in self.bytes)

    @cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        _, texts = self._sorted
        return SEPARATOR.join(texts), list(accumulate(len(text) + 1 for text in texts))


class TextDecoder:
    """Turns tokens' bytes into whole characters, and says where each token starts."""

    __slots__ = ("length", "unfinished")

    def __init__(self, length: int = 0, unfinished: bytes = b"") -> None:
        self.length = length
        self.unfinished = unfinished

    def push(self, data: bytes) -> tuple[int, str]:
        """Return the token's offset and the characters that it completes."""
        offset = self.length
        if self.unfinished:
            # If this token does not continue the open character, it starts after a U+FFFD.
            offset += len((self.unfinished + data[:1]).decode(errors="replace")) - 1
            data = self.unfinished + data
        text, used = utf_8_decode(data, "replace", False)
        self.unfinished = data[used:]
        self.length += len(text)
        return offset, text

    def offsets(self, pieces: list[bytes]) -> list[int]:
        """Push these tokens, and return where each starts."""
        offsets = []
        for data in pieces:
            if data.isascii() and not self.unfinished:
                offsets.append(self.length)
                self.length += len(data)
            else:
                offsets.append(self.push(data)[0])
        return offsets

    def flush(self) -> str:
        text = self.unfinished.decode(errors="replace")
        self.unfinished = b""
        self.length += len(text)
        return text


def _flatten(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder:
        yield decoder
        for inner in decoder.get("decoders", ()):
            yield from _flatten(inner)


def _strips_first_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["start"])


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: visible ones as themselves, the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(visible))
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + number): byte for number, byte in enumerate(others)
    }


def label_of(data: bytes) -> str:
    text = data.decode(errors="ignore")
    return text if text.encode() == data else _spelt_out(data)


def _spelt_out(data: bytes) -> str:
    return "bytes:" + "".join(chr(b) if 32 <= b < 127 else f"\\x{b:02x}" for b in data)


def _labels(table: list[bytes], fallbacks: set[int]) -> list[str]:
    """A distinct label for each id: its text, or else its bytes, or else its number."""
    labels = [""] * len(table)
    taken = {"", "bytes:"}
    for token in sorted(range(len(table)), key=fallbacks.__contains__):
        data = table[token]
        if (label := label_of(data)) in taken:
            label = _spelt_out(data)
        if label in taken:
            label = f"token_id:{token}"
        taken.add(label)
        labels[token] = label
    return labels


def continues_character(data: bytes) -> bool:
    """Whether these bytes begin inside a UTF-8 character."""
    return b"\x80" <= data[:1] < b"\xc0"
