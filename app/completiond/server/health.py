"""Health probes and metrics."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import generate_latest
from pydantic import BaseModel, Field

router = APIRouter(tags=["Operations"])
PROBES = ("/health", "/healthz", "/ping")
"""These need no key, and stay out of the log, which they would otherwise fill."""


class Condition(BaseModel):
    status: Literal["ready", "loading", "draining", "dead", "stalled"] = Field(
        description="Stalled means that the engine has work and has taken no step for long."
    )


_DOCS: dict[int | str, dict[str, Any]] = {200: {"model": Condition}, 503: {"model": Condition}}


@router.get("/health", responses=_DOCS)
@router.head("/health", include_in_schema=False)
@router.api_route("/healthz", methods=["GET", "HEAD"], include_in_schema=False)
async def health(request: Request) -> Response:
    """200 only when ready."""
    service = request.app.state.service
    condition = service.condition if service else "loading"
    return JSONResponse({"status": condition}, 200 if condition == "ready" else 503)


@router.get("/ping", responses=_DOCS | {204: {"description": "Loading"}})
async def ping(request: Request) -> Response:
    """The same for RunPod's load balancer, which wants a 204 while the model loads."""
    return await health(request) if request.app.state.service else Response(status_code=204)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """For Prometheus: ours under `completiond_`, and vLLM's under `vllm:`."""
    text = generate_latest(request.app.state.metrics)
    return Response(text, media_type="text/plain; version=0.0.4")
