"""Messages and tools as a prompt, through the model's chat template or the request's own."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from completiond.core.errors import invalid
from completiond.core.request.fields import Fields, Text
from completiond.dialects.call import Call
from completiond.dialects.openai.rendering.render import Json
from completiond.service.service import Service
from completiond.service.templates.sandbox import MAX_TEMPLATE_CHARS

NOT_TEXT = ("functions", "function_call", "audio")


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _parsed(arguments: object) -> object:
    """The wire has a call's arguments as JSON text, and templates expect an object."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("should be the JSON of an object") from None


class Part(Fields):
    type: Literal["text"]
    text: Text


class Function(Fields):
    name: Text
    arguments: Annotated[
        dict[str, Any], BeforeValidator(_parsed, json_schema_input_type=str | dict[str, Any])
    ] = {}


class ToolCall(Fields):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
    ] = []
    name: Text | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: Text | None = None

    def for_template(self) -> Json:
        role = self.role.replace("developer", "system")
        content = "\n".join(part.text for part in self.content)
        more = self.model_dump(include={"name", "tool_calls", "tool_call_id"}, exclude_none=True)
        return {"role": role, "content": content} | {n: value for n, value in more.items() if value}


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], fail_fast=True, description="Written into the prompt.")
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn. On unless the final message is continued."
    )
    continue_final_message: bool = Field(False, description="Leave the last message open.")
    chat_template: Text = Field(
        "", max_length=MAX_TEMPLATE_CHARS, description="Needs `trust_request_chat_template`."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")

    def template(self, service: Service) -> str | None:
        return self.chat_template or service.model.files.template_for(with_tools=bool(self.tools))

    def unused(self, service: Service) -> Iterator[tuple[str, str]]:
        for name in self.chat_template_kwargs:
            if name not in (self.template(service) or ""):
                yield f"chat_template_kwargs.{name}", " The chat template does not use it."

    def arguments(self, service: Service) -> Json:
        """For transformers' `render_jinja_template`."""
        template = self.template(service)
        if template and self.tools and "tools" not in template:
            raise invalid("tools", "cannot be rendered: the chat template does not use them.")
        for number, message in enumerate(self.messages):
            refuse_other_than_text(message.model_extra or {}, f"messages[{number}].")
            if template and message.tool_calls and "tool_calls" not in template:
                field = f"messages[{number}].tool_calls"
                raise invalid(field, "cannot be rendered: the chat template does not use them.")
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues and opens:
            raise invalid("continue_final_message", "contradicts `add_generation_prompt`.")
        return service.model.files.chat_variables(self.chat_template_kwargs) | {
            "conversations": [[message.for_template() for message in self.messages]],
            "tools": self.tools or None,
            "chat_template": template,
            "continue_final_message": continues,
            "add_generation_prompt": not continues if opens is None else opens,
        }

    def as_fields(self, service: Service, rendered: str | None = None) -> Json:
        """The prompt, and the default of `add_special_tokens` that goes with it.

        `rendered` is from `render_own_template`.
        """
        files = service.model.files
        if rendered is None and self.chat_template not in ("", files.chat_template):
            raise invalid("chat_template", "is not available on this route.")
        text = files.render_chat(self.arguments(service)) if rendered is None else rendered
        for number, message in enumerate(self.messages):
            # Templates without tools drop such a message. Those with tools may write it as JSON.
            if message.role == "tool" and not _is_written(message.for_template()["content"], text):
                raise invalid(f"messages[{number}]", "is a tool's, which the chat template drops.")
        # The template decides whether there is a BOS. One that it wrote survives truncation.
        bos = files.reference.bos_token
        return {"prompt": text, "add_special_tokens": bool(bos and text.startswith(bos))}


async def render_own_template(call: Call, body: Mapping[str, Any]) -> str | None:
    """None unless the request has a template that is not the server's."""
    service = call.service
    if body.get("chat_template") in (None, "", service.model.files.chat_template):
        return None
    arguments = await call.offload(body, lambda: Conversation.parse(body).arguments(service))
    return await call.wait(call.ticket.run(service.templates.render(arguments)))


def _is_written(content: str, prompt: str) -> bool:
    """By its longest word, which neither trimming nor escaping changes."""
    return max(re.findall(r"[A-Za-z0-9]{1,40}", content), key=len, default="") in prompt


def refuse_other_than_text(fields: Mapping[str, Any], path: str = "") -> None:
    for name in NOT_TEXT:
        if fields.get(name) and fields[name] not in ("none", "auto"):
            raise invalid(path + name, "is not supported: chat here is text only.")
    if fields.get("modalities") not in (None, ["text"]):
        raise invalid(path + "modalities", 'can only be ["text"].')
