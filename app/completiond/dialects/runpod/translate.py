"""A RunPod job's `input` as a request, and the shape of its output."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from completiond.core.choices.events import Delta
from completiond.core.errors import invalid
from completiond.core.request.fields import Fields
from completiond.core.request.options import DialectOptions
from completiond.dialects.openai import chat, completions
from completiond.dialects.openai.conversation import Conversation
from completiond.dialects.openai.models import models
from completiond.dialects.openai.rendering.render import Json, ReplyFormat, text_choice, usage
from completiond.dialects.openai.rendering.vllm_format import as_configured
from completiond.service.jobs.completion import CompletionJob
from completiond.service.service import Service


class Policy(Fields):
    timeout: float | None = Field(None, alias="executionTimeout", gt=0, description="In ms.")


class JobRequest(Fields):
    input: dict[str, Any] = Field(
        description="`prompt` or `messages`, with `sampling_params`, `stream` and "
        "`apply_chat_template`; or `openai_route` with `openai_input`; or `route` with `body`."
    )
    policy: Policy = Policy()

    def routed(self) -> "RoutedInput | None":
        given = {name for name, value in self.input.items() if value is not None}
        is_native = given & {"prompt", "messages"} or not given & {"route", "openai_input"}
        return None if is_native and "openai_route" not in given else RoutedInput.parse(self.input)


class JobInput(Fields):
    messages: Any = None
    apply_chat_template: bool = False
    sampling_params: dict[str, Any] = {}
    sampling_parameters: dict[str, Any] = {}


class RoutedInput(Fields):
    """A job that names an OpenAI route, in either of the worker's two spellings."""

    route: Literal["/v1/completions", "/v1/chat/completions", "/v1/models"] | None = Field(
        None, validation_alias=AliasChoices("openai_route", "route")
    )
    body: dict[str, Any] = Field({}, validation_alias=AliasChoices("openai_input", "body"))
    method: Annotated[str, Field(pattern="(?i)^(get|post)$")] | None = None

    @property
    def path(self) -> str:
        """The worker takes a body with no route for a chat."""
        return self.route or (
            "/v1/completions" if "prompt" in self.body else "/v1/chat/completions"
        )


def _choice(job: CompletionJob, delta: Delta) -> Json:
    return text_choice(job, delta) | {"tokens": [delta.text]}


def _usage(job: CompletionJob, sampled: int) -> Json:
    return usage(job, sampled) | {"input": job.prompt_tokens, "output": sampled}


# Both the worker's older output, with `tokens`, `input` and `output`, and its newer OpenAI one.
_FORMAT = ReplyFormat(_choice, _usage)


def list_models(
    service: Service, request: JobRequest, routed: RoutedInput
) -> tuple[Json, list[str]]:
    """The output of a job for /v1/models, and the fields that it ignored."""
    place = "openai_input" if "openai_input" in request.input else "body"
    unread = ((f"input.{place}.{name}", "") for name in routed.body)
    unknown = chain(request.unknown(), routed.unknown("input."), unread)
    ignored, warnings = service.model.validator.name_unknown(unknown)
    return models(service).model_dump() | ({"warnings": warnings} if warnings else {}), ignored


def translate(service: Service, request: JobRequest) -> tuple[Json, DialectOptions, ReplyFormat]:
    if routed := request.routed():
        fields, options, form = routed.body, completions.OPTIONS, completions.FORMAT
        if routed.path == "/v1/chat/completions":
            (fields, options), form = chat.translate(service, fields), chat.FORMAT
        options, form = as_configured(service.settings, options, form)
        options = replace(options, unknown=chain(routed.unknown("input."), options.unknown))
    else:
        (fields, options), form = _native(service, JobInput.parse(request.input)), _FORMAT
    return fields, replace(options, unknown=chain(request.unknown(), options.unknown)), form


def _native(service: Service, given: JobInput) -> tuple[Json, DialectOptions]:
    fields: Json = {}
    spelling: dict[str, str] = {}
    places: Mapping[str, Mapping[str, Any]] = {
        "": given.model_extra or {},
        "sampling_params.": given.sampling_params,
        "sampling_parameters.": given.sampling_parameters,
    }
    for path, values in places.items():
        for name, value in values.items():
            if value is not None:
                if fields.setdefault(name, value) != value:
                    raise invalid(path + name, f"contradicts `{spelling[name]}`.")
                spelling[name] = path + name
    options = DialectOptions(spelling, max_tokens=100)

    messages = given.messages
    if messages is not None and "prompt" in fields:
        raise invalid("messages", "cannot be combined with `prompt`.")
    if given.apply_chat_template and "prompt" in fields:
        if not isinstance(fields["prompt"], str):
            raise invalid("prompt", "should be one string with `apply_chat_template`.")
        messages = [{"role": "user", "content": fields["prompt"]}]
    elif messages is not None:
        spelling["prompt"] = "messages"
    if messages is not None:
        own = {name: fields.pop(name) for name in Conversation.model_fields.keys() & fields}
        conversation = Conversation.parse(own | {"messages": messages})
        fields.pop("prompt", None)
        fields = conversation.as_fields(service) | fields
        unknown = chain(conversation.unused(service), conversation.unknown_within())
        options = replace(options, unknown=unknown)
    return {"stream_options": {"continuous_usage_stats": True}} | fields, options
