"""The server's tokenizer over HTTP, in the shapes that lm-evaluation-harness reads."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from completiond.core.errors import invalid
from completiond.core.fields import Fields, Text
from completiond.core.prompts import check_chars, check_ids
from completiond.core.request import TokenIds
from completiond.dialects.call import Admitted, Call, service_of
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.replies import ErrorReply
from completiond.dialects.responses import JsonReply
from completiond.service.service import Service

router = APIRouter()


class _Query(Fields):
    model: Text | None = None


class TokenizeRequest(_Query):
    prompt: Text
    add_special_tokens: bool = Field(True, description="Add the BOS, as for a completion.")


class DetokenizeRequest(_Query):
    tokens: TokenIds


class Tokenized(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int
    warnings: list[str] = []


class Detokenized(BaseModel):
    prompt: str
    warnings: list[str] = []


class TokenizerInfo(BaseModel):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    eos_token_ids: list[int]
    chat_template: str | None
    vocab_size: int


Query = TypeVar("Query", bound=_Query)


async def _answer(
    call: Call, model: type[Query], work: Callable[[Service, Query], dict[str, Any]]
) -> Response:
    service, body = call.service, await call.body()

    def answer() -> Response:
        query = model.parse(body)
        service.model.validator.check_model(query.model)
        ignored, warnings = service.model.validator.name_unknown(query.unknown())
        return JsonReply(
            work(service, query) | ({"warnings": warnings} if warnings else {}), ignored
        )

    return await call.offload(body, answer)


def _tokenize(service: Service, query: TokenizeRequest) -> dict[str, Any]:
    check_chars("prompt", query.prompt, service.settings)
    tokenizer = service.model.files.tokenizer
    ids = tokenizer.encode(query.prompt).ids
    if query.add_special_tokens:
        ids = tokenizer.missing_bos(ids) + ids
    return {"tokens": ids, "count": len(ids), "max_model_len": service.model.limits.window}


def _detokenize(service: Service, query: DetokenizeRequest) -> dict[str, Any]:
    tokenizer, limit = service.model.files.tokenizer, service.settings.max_prompt_chars
    if len(query.tokens) > limit:
        raise invalid("tokens", f"is limited to {limit} ids; got {len(query.tokens)}.")
    check_ids("tokens", query.tokens, len(tokenizer.vocabulary.bytes))
    decoded = tokenizer.decode(query.tokens)
    return {"prompt": decoded.text + decoded.unfinished.decode(errors="replace")}


@router.post(
    "/tokenize",
    **documented(
        json_schema(TokenizeRequest), {"text": {"prompt": "Hello"}}, Tokenized, ErrorReply
    ),
)
async def tokenize(call: Admitted) -> Response:
    return await _answer(call, TokenizeRequest, _tokenize)


@router.post(
    "/detokenize",
    **documented(
        json_schema(DetokenizeRequest), {"ids": {"tokens": [40, 41]}}, Detokenized, ErrorReply
    ),
)
async def detokenize(call: Admitted) -> Response:
    return await _answer(call, DetokenizeRequest, _detokenize)


@router.get("/tokenizer_info", **documented(None, {}, TokenizerInfo, ErrorReply))
async def tokenizer_info(request: Request) -> TokenizerInfo:
    service = service_of(request)
    files = service.model.files
    return TokenizerInfo(
        bos_token=files.reference.bos_token,
        eos_token=files.reference.eos_token,
        pad_token=files.reference.pad_token,
        eos_token_ids=list(files.tokenizer.eos_ids),
        chat_template=files.chat_template,
        vocab_size=service.model.limits.vocab_size,
    )
