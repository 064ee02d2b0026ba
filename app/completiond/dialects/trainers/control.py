"""Server info, pauses and new weights. These take no ticket, so a full server still resumes."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

import orjson
from fastapi import APIRouter, Depends, Request
from pydantic import Field

from completiond.core.errors import CompletionError, invalid, shown
from completiond.core.request.fields import Fields, Text
from completiond.dialects.body import check_size, parse_json, read_bytes
from completiond.dialects.call import service_of
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.rendering.render import Json
from completiond.dialects.openai.rendering.replies import ErrorReply
from completiond.service.loading.gguf_source import names_gguf
from completiond.service.service import Service
from completiond.service.training.pauses import PauseMode

router = APIRouter()
_MAX_BYTES = 2**24
"""Room for the names and shapes of a large mixture of experts."""


async def _service(request: Request) -> Service:
    if not request.app.state.settings.training:
        message = f"{shown(request.scope['path'])} needs the setting `training`."
        raise CompletionError(message, status=404)
    return service_of(request)


Served = Annotated[Service, Depends(_service)]


class _Body(Fields):
    """A change of weights must not half understand its request, so unknown fields are errors."""


class InitRequest(_Body):
    init_info: dict[str, Any] = Field(description="As vLLM's transfer back end takes it.")


class StartRequest(_Body):
    is_checkpoint_format: Literal[True] = True


class UpdateRequest(_Body):
    weight_dir: Annotated[Text, Field(max_length=4096)] | None = Field(
        None, description="A folder inside `weights_dir`, or relative to it."
    )
    update_info: dict[str, Any] | list[dict[str, Any]] | None = Field(
        None, description="Or a part of a transfer, as vLLM's back end takes it."
    )


class FinishRequest(_Body):
    weight_version: Annotated[Text, Field(max_length=256)] | None = Field(
        None, description="What `weight_versions` will call them. By default, a count of updates."
    )


B = TypeVar("B", bound=_Body)


async def _body(request: Request, service: Service, kind: type[B]) -> B:
    data = await read_bytes(request, service.settings, lambda _, size: check_size(_MAX_BYTES, size))
    body = kind.parse(await asyncio.to_thread(parse_json, data or b"{}", service.settings))
    for name, advice in body.unknown():
        raise CompletionError(f"Unknown field {shown(name)}.{advice}", param=name[:80])
    # vLLM's IPC back end would unpickle it.
    if b'_pickled":' in orjson.dumps(body.model_dump()):
        raise CompletionError("Pickled fields are never accepted. Use NCCL, or `weight_dir`.")
    return body


def _docs(kind: type[_Body] | None = None, example: Json | None = None) -> dict[str, Any]:
    return documented(
        json_schema(kind) if kind else None, {"example": example or {}}, None, ErrorReply
    )


@router.get("/server_info", **_docs())
async def server_info(service: Served, config_format: Literal["json", "text"] = "text") -> Json:
    """The parts of vLLM's config that trainers read."""
    settings, engine = service.settings, service.model.engine
    model = {
        "model": service.model.base_name,
        "dtype": f"torch.{engine.info.dtype}",
        "quantization": "gguf" if names_gguf(settings.model) else None,
        "max_model_len": engine.info.limits.window,
        "max_logprobs": settings.max_logprobs,
        "logprobs_mode": settings.logprobs_mode,
        "return_sampling_mask": settings.return_sampling_mask,
    }
    lora = {"max_lora_rank": settings.max_adapter_rank, "max_loras": settings.max_adapters}
    own = engine.control.config
    config = {"lora_config": lora if settings.uses_adapters else None, **own}
    config["model_config"] = model | own.get("model_config", {})
    return {"vllm_config": config if config_format == "json" else str(config)}


@router.get("/get_world_size", **_docs())
async def world_size(service: Served, include_dp: bool = True) -> Json:
    control = service.model.engine.control
    ranks = control.config["parallel_config"]["data_parallel_size"] if include_dp else 1
    return {"world_size": control.world_size * ranks}


@router.get("/is_paused", **_docs())
async def is_paused(service: Served) -> Json:
    return {"is_paused": service.training.paused}


@router.post("/pause", **_docs())
async def pause(service: Served, mode: PauseMode = "abort", clear_cache: bool = True) -> Json:
    """Requests in progress are frozen, finished or cut short. New ones wait."""
    await service.training.pause(mode, clear_cache=clear_cache)
    return {"status": "paused"}


@router.post("/resume", **_docs())
async def resume(service: Served) -> Json:
    await service.training.resume()
    return {"status": "resumed"}


@router.post("/reset_prefix_cache", **_docs())
async def reset_prefix_cache(service: Served) -> Json:
    """Empties the engine's cache and the score cache."""
    await service.training.empty_caches()
    return {"success": True}


@router.post("/reset_encoder_cache", **_docs())
@router.post("/reset_mm_cache", include_in_schema=False)
async def reset_encoder_cache(_: Served) -> Json:
    """This server is text only, so it has cached nothing of images or sound."""
    return {"success": True}


@router.post("/init_weight_transfer_engine", **_docs(InitRequest, {"init_info": {}}))
async def init_transfer(request: Request, service: Served) -> Json:
    await service.training.connect((await _body(request, service, InitRequest)).init_info)
    return {"message": "Weight transfer initialized"}


@router.post("/start_weight_update", **_docs(StartRequest))
async def start_update(request: Request, service: Served) -> Json:
    await _body(request, service, StartRequest)
    await service.training.start_transfer()
    return {"message": "Weight update started"}


@router.post("/update_weights", **_docs(UpdateRequest, {"weight_dir": "step-1"}))
async def update_weights(request: Request, service: Served) -> Json:
    """With no pause, requests in progress finish on the old weights, and new ones wait."""
    body = await _body(request, service, UpdateRequest)
    if (body.weight_dir is None) == (body.update_info is None):
        raise invalid("weight_dir", "or else `update_info` is required.")
    if body.weight_dir is None:
        await service.training.transfer(body.update_info)
    else:
        await service.training.load(body.weight_dir)
    return {"message": "Weights updated"}


@router.post("/finish_weight_update", **_docs(FinishRequest))
async def finish_update(request: Request, service: Served) -> Json:
    body = await _body(request, service, FinishRequest)
    await service.training.finish_transfer(body.weight_version)
    return {"message": "Weight update finished"}
