"""LoRA adapters in vLLM, under names made from their contents, since its cache goes by name."""

from itertools import count
from typing import Any

from vllm.lora.request import LoRARequest

from completiond.core.errors import CompletionError, first_line
from completiond.engines.base import Adapter, bad_adapter, engine_died
from completiond.engines.vllm.compat import server


def must_stay_resident(arguments: Any) -> bool:
    """Data-parallel ranks that share experts must hold every adapter in a slot."""
    return arguments.data_parallel_size > 1 and bool(arguments.create_model_config().is_moe)


class Adapters:
    def __init__(self, llm: Any, *, resident: bool) -> None:
        """With `resident`, each adapter must keep one slot, the same on every rank."""
        self._llm = llm
        self._requests: dict[str, Any] = {}
        self._numbers = count(2**16)  # vLLM warms up with adapters that are numbered from 1.
        self._slots = None
        if resident and (config := llm.vllm_config.lora_config):
            self._slots = config.max_loras
            server.allow_unloading(llm)

    def request(self, digest: str | None) -> Any:
        return digest and self._requests[digest]

    async def add(self, adapter: Adapter) -> None:
        if len(self._requests) == self._slots:
            raise CompletionError(
                f"All {self._slots} slots for adapters are in use, and with experts under data "
                "parallelism each adapter needs one. Unload one, or raise the engine argument "
                "`max_loras`.",
                param="lora_name",
            )
        fields = adapter.digest, next(self._numbers), str(adapter.folder)
        try:
            await self._add(fields, list(adapter.layers))
        except Exception as error:  # vLLM passes on a worker's failure as a bare Exception.
            await self._remove(fields[1])
            if self._llm.errored:
                raise engine_died() from None
            raise bad_adapter(f"cannot run on vLLM: {first_line(error)}") from None
        self._requests[adapter.digest] = LoRARequest(*fields)

    async def remove(self, digest: str) -> None:
        await self._remove(self._requests.pop(digest).lora_int_id)

    async def _add(self, fields: tuple[str, int, str], layers: list[str]) -> None:
        ranks = await server.call_workers(self._llm, "try_adapter", fields, layers)
        for problem, _ in ranks:
            if problem:
                raise ValueError(problem)
        # With pipeline parallelism, each rank has only some of the layers.
        if ignored := set(layers).difference(*(applied for _, applied in ranks)):
            raise ValueError(f"its weights for {min(ignored)} would have no effect.")
        await self._llm.add_lora(LoRARequest(*fields))

    async def _remove(self, number: int) -> None:
        try:
            await self._llm.remove_lora(number)
        except Exception:
            if not self._llm.errored:
                raise
