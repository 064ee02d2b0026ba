"""A job's deltas as OpenAI's JSON. One function renders both a chunk's choice and a whole one."""

from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from completiond.core.errors import CompletionError
from completiond.core.events import Delta, Entry
from completiond.service.completion import CompletionJob
from completiond.service.job import Job
from completiond.service.loglikelihood import LoglikelihoodJob

Json = dict[str, Any]
_LARGE_CHUNK = 2**14
"""A chunk of this many bytes is sent before the next is made, since a batch may hold a thousand."""


def error_body(error: CompletionError) -> Json:
    problem = {"message": error.message, "type": error.type, "param": error.param}
    return {"error": problem | {"code": error.code}}


def usage(job: Job[Any], completion_tokens: int) -> Json:
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": job.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


def bare_choice(job: CompletionJob, delta: Delta) -> Json:
    """What the choices of completions and of chat have in common."""
    choice: Json = {
        "index": delta.choice,
        "logprobs": None,
        "finish_reason": delta.finish_reason,
        "stop_reason": delta.stop_reason,
        "seed": delta.seed,
    }
    if job.plan.reply.return_token_ids:
        choice["token_ids"] = delta.token_ids
        choice["prompt_token_ids"] = delta.prompt_ids
    return choice


def text_choice(job: CompletionJob, delta: Delta, *, with_actual: bool = True) -> Json:
    choice = {"text": delta.text, **bare_choice(job, delta)}
    reply = job.plan.reply
    if reply.logprobs is not None:
        labels, entries = job.vocabulary.labels, list(delta.entries)
        logprobs: Json = {
            "tokens": [labels[entry.id] for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": None,
            "text_offset": [entry.offset for entry in entries],
        }
        if reply.logprobs:
            logprobs["top_logprobs"] = [_top(entry, labels, with_actual) for entry in entries]
            if reply.return_token_ids:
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


def _finishing_apart(batch: list[Delta]) -> Iterator[Delta]:
    for delta in batch:
        if delta.finish_reason and (delta.text or delta.entries or delta.prompt_ids is not None):
            yield delta._replace(finish_reason=None, stop_reason=None)
            yield delta._replace(text="", entries=(), token_ids=(), prompt_ids=None)
        else:
            yield delta


@dataclass(frozen=True)
class ReplyFormat:
    """One variant of OpenAI's reply."""

    choice: Callable[[CompletionJob, Delta], Json] = text_choice
    usage: Callable[[CompletionJob, int], Json] = usage
    id_prefix: str = "cmpl"
    object: str = "text_completion"
    chunk_object: str = "text_completion"
    finishes_apart: bool = False
    """Whether `finish_reason` has a chunk of its own, for clients that stop reading at it."""

    async def whole(self, job: CompletionJob) -> bytes:
        # Each choice is serialised as it finishes, so a large reply is never all Python objects.
        done = {d.choice: orjson.dumps(self.choice(job, d)) async for d in job.choices()}
        body = head(job, self.id_prefix, self.object) | {
            "choices": [orjson.Fragment(done[index]) for index in sorted(done)],
            "usage": self.usage(job, job.completion_tokens),
        }
        return orjson.dumps(body | warnings(job))

    async def chunks(self, job: CompletionJob) -> AsyncGenerator[list[bytes]]:
        options = job.plan.reply.stream_options
        common = head(job, self.id_prefix, self.chunk_object)
        if options.include_usage:
            common["usage"] = None
        first, sampled = warnings(job), 0
        async for batch in job.batches():
            rendered = []
            for delta in _finishing_apart(batch) if self.finishes_apart else batch:
                chunk = {**common, "choices": [self.choice(job, delta)], **first}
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
            yield [orjson.dumps(common | totals)]


def head(job: Job[Any], id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{job.id}",
        "object": kind,
        "created": job.created,
        "model": job.model_name,
        "system_fingerprint": job.fingerprint,
    }


def warnings(job: CompletionJob | LoglikelihoodJob) -> Json:
    return {"warnings": job.plan.warnings} if job.plan.warnings else {}
