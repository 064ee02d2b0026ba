"""POST /generative_scoring: vLLM's name for scoring the same labels after many contexts."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from completiond.core.errors import invalid
from completiond.core.loglikelihood.request import Context
from completiond.core.planning.prompts import check_chars
from completiond.core.planning.validation import Validator
from completiond.core.request.completion import TokenIds
from completiond.core.request.fields import Fields, Text
from completiond.core.request.options import DialectOptions
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.loglikelihood import without_generation_fields
from completiond.dialects.openai.rendering.render import Json, head, usage, warnings
from completiond.dialects.openai.rendering.replies import ErrorReply, Reply
from completiond.dialects.responses import JsonReply
from completiond.service.admission.offload import checkpoint

router = APIRouter()
_SPELLING = {"context": "query", "contexts": "items", "continuations": "label_token_ids"}
_CHARS_AT_ONCE = 2**16
_EXAMPLES = {"two": {"query": "2 + 2 =", "items": [" 4?", " 5?"], "label_token_ids": [40, 41]}}


class ScoringRequest(Fields):
    model: Text | None = None
    query: Context = Field(description="Text or token ids.")
    items: list[Context] = Field(min_length=1, fail_fast=True, description="Each follows `query`.")
    label_token_ids: TokenIds = Field(min_length=1, description="The first one gives the score.")
    apply_softmax: bool = Field(True, description="Normalise over the labels.")
    item_first: bool = Field(False, description="Put each item before `query`.")
    add_special_tokens: bool = Field(True, description="Add the BOS, if `query` is text.")
    cache_salt: Text | None = None
    request_id: Annotated[Text, Field(max_length=256)] | None = None
    priority: Literal[0] = 0


class Score(BaseModel):
    index: int = Field(description="Its place in `items`.")
    object: Literal["score"] = Field(description="Always the same.")
    score: float = Field(description="The probability that the first label comes next.")


class ScoreList(Reply):
    object: Literal["list"] = Field(description="Always the same.")
    data: list[Score] = Field(description="One for each item, in order.")


def _encoded(validator: Validator, field: str, given: list[str | list[int]]) -> Iterator[list[int]]:
    """Short texts are tokenized several at a time, and none before its ids are wanted."""
    step = max(_CHARS_AT_ONCE // max(1, *map(len, given)), 1)
    for at in range(0, len(given), step):
        checkpoint()
        for each in (batch := given[at : at + step]):
            check_chars(field, each, validator.settings)
        ids = iter(validator.tokenizer.ids_of_each([t for t in batch if isinstance(t, str)]))
        yield from (next(ids) if isinstance(each, str) else each for each in batch)


def _contexts(validator: Validator, request: ScoringRequest) -> list[list[int]]:
    """As in vLLM, the query and each item are tokenized apart."""
    settings, tokenizer, window = validator.settings, validator.tokenizer, validator.limits.window
    if (count := len(request.items)) > settings.max_prompts:
        raise invalid("items", f"is limited to {settings.max_prompts}; got {count}.")

    (query,), contexts = _encoded(validator, "query", [request.query]), []
    room = most = 4 * settings.max_prompt_chars
    for number, item in enumerate(_encoded(validator, "items", request.items)):
        ids = item + query if request.item_first else query + item
        if request.add_special_tokens and isinstance(request.query, str):
            ids = tokenizer.missing_bos(ids) + ids
        if len(ids) >= window:
            raise invalid(
                "items",
                f"has {len(ids) + 1} tokens at index {number}, with `query` and a label. This "
                f"model's maximum context length is {window} tokens.",
                code="context_length_exceeded",
            )
        if (room := room - len(ids)) < 0:
            raise invalid("items", f"is limited to {most} tokens, with `query` counted for each.")
        contexts.append(ids)
    return contexts


def _translate(validator: Validator, body: Mapping[str, Any]) -> tuple[ScoringRequest, Json]:
    request = ScoringRequest.parse(without_generation_fields(body))
    return request, request.model_dump(include={"model", "cache_salt"}) | {
        "contexts": _contexts(validator, request),
        "continuations": [[label] for label in dict.fromkeys(request.label_token_ids)],
    }


@router.post(
    "/generative_scoring",
    **documented(json_schema(ScoringRequest), _EXAMPLES, ScoreList, ErrorReply),
)
async def score_items(call: Admitted) -> Response:
    """For each item, the probability of the first label after the query and that item."""
    body, service = await call.body(), call.service
    request, fields = await call.offload(body, lambda: _translate(service.model.validator, body))
    options = DialectOptions(_SPELLING, request.unknown())
    job = await call.wait(service.loglikelihood(call.ticket, fields, options))
    job.id = request.request_id or job.id
    call.start(job)
    results = await call.wait(job.results())
    logprobs = np.array([[label.logprobs[0] for label in each] for each in results], np.float64)
    totals = np.logaddexp.reduce(logprobs, axis=1) if request.apply_softmax else 0
    scores = np.exp(logprobs[:, 0] - totals).tolist()
    data = [{"index": at, "object": "score", "score": score} for at, score in enumerate(scores)]
    # vLLM counts each item's labels as one sampled token.
    prompt_tokens = job.plan.context_tokens
    counts = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens + len(data)}
    reply = {"data": data, "usage": usage(job, len(data)) | counts} | warnings(job)
    return JsonReply(head(job, "generative-scoring", "list") | reply, job.plan.ignored)
