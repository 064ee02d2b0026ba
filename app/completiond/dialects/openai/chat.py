"""POST /v1/chat/completions, text only: messages go through the chat template into a prompt."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from completiond.core.errors import invalid
from completiond.core.events import Delta
from completiond.core.fields import Fields, Text
from completiond.core.options import DialectOptions
from completiond.dialects.call import Admitted
from completiond.dialects.dialect import Naming, documented
from completiond.dialects.openai.completions import EVENTS, respond
from completiond.dialects.openai.logprobs import chat_logprobs, prompt_logprobs
from completiond.dialects.openai.render import Json, ReplyFormat, bare_choice
from completiond.dialects.openai.replies import ChatCompletion, ErrorReply
from completiond.dialects.openai.vllm_format import as_configured
from completiond.service.completion import CompletionJob
from completiond.service.service import Service

router = APIRouter()
_NAMING = Naming({"max_completion_tokens": "max_tokens"}, refused=("prompt", "suffix", "echo"))
_NOT_TEXT = ("tools", "tool_choice", "functions", "function_call", "tool_calls", "audio")


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


class Part(Fields):
    type: Literal["text"]
    text: Text


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Part],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
    ] = []
    name: Text | None = None

    def for_template(self) -> dict[str, str]:
        role = self.role.replace("developer", "system")
        content = "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn. On unless the final message is continued."
    )
    continue_final_message: bool = Field(False, description="Leave the last message open.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")

    def unused(self, service: Service) -> Iterator[tuple[str, str]]:
        for name in self.chat_template_kwargs:
            if name not in (service.model.files.chat_template or ""):
                yield f"chat_template_kwargs.{name}", " The chat template does not use it."

    def as_fields(self, service: Service) -> Json:
        """The prompt, and the default of `add_special_tokens` that goes with it."""
        for number, message in enumerate(self.messages):
            _refuse_tools(message.model_extra or {}, f"messages[{number}].")
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues and opens:
            raise invalid("continue_final_message", "contradicts `add_generation_prompt`.")
        text = service.model.files.render_chat(
            [message.for_template() for message in self.messages],
            self.chat_template_kwargs,
            continue_final_message=continues,
            add_generation_prompt=not continues if opens is None else opens,
        )
        # The template decides whether there is a BOS. One that it wrote survives truncation.
        bos = service.model.files.reference.bos_token
        return {"prompt": text, "add_special_tokens": bool(bos and text.startswith(bos))}


class ChatRequest(Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)


def _refuse_tools(fields: Mapping[str, Any], path: str = "") -> None:
    for name in _NOT_TEXT:
        if fields.get(name) and fields[name] not in ("none", "auto"):
            raise invalid(path + name, "is not supported: chat here is text only.")
    if fields.get("modalities") not in (None, ["text"]):
        raise invalid(path + "modalities", 'can only be ["text"].')


def translate(service: Service, body: Mapping[str, Any]) -> tuple[dict[str, Any], DialectOptions]:
    _refuse_tools(body)
    chat = ChatRequest.parse(body)
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "needs `logprobs` to be true.")
    rest = {
        n: v for n, v in (chat.model_extra or {}).items() if n not in (*_NOT_TEXT, "modalities")
    }
    fields, spelling = _NAMING.translate(rest)
    fields = chat.as_fields(service) | fields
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
    fields, options = await call.offload(body, lambda: translate(call.service, body))
    options, form = as_configured(call.service.settings, options, FORMAT)
    return await respond(call, await call.complete(fields, options), form)
