"""Token healing: take back the end of a prompt, and let the model write on through its bytes."""

import re
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from completiond.core.tokenizer import Tokenizer

MOST_BYTES = 32
_LAST_WORD = re.compile(r"(\s+|\W?\w+| ?[^\w\s]+)\Z")


class Healing(NamedTuple):
    ids: list[int]
    """What the model sees of the prompt."""
    text: bytes
    """What it must write first. These are whole characters."""


class Candidates(NamedTuple):
    """The tokens that may come next, while some bytes are still to be written."""

    within: list[int]
    beyond: Sequence[int]
    """These hold all of the bytes, and more."""


def take_back(tokenizer: Tokenizer, ids: list[int], begin: int, cursor: int) -> Healing | None:
    """The client's text is `ids[begin:cursor]`. None if no token could carry its end further."""
    vocabulary = tokenizer.vocabulary
    texts: dict[int, str] = {}
    data = b""
    for at in range(cursor - 1, begin - 1, -1):
        data = vocabulary.bytes[ids[at]] + data
        if ids[at] in vocabulary.special or (texts and len(data) > MOST_BYTES):
            break
        if (text := data.decode(errors="ignore")).encode() == data:
            texts[at] = text
    if not (word := texts and _LAST_WORD.search(texts[min(texts)])):
        return None
    start = next(at for at, text in texts.items() if len(text) >= len(word[0]))
    for at in sorted(texts):
        data = texts[at].encode()
        # Where the model would have no choice, the token may as well stay in the prompt.
        if at >= start and candidates(tokenizer, data) != ([ids[at]], []):
            seen = ids[:at] + ids[cursor:] or tokenizer.document_start
            return Healing(seen, data) if seen else None
    return None


def candidates(tokenizer: Tokenizer, data: bytes) -> Candidates:
    """Of the tokens within `data`, only those that the tokenizer itself might begin it with.

    Any other, such as " be" for " beauti", may be likely as a word of its own, and would then force
    the model through a spelling that it has never seen.
    """
    vocabulary = tokenizer.vocabulary
    within = vocabulary.within(data)
    if len(within) > 1 and (text := data.decode(errors="ignore")).encode() == data:
        # The next letter decides how a word is split. Beyond ASCII, its own letters stand for all.
        letters = ascii_uppercase if text[-2:].isupper() else ascii_lowercase
        letters = letters if text.isascii() else text
        usual = {tokenizer.encode_inner(text + more)[0] for more in ("", *letters)}
        within = [token for token in within if token in usual] or within
    return Candidates(within, vocabulary.beyond(data))
