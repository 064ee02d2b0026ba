"""POST /v1/chat/completions, text only: messages go through the chat template into a prompt."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from completiond.core.choices.events import Delta
from completiond.core.errors import invalid
from completiond.core.request.options import DialectOptions
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import Naming, documented
from completiond.dialects.openai.completions import EVENTS, respond
from completiond.dialects.openai.conversation import (
    NOT_TEXT,
    Conversation,
    refuse_other_than_text,
    render_own_template,
)
from completiond.dialects.openai.rendering.logprobs import chat_logprobs, prompt_logprobs
from completiond.dialects.openai.rendering.render import Json, ReplyFormat, bare_choice
from completiond.dialects.openai.rendering.replies import ChatCompletion, ErrorReply
from completiond.dialects.openai.rendering.vllm_format import as_configured
from completiond.service.jobs.completion import CompletionJob
from completiond.service.service import Service

router = APIRouter()
_NAMING = Naming({"max_completion_tokens": "max_tokens"}, refused=("prompt", "suffix", "echo"))


class ChatRequest(Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    tool_choice: Any = Field(None, description='With `tools` it must be "none": no call is parsed.')


def translate(
    service: Service, body: Mapping[str, Any], rendered: str | None = None
) -> tuple[dict[str, Any], DialectOptions]:
    refuse_other_than_text(body)
    chat = ChatRequest.parse(body)
    if chat.tools and chat.tool_choice != "none":
        raise invalid("tools", 'needs `tool_choice` of "none", since no tool calls are parsed.')
    if chat.tool_choice not in (None, "none", "auto"):
        raise invalid("tool_choice", "is not supported: no tool calls are parsed.")
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "needs `logprobs` to be true.")
    rest = {n: v for n, v in (chat.model_extra or {}).items() if n not in (*NOT_TEXT, "modalities")}
    fields, spelling = _NAMING.translate(rest)
    fields = chat.as_fields(service, rendered) | fields
    fields["logprobs"] = chat.top_logprobs if chat.logprobs else None
    spelling |= {"prompt": "messages", "logprobs": "top_logprobs"}
    return fields, DialectOptions(spelling, chain(chat.unused(service), chat.unknown_within()), -1)


def _choice(job: CompletionJob, delta: Delta) -> Json:
    reply = job.plan.reply
    message = {"role": "assistant", "refusal": None} if delta.prompt_ids is not None else {}
    choice = bare_choice(job, delta)
    choice["delta" if reply.stream else "message"] = message | {"content": delta.text}
    if reply.logprobs is not None:
        choice["logprobs"] = chat_logprobs(job, delta)
    return choice


def _prompt(job: CompletionJob, delta: Delta) -> Json:
    """A chat has one prompt, and vLLM's clients look for it at the top level."""
    reply = job.plan.reply
    fields: Json = {}
    if reply.return_token_ids:
        fields["prompt_token_ids"] = delta.prompt_ids
    if reply.prompt_logprobs is not None:
        fields["prompt_logprobs"] = prompt_logprobs(job, delta)
    return fields


FORMAT = ReplyFormat(
    _choice,
    id_prefix="chatcmpl",
    object="chat.completion",
    chunk_object="chat.completion.chunk",
    finishes_apart=True,
    top_level=_prompt,
)
_EXAMPLES = {
    "ask": {
        "messages": [{"role": "user", "content": "Name a colour."}],
        "max_completion_tokens": 16,
    }
}


@router.post(
    "/v1/chat/completions",
    **documented(_NAMING.schema(ChatRequest), _EXAMPLES, ChatCompletion, ErrorReply, EVENTS),
)
async def create_chat_completion(call: Admitted) -> Response:
    """Answer a conversation through the model's chat template."""
    body = await call.body()
    rendered = await render_own_template(call, body)
    fields, options = await call.offload(body, lambda: translate(call.service, body, rendered))
    options, form = as_configured(call.service.settings, options, FORMAT)
    return await respond(call, await call.complete(fields, options), form)
