"""The logprobs of a choice, in the shapes of completions, of chat and of `prompt_logprobs`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import orjson

from completiond.core.events import Delta, Entry, PromptScores
from completiond.core.vocabulary import label_of
from completiond.service.completion import CompletionJob

Json = dict[str, Any]
_rendered = WeakKeyDictionary[PromptScores, orjson.Fragment]()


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


def text_logprobs(job: CompletionJob, delta: Delta, *, with_actual: bool) -> Json:
    reply, usual = job.plan.reply, labels(job)
    entries = [(e, labels(job, e.healed) if e.healed else usual) for e in delta.entries]
    logprobs: Json = {
        "tokens": [names[entry.id] for entry, names in entries],
        "token_logprobs": [entry.logprob for entry, _ in entries],
        "top_logprobs": None,
        "text_offset": [entry.offset for entry, _ in entries],
    }
    if reply.logprobs or reply.vllm_replies or job.plan.sampling.logprob_token_ids:
        first = reply.vllm_replies
        logprobs["top_logprobs"] = [_top(e, names, with_actual, first) for e, names in entries]
        if reply.return_token_ids:
            logprobs["top_token_ids"] = [_top_ids(entry, names) for entry, names in entries]
    return logprobs


def _top(entry: Entry, names: Labels, with_actual: bool, first: bool) -> dict[str, float] | None:
    actual, _, own, alternatives, _ = entry
    if own is None:
        return None
    top = {names[actual]: own} if first else {}
    for token, logprob in alternatives:  # A comprehension would add a call for each token.
        top[names[token]] = logprob
    if with_actual or names[actual] in top:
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


def prompt_logprobs(job: CompletionJob, delta: Delta) -> orjson.Fragment | None:
    """It is rendered once for all the choices of a prompt."""
    if (scores := delta.prompt_scores) is None:
        return None
    if scores not in _rendered:
        _rendered[scores] = orjson.Fragment(b"[null%b]" % b"".join(_positions(job, scores)))
    return _rendered[scores]


def _positions(job: CompletionJob, scores: PromptScores) -> Iterator[bytes]:
    """Each is serialised apart, since other threads cannot run during that."""
    names = job.vocabulary.labels
    for (actual, own, top, _), own_rank in scores.ranked():
        position = {str(actual): {"logprob": own, "rank": own_rank, "decoded_token": names[actual]}}
        for rank, (token, logprob) in enumerate(top, 1):
            position[str(token)] = {"logprob": logprob, "rank": rank, "decoded_token": names[token]}
        yield b"," + orjson.dumps(position)
