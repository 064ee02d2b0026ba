"""The server's tokenizer over HTTP, in the shapes that lm-evaluation-harness reads."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from completiond.core.errors import invalid
from completiond.core.planning.prompts import check_chars, check_ids
from completiond.core.request.completion import TokenIds
from completiond.core.request.fields import Fields, Text
from completiond.dialects.call import Admitted, Call, service_of
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.conversation import Conversation, render_own_template
from completiond.dialects.openai.rendering.replies import ErrorReply, Warned
from completiond.dialects.responses import JsonReply
from completiond.service.service import Service

router = APIRouter()


class _Query(Fields):
    model: Text | None = None


class _Tokenize(_Query):
    add_special_tokens: bool | None = Field(
        None, description="Add the BOS. By default as for a completion, or for a chat."
    )
    return_token_strs: bool = Field(False, description="Add the vocabulary's own spellings.")


class TokenizeRequest(_Tokenize):
    prompt: Text


class TokenizeChatRequest(_Tokenize, Conversation):
    pass


class EncodeRequest(_Query):
    text: Text
    add_bos_token: bool = Field(True, description="Add the BOS, as for a completion.")


class DetokenizeRequest(_Query):
    tokens: TokenIds


class Tokenized(Warned):
    tokens: list[int] = Field(description="The ids.")
    count: int = Field(description="How many there are.")
    max_model_len: int = Field(description="The window.")
    token_strs: list[str] | None = Field(None, description="With `return_token_strs`.")


class Encoded(Warned):
    tokens: list[int] = Field(description="The ids.")
    length: int = Field(description="How many there are.")


class Detokenized(Warned):
    prompt: str = Field(description="The text, with U+FFFD for what is not UTF-8.")


class Decoded(Warned):
    text: str = Field(description="The text, with U+FFFD for what is not UTF-8.")


class TokenizerInfo(BaseModel):
    tokenizer_class: str = Field(description="Its class in transformers.")
    bos_token: str | None = Field(description="The token that begins a text.")
    eos_token: str | None = Field(description="The token that ends a text.")
    pad_token: str | None = Field(description="The token for padding, which the server never uses.")
    eos_token_ids: list[int] = Field(description="Every id that ends generation.")
    chat_template: str | None = Field(description="The Jinja template that chat uses.")
    vocab_size: int = Field(description="The model's, which may exceed the tokenizer's.")


Query = TypeVar("Query", bound=_Query)


async def _answer(
    call: Call,
    body: dict[str, Any],
    model: type[Query],
    work: Callable[[Service, Query], dict[str, Any]],
) -> Response:
    service = call.service

    def answer() -> Response:
        query = model.parse(body)
        service.model.validator.check_model(query.model)
        unused = query.unused(service) if isinstance(query, Conversation) else ()
        ignored, warnings = service.model.validator.name_unknown(chain(query.unknown(), unused))
        return JsonReply(
            work(service, query) | ({"warnings": warnings} if warnings else {}), ignored
        )

    return await call.offload(body, answer)


def _ids(service: Service, field: str, text: str, *, with_bos: bool) -> list[int]:
    check_chars(field, text, service.settings)
    tokenizer = service.model.files.tokenizer
    ids: list[int] = tokenizer.encode(text).ids
    return tokenizer.missing_bos(ids) + ids if with_bos else ids


def _tokenize(
    service: Service, query: TokenizeRequest | TokenizeChatRequest, rendered: str | None = None
) -> dict[str, Any]:
    if isinstance(query, TokenizeRequest):
        ids = _ids(service, "prompt", query.prompt, with_bos=query.add_special_tokens is not False)
    else:
        text = query.as_fields(service, rendered)["prompt"]
        ids = _ids(service, "messages", text, with_bos=bool(query.add_special_tokens))
    reply = {"tokens": ids, "count": len(ids), "max_model_len": service.model.limits.window}
    if query.return_token_strs:
        spell = service.model.files.tokenizer.backend.id_to_token
        return reply | {"token_strs": list(map(spell, ids))}
    return reply | ({"token_strs": None} if service.settings.replies_as_vllm else {})


def _encode(service: Service, query: EncodeRequest) -> dict[str, Any]:
    ids = _ids(service, "text", query.text, with_bos=query.add_bos_token)
    return {"tokens": ids, "length": len(ids)}


def _detokenize(service: Service, query: DetokenizeRequest) -> dict[str, Any]:
    tokenizer, limit = service.model.files.tokenizer, service.settings.max_prompt_chars
    if len(query.tokens) > limit:
        raise invalid("tokens", f"is limited to {limit} ids; got {len(query.tokens)}.")
    check_ids("tokens", query.tokens, len(tokenizer.vocabulary.bytes))
    return {"prompt": tokenizer.decode(query.tokens).flushed}


def _decode(service: Service, query: DetokenizeRequest) -> dict[str, Any]:
    return {"text": _detokenize(service, query)["prompt"]}


_EITHER = {"anyOf": [json_schema(TokenizeRequest), json_schema(TokenizeChatRequest)]}


@router.post("/v1/tokenize", include_in_schema=False)
@router.post(
    "/tokenize", **documented(_EITHER, {"text": {"prompt": "Hello"}}, Tokenized, ErrorReply)
)
async def tokenize(call: Admitted) -> Response:
    """The ids of a prompt, or of messages in the chat template."""
    body = await call.body()
    if body.get("prompt") is None and "messages" in body:
        work = partial(_tokenize, rendered=await render_own_template(call, body))
        return await _answer(call, body, TokenizeChatRequest, work)
    return await _answer(call, body, TokenizeRequest, _tokenize)


@router.post(
    "/v1/token/encode",
    **documented(json_schema(EncodeRequest), {"text": {"text": "Hello"}}, Encoded, ErrorReply),
)
async def encode(call: Admitted) -> Response:
    """The same in TabbyAPI's shape, with which mikupad counts tokens."""
    return await _answer(call, await call.body(), EncodeRequest, _encode)


@router.post(
    "/detokenize",
    **documented(
        json_schema(DetokenizeRequest), {"ids": {"tokens": [40, 41]}}, Detokenized, ErrorReply
    ),
)
async def detokenize(call: Admitted) -> Response:
    return await _answer(call, await call.body(), DetokenizeRequest, _detokenize)


@router.post(
    "/v1/token/decode",
    **documented(json_schema(DetokenizeRequest), {"ids": {"tokens": [40]}}, Decoded, ErrorReply),
)
async def decode(call: Admitted) -> Response:
    """The same in TabbyAPI's shape, with which mikupad shows the tokens of a logit bias."""
    return await _answer(call, await call.body(), DetokenizeRequest, _decode)


@router.get("/tokenizer_info", **documented(None, {}, TokenizerInfo, ErrorReply))
async def tokenizer_info(request: Request) -> TokenizerInfo:
    service = service_of(request)
    files = service.model.files
    return TokenizerInfo(
        tokenizer_class=type(files.reference).__name__,
        bos_token=files.reference.bos_token,
        eos_token=files.reference.eos_token,
        pad_token=files.reference.pad_token,
        eos_token_ids=list(files.tokenizer.eos_ids),
        chat_template=files.chat_template,
        vocab_size=service.model.limits.vocab_size,
    )
