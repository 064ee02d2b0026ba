"""A job's deltas as OpenAI's JSON. One function renders both a chunk's choice and a whole one."""

import math
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from completiond.core.errors import CompletionError, invalid
from completiond.core.events import Delta, Entry
from completiond.service.job import Job

Json = dict[str, Any]
_LARGE_CHUNK = 2**14
"""A chunk of this many bytes is sent before the next is made, since a batch may hold a thousand."""


def error_body(error: CompletionError) -> Json:
    problem = {"message": error.message, "type": error.type, "param": error.param}
    return {"error": problem | {"code": error.code}}


def usage(job: Job, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": job.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


def bare_choice(job: Job, delta: Delta) -> Json:
    """What the choices of completions and of chat have in common."""
    choice: Json = {
        "index": delta.choice,
        "logprobs": None,
        "finish_reason": delta.finish_reason,
        "stop_reason": delta.stop_reason,
        "seed": delta.seed,
    }
    if job.plan.request.return_token_ids:
        choice["token_ids"] = delta.token_ids
        choice["prompt_token_ids"] = delta.prompt_ids
    return choice


def text_choice(job: Job, delta: Delta, *, with_actual: bool = True) -> Json:
    choice = {"text": delta.text, **bare_choice(job, delta)}
    request = job.plan.request
    if request.logprobs is not None:
        labels, entries = job.backend.vocabulary.labels, list(delta.entries)
        logprobs: Json = {
            "tokens": [labels[entry.id] for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": None,
            "text_offset": [entry.offset for entry in entries],
        }
        if request.logprobs:
            logprobs["top_logprobs"] = [_top(entry, labels, with_actual) for entry in entries]
            if request.return_token_ids:
                logprobs["top_token_ids"] = [_top_ids(entry, labels) for entry in entries]
        choice["logprobs"] = logprobs
    return choice


def _top(entry: Entry, labels: list[str], with_actual: bool) -> dict[str, float] | None:
    actual, _, own, alternatives = entry
    if own is None:
        return None
    top = {}
    for token, logprob in alternatives:  # A comprehension would add a call for each token.
        top[labels[token]] = logprob
    if with_actual or labels[actual] in top:
        top[labels[actual]] = own
    return top


def _top_ids(entry: Entry, labels: list[str]) -> dict[str, int] | None:
    if entry.logprob is None:
        return None
    return {labels[token]: token for token, _ in entry.top} | {labels[entry.id]: entry.id}


async def whole_choices(job: Job, max_bytes: float) -> AsyncGenerator[Delta]:
    """A job's choices for an unstreamed reply. Validation cannot know how long they will be."""
    size = 0
    async for choice in job.choices():
        size += len(choice.text.encode())
        if size > max_bytes:
            raise invalid(
                "prompt",
                f"gave more than the {max_bytes:.0f} bytes of text that one reply may hold. "
                "Ask for fewer or shorter choices.",
            )
        yield choice


def _finishing_apart(batch: list[Delta]) -> Iterator[Delta]:
    for delta in batch:
        if delta.finish_reason and (delta.text or delta.entries or delta.prompt_ids is not None):
            yield delta._replace(finish_reason=None, stop_reason=None)
            yield delta._replace(text="", entries=(), token_ids=(), prompt_ids=None)
        else:
            yield delta


@dataclass(frozen=True)
class Shape:
    """One variant of OpenAI's reply."""

    choice: Callable[[Job, Delta], Json] = text_choice
    usage: Callable[[Job, int], Json] = usage
    id_prefix: str = "cmpl"
    object: str = "text_completion"
    chunk_object: str = "text_completion"
    finishes_apart: bool = False
    """Whether `finish_reason` has a chunk of its own, for clients that stop reading at it."""

    async def whole(self, job: Job, max_bytes: float = math.inf) -> bytes:
        # Each choice is serialised as it finishes, so a large reply is never all Python objects.
        choices = whole_choices(job, max_bytes)
        done = {d.choice: orjson.dumps(self.choice(job, d)) async for d in choices}
        body = self._head(job, self.object) | {
            "choices": [orjson.Fragment(done[index]) for index in sorted(done)],
            "usage": self.usage(job, job.completion_tokens),
        }
        return orjson.dumps(body | warnings(job))

    async def chunks(self, job: Job) -> AsyncGenerator[list[bytes]]:
        options = job.plan.request.stream_options
        head = self._head(job, self.chunk_object)
        if options.include_usage:
            head["usage"] = None
        first, sampled = warnings(job), 0
        async for batch in job.batches():
            rendered = []
            for delta in _finishing_apart(batch) if self.finishes_apart else batch:
                chunk = {**head, "choices": [self.choice(job, delta)], **first}
                if options.continuous_usage_stats:
                    sampled += len(delta.token_ids)
                    chunk["usage"] = self.usage(job, sampled)
                rendered.append(data := orjson.dumps(chunk))
                first = {}
                if len(data) > _LARGE_CHUNK:
                    yield rendered
                    rendered = []
            if rendered:
                yield rendered
        if options.include_usage:
            totals = {"choices": [], "usage": self.usage(job, job.completion_tokens)}
            yield [orjson.dumps(head | totals)]

    def _head(self, job: Job, kind: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{job.id}",
            "object": kind,
            "created": job.created,
            "model": job.backend.name,
            "system_fingerprint": job.backend.fingerprint,
        }


def warnings(job: Job) -> Json:
    return {"warnings": job.plan.warnings} if job.plan.warnings else {}
