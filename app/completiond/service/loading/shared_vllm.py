"""vLLM as a `SharedEngine`. The supervisor reads the model's files once, for all its processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from completiond.engines.vllm.engine import VllmEngine
from completiond.engines.vllm.startup.configuration import Configuration
from completiond.engines.vllm.startup.cores import Cores
from completiond.service.adapters.copies import Copies, Lent
from completiond.service.loading.failures import in_one_line
from completiond.service.loading.model_files import ModelFiles
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings


@dataclass
class SharedVllm:
    settings: Settings
    processes: int
    configuration: Configuration
    files: ModelFiles
    copies: Copies | None
    modules: Sequence[str] = (__name__,)
    _cores: Cores | None = None

    def start(self) -> list[Callable[[Metrics], Service]]:
        with in_one_line(f"Cannot load {self.settings.model}"):
            self._cores = Cores(self.configuration.config, self.processes)
        lent = Lent(self.copies.configured if self.copies else {})
        parts = self.settings, self.configuration, self.files, lent
        return [partial(_join, *parts, link) for link in self._cores.links]

    @property
    def pids(self) -> list[int]:
        return self._cores.pids if self._cores else []

    @property
    def dead(self) -> bool:
        return bool(self._cores and self._cores.dead)

    def close(self) -> None:
        try:
            if self._cores:
                self._cores.close()
        finally:
            if self.copies:
                self.copies.close()


def _join(
    settings: Settings,
    configuration: Configuration,
    files: ModelFiles,
    adapters: Lent,
    link: dict[str, Any],
    metrics: Metrics,
) -> Service:
    with in_one_line("A request process cannot reach the engine"):
        engine = VllmEngine(configuration, files.tokenizer, settings.stall_timeout, link)
    return Service(settings, files, engine, metrics, adapters)
