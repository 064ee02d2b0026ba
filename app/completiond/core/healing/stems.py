"""Find the stems of a prompt's spellings. This needs the tokenizer, but not the model."""

from itertools import accumulate
from typing import NamedTuple

from completiond.core.tokens.tokenizer import Tokenizer, common_prefix
from completiond.core.tokens.vocabulary import continues_character

MOST_BYTES = 128
"""How much of the prompt a stem may leave to a spelling's last token."""
MOST_STEMS = 8
"""Beside those that the prompt's own tokens begin with. Each costs the engine a sequence."""
_MOST_PAIRS = 256
"""A stem that more tokens could follow is kept without a check that any of them ever does."""
_LEAD_BYTES = 32
"""This much text before a stem's end is tokenized with it."""

Path = tuple[int, ...]
"""Tokens that follow `Healing.context`."""


class Healing(NamedTuple):
    context: list[int]
    """The ids that all spellings follow. With a suffix, it and its markers are among them."""
    own: Path
    """The prompt's end as the tokenizer spells it."""
    stems: dict[Path, bytes]
    """For each, the rest of the prompt, which some longer token begins with."""


def find_stems(
    tokenizer: Tokenizer, ids: list[int], begin: int, cursor: int, window: int
) -> Healing | None:
    """The client's text is `ids[begin:cursor]`. None if no token could carry its end further."""
    begin = _start_of_tail(tokenizer, ids, begin, cursor)
    own = ids[begin:cursor]
    if not (stems := _stems(tokenizer, own)):
        return None
    shared = min(common_prefix(own, stem) for stem in stems)
    context = ids[: begin + shared] + ids[cursor:] or tokenizer.document_start
    longest = window - len(context) + shared - 1  # A token must fit after each spelling.
    fitting = {stem[shared:]: rest for stem, rest in stems.items() if len(stem) < longest}
    if not (context and fitting) or len(own) > longest:
        return None
    return Healing(context, tuple(own[shared:]), fitting)


def _start_of_tail(tokenizer: Tokenizer, ids: list[int], begin: int, cursor: int) -> int:
    """The tail starts with a whole character, and holds no special token."""
    vocabulary, start, size = tokenizer.vocabulary, cursor, 0
    for at in range(cursor - 1, begin - 1, -1):
        if ids[at] in vocabulary.special or size >= MOST_BYTES + _LEAD_BYTES:
            break
        size += len(data := vocabulary.bytes[ids[at]])
        if not continues_character(data):
            start = at
    return start


def _stems(tokenizer: Tokenizer, own: list[int]) -> dict[Path, bytes]:
    """One for each place at which a last token could start.

    A text that the tokenizer cuts at some place is spelt up to there as that part alone would be
    (arXiv 2506.14123). So each place has just one stem that the model has seen in training.
    """
    vocabulary = tokenizer.vocabulary
    pieces = [vocabulary.bytes[token] for token in own]
    data = b"".join(pieces)
    if data.decode(errors="ignore").encode() != data:  # A truncation has cut a character in two.
        return {}
    borders = {at: count for count, at in enumerate(accumulate(map(len, pieces), initial=0))}
    stems: dict[Path, bytes] = {}
    others = 0
    # The shortest rests come first, since the most tokens begin with them.
    for at in reversed(range(max(len(data) - MOST_BYTES, 0), len(data))):
        if not vocabulary.goes_beyond(data[at:]):
            continue
        if at in borders:
            stems[tuple(own[: borders[at]])] = data[at:]
        elif others < MOST_STEMS and (stem := _encode(tokenizer, data[:at])):
            others += 1
            if _is_followed(tokenizer, stem[-1], data[at:]):
                stems[tuple(stem)] = data[at:]
    return stems


def _is_followed(tokenizer: Tokenizer, token: int, rest: bytes) -> bool:
    """Whether the tokenizer ever puts one that begins with `rest` after this token.

    It never puts "here" after " t", for example, since it would merge the two.
    """
    vocabulary, backend = tokenizer.vocabulary, tokenizer.backend
    beyond = vocabulary.beyond(rest)
    # White space is split by a rule that looks ahead, before any merge.
    if len(beyond) > _MOST_PAIRS or rest[:1].isspace():
        return True
    piece = backend.id_to_token(token) or ""
    return any(
        backend.model.tokenize(piece + (backend.id_to_token(other) or ""))[0].id == token
        for other in beyond.tolist()
    )


def _encode(tokenizer: Tokenizer, data: bytes) -> list[int] | None:
    """The tokens of a text that may end inside a character. None if they are not its bytes."""
    vocabulary, backend = tokenizer.vocabulary, tokenizer.backend
    ids = tokenizer.encode_inner(data.decode(errors="ignore"))
    if rest := data[sum(len(vocabulary.bytes[token]) for token in ids) :]:
        # Half a character, or a last space that the tokenizer strips, goes straight to its model.
        singles = [token for byte in rest for token in vocabulary.within(bytes([byte]))]
        pieces = "".join(backend.id_to_token(token) or "" for token in ids[-1:] + singles)
        ids[-1:] = [token.id for token in backend.model.tokenize(pieces)]
    return ids if b"".join(vocabulary.bytes[token] for token in ids) == data else None
