"""GET /v1/models."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from completiond.dialects.call import service_of
from completiond.dialects.dialect import documented
from completiond.dialects.openai.replies import ErrorReply
from completiond.service.service import Service

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "completiond"
    root: str = Field(description="The hub name or folder.")
    max_model_len: int
    dtype: str = Field(description="The type that the model computes in, such as bfloat16.")
    deterministic: bool = Field(description="Whether results are the same in any batch.")


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


def _model(service: Service, name: str) -> Model:
    info = service.model.engine.info
    return Model(
        id=name,
        created=service.model.created,
        root=service.settings.model,
        max_model_len=info.limits.window,
        dtype=info.dtype,
        deterministic=info.deterministic,
    )


def models(service: Service) -> Models:
    names = dict.fromkeys([service.model.name, *service.settings.aliases])
    return Models(data=[_model(service, name) for name in names if name != "*"])


@router.get("/v1/models", **documented(None, {}, Models, ErrorReply))
async def list_models(request: Request) -> Models:
    """The served model, then its aliases."""
    return models(service_of(request))


@router.get("/v1/models/{name:path}", **documented(None, {}, Model, ErrorReply))
async def get_model(request: Request, name: str) -> Model:
    service = service_of(request)
    service.model.validator.check_model(name)
    return _model(service, name)
