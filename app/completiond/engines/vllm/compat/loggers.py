"""What vLLM hands its statistics to after every step."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase

from completiond.engines.histogram import Histogram
from completiond.engines.progress import Progress
from completiond.engines.vllm.compat.repair import Repair

_ADAPTER_GAUGE = Repair("it keeps a metric for every list of adapters that it has ever seen run")


class Heartbeat(StatLoggerBase):  # type: ignore[misc]
    """It is called in the middle of a long prefill too."""

    def __init__(self, ranks: Sequence[Progress], vllm_config: Any, engine_index: int = 0) -> None:
        self._progress = ranks[engine_index % len(ranks)]

    def record(self, *_: Any, **__: Any) -> None:
        self._progress.beat()

    def log_engine_initialized(self) -> None:
        pass


class _Observations(list[float]):
    """Stands in for a histogram during one step."""

    observe = list.append


class Prometheus(PrometheusStatLogger):  # type: ignore[misc]
    _histogram_cls = Histogram

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _ADAPTER_GAUGE.find("gauge_lora_info", self)
        self.gauge_lora_info = None
        self._observed: list[tuple[Histogram, _Observations]] = []
        for by_rank in vars(self).values():
            for rank, metric in by_rank.items() if isinstance(by_rank, dict) else ():
                if isinstance(metric, Histogram):
                    by_rank[rank] = _Observations()
                    self._observed.append((metric, by_rank[rank]))

    def record(self, *arguments: Any, **options: Any) -> None:
        super().record(*arguments, **options)
        for histogram, amounts in self._observed:
            if amounts:
                histogram.drain(amounts)
