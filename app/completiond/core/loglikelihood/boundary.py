"""Where a context ends and its continuations begin, in tokens.

A context's last token may not be a token of the whole text: "He was un" ends in " un", but "He was
unhappy" has " unhappy". So each continuation is tokenized together with the context, and all are
scored from the first token at which any of them departs from the context's own tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from completiond.core.errors import invalid
from completiond.core.tokens.tokenizer import Decoded, Tokenizer, common_prefix, token_offsets

_TAIL = 64
"""Only the context's last tokens are tokenized again with each continuation: at first, so many."""
_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


@dataclass(frozen=True, slots=True)
class Continuation:
    ids: list[int]
    """The tokens to score."""
    text: str
    """Their text, the overlap included."""
    offsets: Sequence[int]
    """Where each of them starts in `text`, if the reply needs that."""
    unscored: int = 0
    """How many bytes at the start of `text` belong to a start token, which has no score."""


@dataclass(frozen=True, slots=True)
class Split:
    context: list[int]
    """The tokens before the first that is scored. There is at least one."""
    context_chars: int
    """The characters of the context that are not scored, if the reply needs offsets."""
    overlap: str
    continuations: list[Continuation]


def split_text(
    tokenizer: Tokenizer,
    context: str,
    texts: Sequence[str],
    *,
    adds_bos: bool,
    with_offsets: bool,
    max_chars: int,
    checkpoint: Callable[[], None],
) -> Split:
    own = tokenizer.encode(context)
    ids, starts = own.ids, [*token_offsets(own), len(context)]
    size = _TAIL
    while True:
        begin = starts[len(ids) - size] if size < len(ids) else 0
        tail = context[begin:]
        if (chars := sum(len(tail) + len(text) for text in texts)) > max_chars:
            raise invalid(
                "continuations",
                f"is limited to {max_chars} characters for one context, each counted with the end "
                f"of that context, which it must be tokenized with; got {chars}.",
            )
        tail_ids = tokenizer.encode(tail).ids if begin else ids
        joints = []
        for text in texts:
            checkpoint()
            encoding = tokenizer.encode(tail + text)
            joints.append((encoding.ids, token_offsets(encoding) if with_offsets else []))
        shared = min(common_prefix(tail_ids, joint) for joint, _ in joints)
        undone = len(tail_ids) - shared
        # A tail will do if it ends as the context does, and no continuation reaches far into it.
        if not begin or (tail_ids[-size // 2 :] == ids[-size // 2 :] and undone < size // 4):
            break
        size *= 4
    kept = ids[: len(ids) - undone]
    cut = starts[len(kept)] if kept else 0
    continuations = [
        Continuation(
            joint[shared:],
            context[cut:] + text,
            [max(begin + offset - cut, 0) for offset in offsets[shared:]],
        )
        for text, (joint, offsets) in zip(texts, joints, strict=True)
    ]
    if not kept:
        return _new_document(tokenizer, context, continuations)
    bos = tokenizer.missing_bos(kept) if adds_bos else []
    return Split(bos + kept, cut, context[cut:], continuations)


def split_ids(
    tokenizer: Tokenizer,
    contexts: Sequence[list[int]],
    given: Sequence[list[int]],
    *,
    with_offsets: bool,
    checkpoint: Callable[[], None],
) -> Iterator[Split]:
    """Ids are scored as they are."""

    @cache
    def continuations(unfinished: bytes | None) -> list[Continuation]:
        """Their text depends only on whether a context comes first, and ends inside a character."""
        before, found = None if unfinished is None else Decoded("", [], unfinished), []
        for ids in given:
            checkpoint()
            decoded = tokenizer.decode(ids, with_offsets=with_offsets, after=before)
            found.append(Continuation(ids, decoded.flushed, decoded.offsets))
        return found

    for context in contexts:
        checkpoint()
        if context:
            before = tokenizer.decode(context if with_offsets else context[-_LONGEST_CHARACTER:])
            chars = len(before.text) if with_offsets else 0
            yield Split(context, chars, "", continuations(before.unfinished))
        else:
            yield _new_document(tokenizer, "", continuations(None))


def _new_document(tokenizer: Tokenizer, overlap: str, given: list[Continuation]) -> Split:
    """A continuation that brings its own start token is scored from the token after it."""
    if not (start := tokenizer.document_start):
        raise invalid("context", "is too short, and this model has no token to start from.")
    spelt = b"".join(tokenizer.vocabulary.bytes[token] for token in start)
    continuations, skip = [], len(start)
    for each in given:
        # Where an EOS does duty as the start token, one that stands alone asks for an empty text.
        if each.ids[:skip] == start and (tokenizer.bos or each.ids[skip:]):
            unscored = len(spelt) if each.text.encode().startswith(spelt) else 0
            each = Continuation(each.ids[skip:], each.text, each.offsets[skip:], unscored)
        continuations.append(each)
    return Split(start, 0, overlap, continuations)
