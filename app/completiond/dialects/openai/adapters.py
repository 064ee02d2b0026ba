"""Loading and unloading LoRA adapters, in the shapes of `vllm serve`."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from completiond.core.request.fields import Fields, Text
from completiond.dialects.call import AdmittedChange, Call
from completiond.dialects.dialect import documented, json_schema
from completiond.dialects.openai.rendering.replies import ErrorReply
from completiond.dialects.responses import JsonReply
from completiond.service.service import Service

router = APIRouter()
_Short = Annotated[Text, Field(min_length=1, max_length=4096)]


class LoadRequest(Fields):
    lora_name: _Short = Field(description="What requests will send as `model`.")
    lora_path: _Short = Field(description="A folder inside `adapter_dir`, or relative to it.")
    load_inplace: bool = Field(False, description="Replace the adapter of this name, if any.")
    is_3d_lora_weight: bool = Field(False, description="Unused: experts' weights are refused.")

    async def apply(self, service: Service) -> str:
        adapters = service.model.adapters
        note = await adapters.load(self.lora_name, self.lora_path, replace=self.load_inplace)
        return f"Success: LoRA adapter '{self.lora_name}' added successfully. {note}".rstrip()


class _ReplaceRequest(LoadRequest):
    load_inplace: bool = True


class UnloadRequest(Fields):
    lora_name: _Short

    async def apply(self, service: Service) -> str:
        await service.model.adapters.unload(self.lora_name)
        return f"Success: LoRA adapter '{self.lora_name}' removed successfully."


class _TextReply(JsonReply):
    media_type = "text/plain"


async def _change(call: Call, kind: type[LoadRequest | UnloadRequest]) -> Response:
    body = await call.body()
    request = await call.offload(body, lambda: kind.parse(body))
    ignored, _ = call.service.model.validator.name_unknown(request.unknown())
    # A change that has begun is finished even if its client leaves.
    return _TextReply((await call.ticket.run(request.apply(call.service))).encode(), ignored)


def _documented(kind: type[Fields]) -> dict[str, Any]:
    entry = documented(json_schema(kind), {}, None, ErrorReply)
    entry["responses"][200] = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    return entry


@router.post("/v1/load_lora_adapter", **_documented(LoadRequest))
async def load_adapter(call: AdmittedChange) -> Response:
    """Needs the setting `adapter_dir`. Requests under way finish on the weights that they have."""
    return await _change(call, LoadRequest)


async def replace_adapter(call: AdmittedChange) -> Response:
    return await _change(call, _ReplaceRequest)


@router.post("/v1/unload_lora_adapter", **_documented(UnloadRequest))
async def unload_adapter(call: AdmittedChange) -> Response:
    """Needs the setting `adapter_dir`."""
    return await _change(call, UnloadRequest)
