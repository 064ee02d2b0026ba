"""Pausing vLLM and changing its weights, on every rank."""

import logging
import secrets
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)

from completiond.core.errors import CompletionError, first_line, invalid, unavailable
from completiond.engines.control import conflict, no_transfers
from completiond.engines.progress import Progress
from completiond.engines.vllm.compat.server import call_workers
from completiond.engines.vllm.compat.tap import Tap
from completiond.engines.vllm.compat.transfers import check_part

log = logging.getLogger(__name__)
T = TypeVar("T")


class VllmControl:
    def __init__(self, llm: Any, tap: Tap, ranks: Sequence[Progress]) -> None:
        self._llm, self._tap, self._ranks = llm, tap, ranks
        self._receiving = False
        self.broken = False
        """Whether the weights are partly old and partly new."""
        self.salt = ""
        """Goes before every cache salt. No client can guess it, so none can reach older blocks."""
        whole = llm.vllm_config
        lora, transfer = whole.lora_config, whole.weight_transfer_config
        self.world_size: int = whole.parallel_config.world_size
        self.config: Mapping[str, Any] = {
            "model_config": {
                "quantization": whole.model_config.quantization,
                "sleep_preserve_parameter_names": whole.model_config.sleep_preserve_parameter_names,
            },
            "lora_config": lora
            and {"max_lora_rank": lora.max_lora_rank, "max_loras": lora.max_loras},
            "parallel_config": {"data_parallel_size": whole.parallel_config.data_parallel_size},
            "weight_transfer_config": transfer and {"backend": transfer.backend},
        }

    async def pause(self, *, clear_cache: bool) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=clear_cache)
        for rank in self._ranks:
            rank.set_paused(True)
        await self._tap.hand_over()

    async def resume(self) -> None:
        for rank in self._ranks:
            rank.set_paused(False)
        await self._llm.resume_generation()

    async def forget(self) -> None:
        # vLLM's own reset fails while any sequence holds a block. With a new salt, no request
        # matches the old blocks, and vLLM evicts them as it needs room.
        self.salt = secrets.token_hex(16)

    async def load(self, folder: Path) -> None:
        replies = await self._change(call_workers(self._llm, "try_weights", str(folder)))
        if problem := next((problem for problem, _ in replies if problem), None):
            if any(changed for _, changed in replies):
                raise self._break(problem)
            raise conflict(f"vLLM refused the update, and the old weights serve on: {problem}")

    async def connect(self, info: dict[str, Any]) -> None:
        if not self.config["weight_transfer_config"]:
            raise no_transfers()
        try:
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info=info))
        except Exception as error:  # vLLM passes on a worker's failure as a bare Exception.
            raise CompletionError(f"vLLM refused `init_info`: {first_line(error)}") from None

    async def receive(self, info: Any) -> None:
        self._check(info)
        # vLLM's start takes the model apart, so it waits until weights really come.
        if not self._receiving:
            self._receiving = True
            await self._change(self._llm.start_weight_update())
        await self._change(self._llm.update_weights(WeightTransferUpdateRequest(update_info=info)))

    async def commit(self) -> None:
        if self._receiving:
            await self._change(self._llm.finish_weight_update())
            self._receiving = False

    def abandon(self) -> None:
        if self._receiving:
            self._break("the trainer did not finish it")

    def _check(self, info: Any) -> None:
        """A worker that is given a bad part gives up the whole update."""
        workers = self.world_size * self.config["parallel_config"]["data_parallel_size"]
        if isinstance(info, list) and len(info) != workers:
            raise invalid("update_info", f"should have {workers} items, one for each worker.")
        try:
            for part in info if isinstance(info, list) else [info]:
                check_part(self.config["weight_transfer_config"]["backend"], part)
        except (TypeError, ValueError) as error:
            raise invalid("update_info", f"is refused by vLLM: {first_line(error)}") from None

    async def _change(self, step: Awaitable[T]) -> T:
        try:
            return await step
        except Exception as error:
            raise self._break(first_line(error)) from None

    def _break(self, cause: str) -> CompletionError:
        self.broken = True
        message = f"An update of the weights failed half way, so the server stops: {cause}"
        log.error("%s", message)
        return unavailable(message, "engine_dead")
