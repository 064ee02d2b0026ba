"""GET /v1/models."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from completiond.dialects.call import service_of
from completiond.dialects.dialect import documented
from completiond.dialects.openai.rendering.replies import ErrorReply
from completiond.service.service import Service

router = APIRouter()


class ModelCard(BaseModel):
    id: str = Field(description="What a request sends as `model`.")
    object: Literal["model"] = Field("model", description="The kind of object.")
    created: int = Field(description="When it was loaded, in seconds since 1970.")
    owned_by: str = Field("completiond", description="Always the same.")
    root: str = Field(description="The hub name or folder.")
    parent: str | None = Field(description="For an adapter, the model that it changes.")
    max_model_len: int = Field(description="The window, in tokens.")
    dtype: str = Field(description="The type that the model computes in, such as bfloat16.")
    deterministic: bool = Field(description="Whether results are the same in any batch.")


class Models(BaseModel):
    object: Literal["list"] = Field("list", description="The kind of object.")
    data: list[ModelCard] = Field(description="The served model is the first.")


def _model(service: Service, name: str) -> ModelCard:
    model, info = service.model, service.model.engine.info
    adapter = model.adapters.named.get(model.resolve(name))
    return ModelCard(
        id=name,
        created=adapter.created if adapter else model.created,
        root=adapter.path if adapter else service.settings.model,
        parent=model.base_name if adapter else None,
        max_model_len=info.limits.window,
        dtype=info.dtype,
        deterministic=info.deterministic,
    )


def models(service: Service) -> Models:
    model, aliases = service.model, service.settings.aliases
    names = dict.fromkeys([model.name, *aliases, model.base_name, *model.adapters.named])
    return Models(data=[_model(service, name) for name in names if name != "*"])


@router.get("/v1/models", **documented(None, {}, Models, ErrorReply))
async def list_models(request: Request) -> Models:
    """The served model, then its aliases, then the adapters."""
    return models(service_of(request))


@router.get("/v1/models/{name:path}", **documented(None, {}, ModelCard, ErrorReply))
async def get_model(request: Request, name: str) -> ModelCard:
    return _model(service_of(request), name)
