"""LoRA adapters in vLLM, under names made from their contents."""

from typing import Any

from completiond.engines.base import Adapter


class Adapters:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._requests: dict[str, Any] = {}

    def request(self, digest: str | None) -> Any:
        return digest and self._requests[digest]

    async def add(self, adapter: Adapter) -> None:
        from vllm.lora.request import LoRARequest

        request = LoRARequest(adapter.digest, int(adapter.digest[:7], 16) + 1, str(adapter.folder))
        await self._llm.add_lora(request)
        self._requests[adapter.digest] = request

    async def remove(self, digest: str) -> None:
        await self._llm.remove_lora(self._requests.pop(digest).lora_int_id)
