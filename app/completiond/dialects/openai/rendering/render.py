"""A job's deltas as OpenAI's JSON. One function renders both a chunk's choice and a whole one."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import orjson

from completiond.core.choices.events import Delta, fold
from completiond.core.errors import CompletionError
from completiond.dialects.openai.rendering.logprobs import (
    TopLogprobs,
    prompt_logprobs,
    text_logprobs,
)
from completiond.service.jobs.completion import CompletionJob
from completiond.service.jobs.job import Job
from completiond.service.jobs.loglikelihood import LoglikelihoodJob

Json = dict[str, Any]
T = TypeVar("T")
_LARGE_CHUNK = 2**14
"""A chunk of this many bytes is sent before the next is made, since a batch may hold a thousand."""
_ANY_TEXT = secrets.token_hex()
"""Stands for a chunk's text while the rest of it is rendered. No client can guess it."""
_WORTH_A_THREAD = 10_000
"""Tokens and alternatives in one choice. So many take about 10 ms to render."""


def error_body(error: CompletionError) -> Json:
    problem = {"message": error.message, "type": error.type, "param": error.param}
    return {"error": problem | {"code": error.code}}


def head(job: Job[Any], id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{job.id}",
        "object": kind,
        "created": job.created,
        "model": job.model_name,
        "system_fingerprint": job.fingerprint,
    }


def usage(job: Job[Any], completion_tokens: int) -> Json:
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": job.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


def bare_choice(job: CompletionJob, delta: Delta) -> Json:
    """What the choices of completions and of chat have in common."""
    reply = job.plan.reply
    choice: Json = {
        "index": delta.choice,
        "logprobs": None,
        "finish_reason": delta.finish_reason,
        "stop_reason": delta.stop_reason,
        "seed": delta.seed,
    }
    if reply.return_weight_versions:
        choice["weight_versions"] = weight_versions(delta)
    elif job.spans_update:
        choice |= versions_if_changed(job, delta)
    if reply.return_token_ids:
        choice["token_ids"] = delta.token_ids
        choice["prompt_token_ids"] = delta.prompt_ids
        if reply.logprobs is not None:
            choice["sampled_logprobs"] = delta.sampled_logprobs
    return choice


def weight_versions(delta: Delta) -> list[Json] | None:
    return [span._asdict() for span in delta.weight_versions] if delta.finish_reason else None


def versions_if_changed(job: CompletionJob, delta: Delta) -> Json:
    """A reply that spans an update of the weights says so unasked."""
    changed = job.spans_update and delta.finish_reason
    return {"weight_versions": weight_versions(delta)} if changed else {}


def text_choice(
    job: CompletionJob, delta: Delta, top: TopLogprobs = TopLogprobs.ACTUAL_LAST
) -> Json:
    choice = {"text": delta.text, **bare_choice(job, delta)}
    if job.plan.reply.logprobs is not None:
        choice["logprobs"] = text_logprobs(job, delta, top)
    if job.plan.reply.prompt_logprobs is not None:
        choice["prompt_logprobs"] = prompt_logprobs(job, delta)
    return choice


def _in_intervals(batch: list[Delta], waiting: dict[int, list[Delta]], size: int) -> list[Delta]:
    """Fold `size` pieces of a choice into one. Its first and last are sent at once."""
    ready = []
    for delta in batch:
        (pieces := waiting.setdefault(delta.choice, [])).append(delta)
        if len(pieces) == size or delta.finish_reason or delta.prompt_ids is not None:
            ready.append(fold(waiting.pop(delta.choice)))
    return ready


async def _off_loop(job: CompletionJob, delta: Delta, render: Callable[[], T]) -> T:
    """A long choice with its alternatives could hold up the server for seconds."""
    reply = job.plan.reply
    listed = delta.listed * (1 + (reply.logprobs or 0) + (reply.prompt_logprobs or 0))
    return await asyncio.to_thread(render) if listed > _WORTH_A_THREAD else render()


