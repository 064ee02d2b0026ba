"""Pausing the embedded engine and changing its weights, between two of its steps."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from completiond.core.errors import CompletionError, first_line
from completiond.engines.control import no_transfers
from completiond.engines.embedded.scheduling.scheduler import Scheduler
from completiond.engines.embedded.scheduling.tasks import AnyTask
from completiond.engines.progress import Progress


class EmbeddedControl:
    world_size = 1

    def __init__(
        self,
        scheduler: Scheduler[AnyTask],
        progress: Progress,
        between_steps: Callable[[Callable[[], None]], Awaitable[None]],
        replace_model: Callable[[Path], None],
    ) -> None:
        self._scheduler, self._progress = scheduler, progress
        self._between_steps, self._replace_model = between_steps, replace_model
        self.config: Mapping[str, Any] = {
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": None,
        }

    async def pause(self, *, clear_cache: bool) -> None:
        """New weights come with an empty cache, so `clear_cache` has nothing to add."""
        await self._between_steps(lambda: setattr(self._scheduler, "paused", True))
        self._progress.set_paused(True)

    async def resume(self) -> None:
        self._progress.set_paused(False)
        await self._between_steps(lambda: setattr(self._scheduler, "paused", False))

    async def forget(self) -> None:
        await self._between_steps(self._scheduler.empty_cache)

    async def load(self, folder: Path) -> None:
        try:
            await self._between_steps(lambda: self._replace_model(folder))
        except Exception as error:  # The libraries that read model files raise all kinds.
            message = f"`weight_dir` could not be loaded, and nothing changed: {first_line(error)}"
            raise CompletionError(message, param="weight_dir") from None

    async def connect(self, info: dict[str, Any]) -> None:
        raise no_transfers()

    async def receive(self, info: Any) -> None:
        raise no_transfers()

    async def commit(self) -> None:
        raise no_transfers()

    def abandon(self) -> None:
        """A model is replaced whole, so there is never a part to abandon."""
