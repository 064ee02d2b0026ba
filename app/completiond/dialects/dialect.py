"""What a dialect is, and the renaming and documentation that all of them share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from jsonref import replace_refs
from pydantic import BaseModel

from completiond.core.errors import CompletionError, invalid
from completiond.core.request.completion import CompletionRequest

LOGPROB_FIELDS = (
    *("logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"),
)
"""What only OpenAI's reply has room for."""


@dataclass(frozen=True)
class Dialect:
    name: str
    router: APIRouter
    paths: str
    """A regular expression for the paths whose errors take this dialect's shape."""
    error: Callable[[CompletionError], object]


@dataclass(frozen=True)
class Naming:
    """A dialect's names for our fields. Ours are accepted too, but for the `refused` ones."""

    renamed: Mapping[str, str]
    """Their name to ours."""
    refused: Collection[str] = ()
    """Our fields that this dialect's reply has no room for."""

    def translate(self, body: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The fields under our names, and how the client spells each."""
        fields: dict[str, Any] = {}
        spelling = {ours: theirs for theirs, ours in self.renamed.items()}
        for name, value in body.items():
            if name in self.refused:
                default = CompletionRequest.model_fields[name].get_default(
                    call_default_factory=True
                )
                if getattr(CompletionRequest.parse({name: value}), name) != default:
                    raise invalid(name, "is not available on this route. See /v1/completions.")
            elif value is not None or name == "prompt":
                ours = self.renamed.get(name, name)
                if fields.setdefault(ours, value) != value:
                    raise invalid(name, f"contradicts `{spelling[ours]}`.")
                spelling[ours] = name
        return fields, spelling

    def schema(self, own: type[BaseModel] | None = None) -> dict[str, Any]:
        """Our request's schema as this dialect has it, with its own fields added."""
        theirs = {ours: name for name, ours in self.renamed.items()}
        shared = json_schema(CompletionRequest)["properties"]
        properties = {
            theirs.get(n, n): field for n, field in shared.items() if n not in self.refused
        }
        extra = json_schema(own) if own else {}
        required = [] if "prompt" in self.refused else [theirs.get("prompt", "prompt")]
        return {
            "type": "object",
            "properties": properties | extra.get("properties", {}),
            "required": extra.get("required", required),
        }


def json_schema(model: type[BaseModel]) -> dict[str, Any]:
    """With its definitions written out in place, so that it can stand anywhere in a document."""
    schema: dict[str, Any] = replace_refs(
        model.model_json_schema(), merge_props=True, proxies=False
    )
    schema.pop("$defs", None)
    return schema


def documented(
    schema: dict[str, Any] | None,
    examples: Mapping[str, object],
    reply: Any,
    error: type[BaseModel],
    events: str = "",
) -> dict[str, Any]:
    """A route's OpenAPI entry. Bodies are read by hand, so FastAPI cannot infer it."""
    success: dict[str, Any] = {"model": reply} if reply else {}
    if events:
        success["content"] = {"text/event-stream": {"schema": {"description": events}}}
    problem = {"model": error, "description": "The message names the cause."}
    entry: dict[str, Any] = {"responses": {200: success, "4XX": problem, "5XX": problem}}
    if schema:
        named = {name: {"value": value} for name, value in examples.items()}
        content = {"application/json": {"schema": schema, "examples": named}}
        entry["openapi_extra"] = {"requestBody": {"required": True, "content": content}}
    return entry
