"""The logprobs of a choice, in the shapes of completions, of chat and of `prompt_logprobs`."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import orjson
from cachetools import LRUCache

from completiond.core.choices.events import Delta, Entry, PromptScores
from completiond.core.tokens.vocabulary import label_of
from completiond.service.jobs.completion import CompletionJob

Json = dict[str, Any]
_rendered = WeakKeyDictionary[PromptScores, orjson.Fragment]()
_BLOCK = 32
"""An echo is rendered so many tokens at a time, so that a shared prefix is rendered once."""
_blocks = LRUCache[object, dict[str, bytes]](
    16 * 2**20, lambda block: 1024 + 2 * sum(map(len, block.values()))
)
_blocks_lock = threading.Lock()
_WIDEST_KEPT = 64


class TopLogprobs(Enum):
    """What a position's `top_logprobs` has beside the likeliest tokens."""

    NOTHING_MORE = 0
    ACTUAL_LAST = 1
    ACTUAL_FIRST = 2
    """And it is there for `logprobs: 0` too."""


class Labels(Protocol):
    def __getitem__(self, token: int, /) -> str: ...


class _Numbers:
    def __getitem__(self, token: int) -> str:
        return f"token_id:{token}"


@dataclass
class _Healed:
    """Clients join labels to get the text, so these leave out what the prompt already has."""

    table: list[bytes]
    healed: int

    def __getitem__(self, token: int) -> str:
        return label_of(self.table[token][self.healed :])


def labels(job: CompletionJob, healed: int = 0) -> Labels:
    if job.plan.reply.return_tokens_as_token_ids:
        return _Numbers()
    return _Healed(job.vocabulary.bytes, healed) if healed else job.vocabulary.labels


def text_logprobs(job: CompletionJob, delta: Delta, top: TopLogprobs) -> Json:
    logprobs = _columns(job, delta.entries, top)
    if delta.prompt_scores and job.plan.lists_prompts:
        echo = delta.prompt_scores
        blocks = [_block(job, echo, start, top) for start in range(0, len(echo), _BLOCK)]
        blocks += [_serialised(logprobs)] if delta.entries else []
        for name in blocks[0]:
            logprobs[name] = orjson.Fragment(b"[%b]" % b",".join([each[name] for each in blocks]))
        logprobs["text_offset"] = [*echo.offsets, *logprobs["text_offset"]]
    return logprobs


def _block(
    job: CompletionJob, echo: PromptScores, start: int, top: TopLogprobs
) -> dict[str, bytes]:
    """It is found by its contents, so it is never stale."""
    reply, end = job.plan.reply, min(start + _BLOCK, len(echo))
    if end - start < _BLOCK or (reply.logprobs or 0) > _WIDEST_KEPT:
        return _serialised(_columns(job, echo.entries(start, end), top))
    shape = top, _has_top(job, top), reply.return_token_ids, reply.return_tokens_as_token_ids
    key = echo.identity(start, end), job.vocabulary, job.plan.namespace, shape
    with _blocks_lock:
        block = _blocks.get(key)
    if block is None:
        block = _serialised(_columns(job, echo.entries(start, end), top))
        with _blocks_lock:
            _blocks[key] = block
    return block


def _serialised(columns: Json) -> dict[str, bytes]:
    """Without brackets, and without the offsets, which depend on what comes before."""
    return {
        name: orjson.dumps(column)[1:-1]
        for name, column in columns.items()
        if column and name != "text_offset"
    }


def _has_top(job: CompletionJob, top: TopLogprobs) -> bool:
    asked = job.plan.reply.logprobs or job.plan.sampling.logprob_token_ids
    return bool(asked) or top is TopLogprobs.ACTUAL_FIRST


def _columns(job: CompletionJob, entries: Sequence[Entry], top: TopLogprobs) -> Json:
    tokens: list[str] = []
    logprobs: list[float | None] = []
    offsets: list[int] = []
    columns: Json = {
        "tokens": tokens,
        "token_logprobs": logprobs,
        "top_logprobs": None,
        "text_offset": offsets,
    }
    if has_top := _has_top(job, top):
        columns["top_logprobs"] = []
        if job.plan.reply.return_token_ids:
            columns["top_token_ids"] = []
    usual = labels(job)
    for entry in entries:
        token, offset, logprob, _, healed = entry
        names = labels(job, healed) if healed else usual
        tokens.append(names[token])
        logprobs.append(logprob)
        offsets.append(offset)
        if has_top:
            columns["top_logprobs"].append(_top(entry, names, top))
            if "top_token_ids" in columns:
                columns["top_token_ids"].append(_top_ids(entry, names))
    return columns


def _top(entry: Entry, names: Labels, kind: TopLogprobs) -> dict[str, float] | None:
    actual, _, own, alternatives, _ = entry
    if own is None:
        return None
    top = {names[actual]: own} if kind is TopLogprobs.ACTUAL_FIRST else {}
    for token, logprob in alternatives:  # A comprehension would add a call for each token.
        top[names[token]] = logprob
    if names[actual] in top or kind is not TopLogprobs.NOTHING_MORE:
        top[names[actual]] = own
    return top


def _top_ids(entry: Entry, names: Labels) -> dict[str, int] | None:
    if entry.logprob is None:
        return None
    return {names[token]: token for token, _ in entry.top} | {names[entry.id]: entry.id}


def chat_logprobs(job: CompletionJob, delta: Delta) -> Json:
    def token(number: int, logprob: float | None, healed: int) -> Json:
        label, data = labels(job, healed)[number], job.vocabulary.bytes[number][healed:]
        return {"token": label, "logprob": logprob, "bytes": list(data)}

    content = [
        token(number, logprob, healed) | {"top_logprobs": [token(*each, healed) for each in top]}
        for number, _, logprob, top, healed in delta.entries
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(job: CompletionJob, delta: Delta, start: int = 0) -> orjson.Fragment | None:
    """It is rendered once for all the choices of a prompt."""
    if (scores := delta.prompt_scores) is None:
        return None
    if scores not in _rendered:
        positions = b",null" * start + b"".join(_positions(job, scores, start))
        _rendered[scores] = orjson.Fragment(b"[null%b]" % positions)
    return _rendered[scores]


def _positions(job: CompletionJob, scores: PromptScores, start: int) -> Iterator[bytes]:
    """Each is serialised apart, since other threads cannot run during that."""
    names = job.vocabulary.labels
    for (actual, own, top, _), own_rank in scores.ranked(start):
        position = {str(actual): {"logprob": own, "rank": own_rank, "decoded_token": names[actual]}}
        for rank, (token, logprob) in enumerate(top, 1):
            position[str(token)] = {"logprob": logprob, "rank": rank, "decoded_token": names[token]}
        yield b"," + orjson.dumps(position)