def _finishing_apart(batch: list[Delta]) -> Iterator[Delta]:
    for delta in batch:
        if delta.finish_reason and (delta.text or delta.entries or delta.prompt_ids is not None):
            yield delta._replace(finish_reason=None, stop_reason=None)
            yield Delta(delta.choice, delta.seed, "")._replace(
                finish_reason=delta.finish_reason,
                stop_reason=delta.stop_reason,
                weight_versions=delta.weight_versions,
            )
        else:
            yield delta


@dataclass(frozen=True)
class ReplyFormat:
    """One variant of OpenAI's reply."""

    choice: Callable[[CompletionJob, Delta], Json] = text_choice
    usage: Callable[[CompletionJob, int], Json] = usage
    head: Callable[[CompletionJob, str, str], Json] = head
    id_prefix: str = "cmpl"
    object: str = "text_completion"
    chunk_object: str = "text_completion"
    finishes_apart: bool = False
    """Whether `finish_reason` has a chunk of its own, for clients that stop reading at it."""
    running_usage_alone: bool = True
    """Whether `continuous_usage_stats` acts without `include_usage`."""
    top_level: Callable[[CompletionJob, Delta], Json] = lambda job, delta: {}
    """Further fields of the reply, from the first piece of a choice."""

    async def whole(self, job: CompletionJob) -> bytes:
        # Each choice is serialised as it finishes, so a large reply is never all Python objects.
        done, body = {}, self.head(job, self.id_prefix, self.object)
        async for choice in job.choices():
            done[choice.choice] = await _off_loop(job, choice, partial(self._dumps, job, choice))
            if not choice.choice:
                body |= await _off_loop(job, choice, partial(self.top_level, job, choice))
        body |= {
            "choices": [orjson.Fragment(done[index]) for index in sorted(done)],
            "usage": self.usage(job, job.completion_tokens),
        }
        return orjson.dumps(body | warnings(job))

    async def chunks(self, job: CompletionJob) -> AsyncGenerator[list[bytes]]:
        reply = job.plan.reply
        options = reply.stream_options
        common = self.head(job, self.id_prefix, self.chunk_object)
        if options.include_usage:
            common["usage"] = None
        first, sampled = warnings(job), 0
        waiting: dict[int, list[Delta]] = {}
        only_text = reply.logprobs is None and not reply.return_token_ids
        has_totals = options.include_usage or self.running_usage_alone
        has_totals = has_totals and options.continuous_usage_stats
        only_text = only_text and not has_totals
        around_text: dict[int, list[bytes]] = {}
        async for batch in job.batches():
            if reply.stream_interval > 1:
                batch = _in_intervals(batch, waiting, reply.stream_interval)
            rendered = []
            for delta in _finishing_apart(batch) if self.finishes_apart else batch:
                if delta.prompt_ids is not None:
                    dumps = partial(self._dumps, job, delta)
                    choice: object = orjson.Fragment(await _off_loop(job, delta, dumps))
                    first |= await _off_loop(job, delta, partial(self.top_level, job, delta))
                elif only_text and not delta.finish_reason:
                    if delta.choice not in around_text:
                        around_text[delta.choice] = self._around_text(job, common, delta)
                    rendered.append(orjson.dumps(delta.text).join(around_text[delta.choice]))
                    continue
                else:
                    choice = self.choice(job, delta)
                chunk = {**common, "choices": [choice], **first}
                if has_totals:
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

    def _around_text(self, job: CompletionJob, common: Json, delta: Delta) -> list[bytes]:
        """The bytes that a choice's chunks share, between its first and its last."""
        choice = self.choice(job, delta._replace(text=_ANY_TEXT))
        return orjson.dumps({**common, "choices": [choice]}).split(orjson.dumps(_ANY_TEXT))

    def _dumps(self, job: CompletionJob, delta: Delta) -> bytes:
        return orjson.dumps(self.choice(job, delta))


def warnings(job: CompletionJob | LoglikelihoodJob) -> Json:
    return {"warnings": job.plan.warnings} if job.plan.warnings else {}
