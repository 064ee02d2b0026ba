"""What a trainer may do to an engine. The service decides when, and calls one method at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from completiond.core.errors import CompletionError


class Control(Protocol):
    """An update that is refused with a `CompletionError` has changed nothing, unless the engine is
    then dead."""

    config: Mapping[str, Any]
    """The part of vLLM's config that trainers read. It holds nothing secret."""
    world_size: int
    """The workers of one data-parallel rank."""

    async def pause(self, *, clear_cache: bool) -> None:
        """Take no further step. On return, every token sampled so far has been handed over."""

    async def resume(self) -> None: ...

    async def forget(self) -> None:
        """Give no later sequence the keys and values that are cached now."""

    async def load(self, folder: Path) -> None:
        """Take the weights from these safetensors, which are known to fit the model."""

    async def connect(self, info: dict[str, Any]) -> None:
        """Set up the engine's own way of receiving weights."""

    async def receive(self, info: Any) -> None:
        """Take some weights in that way. The model is unusable from then until `commit`."""

    async def commit(self) -> None: ...

    def abandon(self) -> None:
        """The trainer has gone. If some of its weights have arrived, the engine is dead."""


def conflict(message: str) -> CompletionError:
    return CompletionError(message, status=409, code="conflict")


def no_transfers() -> CompletionError:
    return CompletionError(
        "Transferring weights needs the vllm engine, with the engine argument "
        "`weight_transfer_config`. To load them from a folder, send `weight_dir`."
    )
