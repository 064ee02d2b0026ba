"""Scale LLM Engine's sync and stream routes."""

from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from functools import partial

import orjson
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from completiond.core.choices.events import Delta
from completiond.core.errors import CompletionError, invalid
from completiond.core.request.fields import Fields, Text
from completiond.core.request.options import DialectOptions
from completiond.dialects.call import Admitted, Call
from completiond.dialects.dialect import LOGPROB_FIELDS, Dialect, Naming, documented
from completiond.dialects.openai.rendering.logprobs import labels
from completiond.dialects.openai.rendering.render import Json, versions_if_changed, warnings
from completiond.dialects.openai.rendering.replies import Warned, WeightVersions
from completiond.dialects.responses import EventStream, JsonReply
from completiond.service.jobs.completion import CompletionJob
from completiond.service.jobs.job import aborted

router = APIRouter(prefix="/v1/llm", tags=["LLM Engine"])
_NAMING = Naming(
    {"max_new_tokens": "max_tokens", "stop_sequences": "stop", "model_endpoint_name": "model"},
    refused=("n", "echo", "stream_options", "stream_interval", *LOGPROB_FIELDS),
)


class LlmEngineRequest(Fields):
    prompt: Text
    return_token_log_probs: bool = False


class TokenOutput(BaseModel):
    token: str = Field(description="Its label.")
    log_prob: float = Field(description="Its logprob.")


class Output(BaseModel):
    text: str = Field(description="What follows the prompt.")
    num_prompt_tokens: int = Field(description="The prompt's tokens.")
    num_completion_tokens: int = Field(description="All tokens that were sampled.")
    tokens: list[TokenOutput] | None = Field(description="With `return_token_log_probs`.")
    seed: int | None = Field(description="Send it back to get this output again.")
    weight_versions: WeightVersions = None


class SyncReply(Warned):
    request_id: str = Field(description="Unique to this reply.")
    output: Output = Field(description="The one choice.")


class LlmEngineError(BaseModel):
    detail: str = Field(description="The cause.")


async def _submit(call: Call, model: str | None, *, stream: bool) -> CompletionJob:
    own = LlmEngineRequest.parse(await call.body())
    given = {"model_endpoint_name": model} | (own.model_extra or {})
    if given.get("stream", stream) != stream:
        raise invalid("stream", "contradicts the route.")
    fields, spelling = _NAMING.translate(given)
    logprobs = 0 if own.return_token_log_probs else None
    fields |= {"prompt": own.prompt, "logprobs": logprobs, "stream": stream}
    return await call.complete(fields, DialectOptions(spelling))


def _output(job: CompletionJob, delta: Delta, sampled: int) -> Json:
    if delta.finish_reason == "abort":  # This shape has no field that would show it.
        raise aborted()
    return {
        "text": delta.text,
        "num_prompt_tokens": job.prompt_tokens,
        "num_completion_tokens": sampled,
        "seed": delta.seed,
    } | versions_if_changed(job, delta)


def _tokens(job: CompletionJob, delta: Delta) -> list[Json]:
    return [{"token": labels(job, e.healed)[e.id], "log_prob": e.logprob} for e in delta.entries]


async def _whole(job: CompletionJob) -> bytes:
    (choice,) = [choice async for choice in job.choices()]
    tokens = None if job.plan.reply.logprobs is None else _tokens(job, choice)
    output = _output(job, choice, len(choice.token_ids)) | {"tokens": tokens}
    return orjson.dumps({"request_id": job.id, "output": output} | warnings(job))


async def _chunks(job: CompletionJob) -> AsyncGenerator[list[bytes]]:
    first, sampled = warnings(job), 0
    async for batch in job.batches():
        chunks = []
        for delta in batch:
            sampled += len(delta.token_ids)
            output = _output(job, delta, sampled) | {
                "finished": delta.finish_reason is not None,
                "token": next(iter(_tokens(job, delta)), None),
            }
            chunks.append(orjson.dumps({"request_id": job.id, "output": output} | first))
            first = {}
        yield chunks


def _late_failure(job: CompletionJob, error: CompletionError) -> Json:
    content = {"error": error.message, "timestamp": datetime.now(UTC).isoformat()}
    return {"request_id": job.id, "error": {"status_code": error.status, "content": content}}


_SCHEMA = _NAMING.schema(LlmEngineRequest)
_EXAMPLES = {"greedy": {"prompt": "Why is the sky blue?", "max_new_tokens": 16, "temperature": 0}}
_EVENTS = "One output an event. Exactly one is `finished`."


@router.post("/completions-sync", **documented(_SCHEMA, _EXAMPLES, SyncReply, LlmEngineError))
async def complete_sync(call: Admitted, model_endpoint_name: str | None = None) -> Response:
    job = await _submit(call, model_endpoint_name, stream=False)
    return JsonReply(await call.wait(_whole(job)), job.plan.ignored)


@router.post("/completions-stream", **documented(_SCHEMA, _EXAMPLES, None, LlmEngineError, _EVENTS))
async def complete_stream(call: Admitted, model_endpoint_name: str | None = None) -> Response:
    job = await _submit(call, model_endpoint_name, stream=True)
    return EventStream(_chunks(job), partial(_late_failure, job), job.plan.ignored)


DIALECT = Dialect("llm_engine", router, "/v1/llm/", lambda error: {"detail": error.message})
