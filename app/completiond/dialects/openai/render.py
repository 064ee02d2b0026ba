"""A job's deltas as OpenAI's JSON. One function renders both a chunk's choice and a whole one."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import orjson

from completiond.core.errors import CompletionError
from completiond.core.events import Delta, fold
from completiond.dialects.openai.logprobs import prompt_logprobs, text_logprobs
from completiond.service.completion import CompletionJob
from completiond.service.job import Job
from completiond.service.loglikelihood import LoglikelihoodJob

Json = dict[str, Any]
T = TypeVar("T")
_LARGE_CHUNK = 2**14
"""A chunk of this many bytes is sent before the next is made, since a batch may hold a thousand."""
_WORTH_A_THREAD = 10_000
"""Tokens and alternatives in one choice. So many take about 10 ms to render."""
_VLLM_CHOICE = dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs", "routed_experts"))
_VLLM_REPLY = dict.fromkeys(("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics"))


def error_body(error: CompletionError) -> Json:
    problem = {"message": error.message, "type": error.type, "param": error.param}
    return {"error": problem | {"code": error.code}}


def usage(job: Job[Any], completion_tokens: int) -> Json:
    counts: Json = {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": job.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }
    if isinstance(job, CompletionJob) and job.plan.reply.vllm_replies:
        counts |= {"prompt_tokens_details": None, "completion_tokens_details": None}
    return counts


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
    if reply.vllm_replies:
        choice |= _VLLM_CHOICE
        if reply.repetition_detection and delta.stop_reason == "repetition_detected":
            choice["finish_reason"] = "repetition"
    if reply.return_token_ids:
        choice["token_ids"] = delta.token_ids
        choice["prompt_token_ids"] = delta.prompt_ids
        if reply.logprobs is not None:
            choice["sampled_logprobs"] = delta.sampled_logprobs
    return choice


def text_choice(job: CompletionJob, delta: Delta, *, with_actual: bool = True) -> Json:
    choice = {"text": delta.text, **bare_choice(job, delta)}
    if job.plan.reply.logprobs is not None:
        choice["logprobs"] = text_logprobs(job, delta, with_actual=with_actual)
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
    listed = len(delta.entries) * (1 + (reply.logprobs or 0))
    listed += len(delta.prompt_scores or ()) * (1 + (reply.prompt_logprobs or 0))
    return await asyncio.to_thread(render) if listed > _WORTH_A_THREAD else render()


def _finishing_apart(batch: list[Delta]) -> Iterator[Delta]:
    for delta in batch:
        if delta.finish_reason and (delta.text or delta.entries or delta.prompt_ids is not None):
            yield delta._replace(finish_reason=None, stop_reason=None)
            yield Delta(delta.choice, delta.seed, "")._replace(
                finish_reason=delta.finish_reason, stop_reason=delta.stop_reason
            )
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
    top_level: Callable[[CompletionJob, Delta], Json] = lambda job, delta: {}
    """Further fields of the reply, from the first piece of a choice."""

    async def whole(self, job: CompletionJob) -> bytes:
        # Each choice is serialised as it finishes, so a large reply is never all Python objects.
        done, body = {}, head(job, self.id_prefix, self.object)
        async for choice in job.choices():
            done[choice.choice] = await _off_loop(job, choice, partial(self._dumps, job, choice))
            if not choice.choice:
                body |= await _off_loop(job, choice, partial(self.top_level, job, choice))
        body |= _VLLM_REPLY if job.plan.reply.vllm_replies else {}
        body |= {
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
        waiting: dict[int, list[Delta]] = {}
        async for batch in job.batches():
            if (interval := job.plan.reply.stream_interval) > 1:
                batch = _in_intervals(batch, waiting, interval)
            rendered = []
            for delta in _finishing_apart(batch) if self.finishes_apart else batch:
                if delta.prompt_ids is None:
                    choice: object = self.choice(job, delta)
                else:
                    choice = orjson.Fragment(
                        await _off_loop(job, delta, partial(self._dumps, job, delta))
                    )
                    first |= await _off_loop(job, delta, partial(self.top_level, job, delta))
                chunk = {**common, "choices": [choice], **first}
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

    def _dumps(self, job: CompletionJob, delta: Delta) -> bytes:
        return orjson.dumps(self.choice(job, delta))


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
