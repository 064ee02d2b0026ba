"""The trainers' dialect. Its errors have OpenAI's shape, as they do in vLLM."""

from importlib.metadata import version

from fastapi import APIRouter
from pydantic import BaseModel, Field

from completiond.dialects.dialect import Dialect, documented
from completiond.dialects.openai import adapters
from completiond.dialects.openai.rendering.render import error_body
from completiond.dialects.openai.rendering.replies import ErrorReply
from completiond.dialects.trainers import control, generate

_FOLLOWED = "0.36.0"
_router = APIRouter(tags=["Trainers"])
_router.include_router(generate.router)
_router.include_router(control.router)
# prime-rl leaves out the /v1, and loads new weights under the same name at each step.
_router.add_api_route(
    "/load_lora_adapter", adapters.replace_adapter, methods=["POST"], include_in_schema=False
)


class Versions(BaseModel):
    version: str = Field(description="Of the vLLM whose routes these follow, on either engine.")
    completiond: str = Field(description="Our own.")


@_router.get("/version", **documented(None, {}, Versions, ErrorReply))
async def versions() -> Versions:
    return Versions(version=_FOLLOWED, completiond=version("completiond"))


DIALECT = Dialect("trainers", _router, "/inference/", error_body)
