"""Group tokens into words. A word takes the space before it and the punctuation after it."""

import unicodedata
from collections.abc import Iterator, Sequence

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
"""Scripts that put no spaces between words, as Unicode's names of their letters begin."""
_OPENING = ("Ps", "Pi")
"""The categories of opening brackets and quotes."""


def first_tokens(text: str, offsets: Sequence[int]) -> Iterator[int]:
    """The number of each word's first token. `offsets` are where the tokens start in the text.

    In a script with no spaces, each run of tokens that makes whole characters is a word.
    """
    yield 0
    has_letters = False
    for number in range(1, len(offsets)):
        previous, offset = offsets[number - 1], offsets[number]
        has_letters = has_letters or bool(text[previous:offset].strip())
        if (
            has_letters
            and previous < offset < len(text)
            and _is_border(*text[offset - 1 : offset + 1])
        ):
            has_letters = False
            yield number


def _is_border(before: str, after: str) -> bool:
    if before.isspace() or after.isspace():
        return True
    if unicodedata.category(before) in _OPENING:
        return False
    return (after.isalnum() or unicodedata.category(after) in _OPENING) and any(
        unicodedata.name(char, "").startswith((*_UNSPACED, "IDEOGRAPHIC"))
        for char in (before, after)
    )
