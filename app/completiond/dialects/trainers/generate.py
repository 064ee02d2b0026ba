"""POST /inference/v1/generate: tokens in, tokens out."""

import base64
import io
import secrets
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from fastapi import APIRouter, Response
from pydantic import Field, StrictInt

from completiond.core.choices.events import Delta, Entry
from completiond.core.errors import invalid
from completiond.core.request.completion import TRUNCATIONS, TokenIds
from completiond.core.request.fields import Fields, Text
from completiond.core.request.options import DialectOptions, NamedIds
from completiond.core.request.spellings import rename
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.completions import EVENTS, respond
from completiond.dialects.openai.rendering.logprobs import prompt_logprobs
from completiond.dialects.openai.rendering.render import Json, ReplyFormat, head, weight_versions
from completiond.dialects.openai.rendering.replies import ErrorReply
from completiond.service.jobs.completion import CompletionJob

router = APIRouter()
_NO_EFFECT = ("detokenize", "flat_logprobs", "skip_clone", "output_kind")
"""These shape the objects that vLLM builds, and not its reply."""
_NOT_SAMPLING = (
    *("prompt", "suffix", "echo", "best_of", "token_healing", "stream", "model", "cache_salt"),
    *("stream_options", "request_id"),
)
_NOT_TEXT = ("features", "content_parts")
_NOT_SUPPORTED = ("kv_transfer_params", "ec_transfer_params")


class SamplingParams(Fields):
    """And any sampling field of /v1/completions."""

    prompt_logprob_start: int = Field(0, ge=0, description="Prompt tokens to leave unscored.")
    prompt_logprob_token_ids: (
        Annotated[list[Annotated[list[StrictInt], Field(fail_fast=True)]], Field(fail_fast=True)]
        | None
    ) = Field(None, description="For each later prompt token, ids to score in its place.")
    skip_reading_prefix_cache: bool = Field(False, description="Compute the whole prompt anew.")


class GenerateRequest(Fields):
    token_ids: TokenIds = Field(min_length=1, description="The prompt. Nothing is added to it.")
    sampling_params: SamplingParams
    model: Text | None = None
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    cache_salt: Text | None = None
    request_id: Text | None = None
    return_token_ids: bool = Field(False, description="Repeat the prompt in the reply.")
    output_mode: Literal["tokens", "text"] = Field("tokens", description="`text` adds the text.")
    priority: Literal[0] = 0


def translate(body: Mapping[str, Any]) -> tuple[Json, DialectOptions, ReplyFormat]:
    for name in _NOT_TEXT:
        if body.get(name):
            raise invalid(name, "is not supported: this server is text only.")
    for name in _NOT_SUPPORTED:
        if body.get(name):
            raise invalid(name, "is not supported: this server hands no cache to another.")
    refused = _NOT_TEXT + _NOT_SUPPORTED
    request = GenerateRequest.parse({n: v for n, v in body.items() if n not in refused})
    params = request.sampling_params
    fields = {n: v for n, v in (params.model_extra or {}).items() if n not in _NO_EFFECT}
    for name in _NOT_SAMPLING:
        if fields.get(name):
            raise invalid(f"sampling_params.{name}", "is not available on this route.")
    start, rows = params.prompt_logprob_start, params.prompt_logprob_token_ids
    if start >= len(request.token_ids):
        raise invalid("prompt_logprob_start", f"should be within the prompt; got {start}.")
    scores_prompt = rows is not None or fields.get("prompt_logprobs") is not None
    if start and not scores_prompt:
        raise invalid("prompt_logprob_start", "needs `prompt_logprobs` or its named ids.")
    if start or rows is not None:
        own, spelling = rename(fields)
        if cut := next((name for name in TRUNCATIONS if own.get(name) is not None), None):
            raise invalid(spelling.get(cut, cut), "would move the prompt's scored positions.")
    if request.stream and scores_prompt:
        raise invalid("stream", "cannot be combined with a prompt's logprobs on this route.")
    passed = request.model_dump(include={"model", "stream", "stream_options", "request_id"})
    salt = secrets.token_hex() if params.skip_reading_prefix_cache else request.cache_salt
    fields |= passed | {"prompt": request.token_ids, "cache_salt": salt, "return_token_ids": True}
    options = DialectOptions(
        {"prompt": "token_ids"},
        [(name, "") for name in request.model_extra or ()],
        max_tokens=-1,
        lists_stops=True,
        sampling_masks=True,
        named_ids=None if rows is None else NamedIds(start, rows),
    )
    form = ReplyFormat(
        partial(_choice, with_text=request.output_mode == "text"),
        head=partial(_head, request.output_mode),
        top_level=partial(_prompt, start=start, with_ids=request.return_token_ids),
    )
    return fields, options, form


def _head(mode: str, job: CompletionJob, id_prefix: str, kind: str) -> Json:
    common = head(job, id_prefix, kind)
    del common["id"], common["object"]
    return {"request_id": f"generate-tokens-{job.id}", "output_mode": mode, **common}


def _choice(job: CompletionJob, delta: Delta, *, with_text: bool) -> Json:
    listed = job.plan.reply.logprobs is not None
    entry = partial(_entry, ranked=not job.plan.sampling.logprob_token_ids)
    choice = {
        "index": delta.choice,
        "token_ids": delta.token_ids,
        "logprobs": {"content": list(map(entry, delta.entries))} if listed else None,
        "finish_reason": delta.finish_reason,
        "stop_reason": delta.stop_reason,
        "seed": delta.seed,
        "sampling_mask": _masks(job, delta),
        "weight_versions": weight_versions(delta),
    }
    return choice | {"text": delta.text} if with_text else choice


def _entry(entry: Entry, *, ranked: bool) -> Json:
    """Older clients read `token`, and newer ones `token_id`. The sampled token leads the list."""

    def listed(token: int, logprob: float | None, rank: int | None) -> Json:
        return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob, "rank": rank}

    # Ids that the client named are not the likeliest, so their order gives no rank.
    top = {t: listed(t, p, rank if ranked else None) for rank, (t, p) in enumerate(entry.top, 1)}
    own = top.pop(entry.id, None) or listed(entry.id, entry.logprob, None)
    return own | {"top_logprobs": [own, *top.values()]}


def _masks(job: CompletionJob, delta: Delta) -> object:
    if (masks := job.masks.take(delta)) is None:
        return None
    return orjson.Fragment(orjson.dumps(masks, option=orjson.OPT_SERIALIZE_NUMPY))


def _prompt(job: CompletionJob, delta: Delta, *, start: int, with_ids: bool) -> Json:
    fields: Json = {"prompt_token_ids": delta.prompt_ids if with_ids else None}
    if job.plan.reply.stream:
        return fields
    named = None
    if job.named_logprobs is not None:
        np.save(file := io.BytesIO(), job.named_logprobs)
        named = base64.b64encode(file.getvalue()).decode()
    scores = prompt_logprobs(job, delta, start)
    return fields | {"prompt_logprobs": scores, "prompt_token_id_logprobs": named}


_EXAMPLES = {
    "rollout": {"token_ids": [40, 41], "sampling_params": {"max_tokens": 8, "logprobs": 0}}
}


@router.post(
    "/inference/v1/generate",
    **documented(json_schema(GenerateRequest), _EXAMPLES, None, ErrorReply, EVENTS),
)
async def generate(call: Admitted) -> Response:
    """`max_tokens` defaults to the rest of the window, and every sampled token is listed."""
    body = await call.body()
    fields, options, form = await call.offload(body, lambda: translate(body))
    return await respond(call, await call.complete(fields, options), form)
