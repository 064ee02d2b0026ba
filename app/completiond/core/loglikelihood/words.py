"""Group tokens into words. A word takes the space before it and the punctuation after it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
"""Scripts that put no spaces between words, as Unicode's names of their letters begin."""
_OPENING = ("Ps", "Pi")
"""The categories of opening brackets and quotes."""
_BREAK = r"(?:[\u2013-\u2015…]|--|\.\.\.)"
"""Dashes and ellipses part words without a space. A hyphen joins them."""
_BEFORE_WORD = re.compile(rf"{_BREAK}\Z")
_WITH_WORD = re.compile(rf"{_BREAK}+\w")


def first_tokens(text: str, offsets: Sequence[int]) -> Iterator[int]:
    """The number of each word's first token. `offsets` are where the tokens start in the text.

    In a script with no spaces, each run of tokens that makes whole characters is a word.
    """
    yield 0
    has_text = has_letters = False
    for number, (previous, offset, end) in enumerate(
        zip(offsets, offsets[1:], [*offsets[2:], len(text)], strict=False), 1
    ):
        has_text = has_text or bool(text[previous:offset].strip())
        has_letters = has_letters or any(map(str.isalnum, text[previous:offset]))
        if previous < offset < len(text) and (
            (has_text and _is_border(*text[offset - 1 : offset + 1]))
            or (has_letters and _is_at_break(text, offset, end))
        ):
            has_text = has_letters = False
            yield number


def _is_at_break(text: str, offset: int, end: int) -> bool:
    """The token follows a dash or an ellipsis and opens a word, or holds both."""
    opens = text[offset].isalnum() or unicodedata.category(text[offset]) in _OPENING
    follows = opens and _BEFORE_WORD.search(text, max(offset - 3, 0), offset)
    return bool(follows or _WITH_WORD.match(text, offset, end))


def _is_border(before: str, after: str) -> bool:
    if before.isspace() or after.isspace():
        return True
    if unicodedata.category(before) in _OPENING:
        return False
    return (after.isalnum() or unicodedata.category(after) in _OPENING) and any(
        unicodedata.name(char, "").startswith((*_UNSPACED, "IDEOGRAPHIC"))
        for char in (before, after)
    )
