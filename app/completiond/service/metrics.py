"""Our Prometheus metrics, and vLLM's as gateways need them. vLLM's are in the default registry."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector

from completiond.engines.histogram import Histogram
from completiond.engines.peers import PEERS, Tally

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.5, 5, 10, 20, 40, 80)


class AdapterUse(NamedTuple):
    """How many requests for one adapter have had output, and how many have not."""

    running: Tally
    waiting: Tally


class Metrics:
    """A collector of all that the whole server has to show."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "completiond", "registry": self._registry}
        counter: Callable[..., Counter] = partial(Counter, **ours)
        histogram: Callable[..., Histogram] = partial(
            Histogram, unit="seconds", buckets=_SECONDS, **ours
        )
        self.requests = counter("requests", "HTTP requests answered.", ["route", "status"])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens not computed again.")
        self.completion_tokens = counter("completion_tokens", "Tokens sampled.")
        self.score_cache_hits = counter("score_cache_hit_tokens", "Prompt logprobs found stored.")
        self.first_token = histogram("time_to_first_token", "From admission to any output.")
        self.between_tokens = histogram("time_between_tokens", "Within one sequence.")
        self._gauges: list[tuple[str, str, Tally]] = []
        self.score_cache_bytes = self._gauge("score_cache_bytes", "The size of the score cache.")
        self.pending = self._gauge("pending_requests", "Requests in progress.")
        self.queued = self._gauge("queued_sequences", "Sequences not yet given to the engine.")
        self.active = self._gauge("active_sequences", "Sequences in the engine.")
        self.adapter_slots = 0
        """vLLM's `max_loras`, if it takes adapters."""
        self.adapters: Callable[[], dict[str, AdapterUse]] = dict

    def collect(self) -> Iterator[Metric]:
        for name, meaning, tally in self._gauges:
            yield GaugeMetricFamily(f"completiond_{name}", meaning, tally.total)
        if PEERS.folder:
            families = MultiProcessCollector(None, str(PEERS.folder)).collect()  # type: ignore[no-untyped-call]
        else:
            families = [*self._registry.collect(), *REGISTRY.collect()]
        for family in families:
            if family.name == "vllm:num_requests_waiting":
                self._add_held_back(family)
            if family.name != "vllm:lora_requests_info":
                yield family
        if self.adapter_slots:
            yield self._adapters_in_use()

    def _gauge(self, name: str, meaning: str) -> Tally:
        self._gauges.append((name, meaning, tally := Tally(name)))
        return tally

    def _add_held_back(self, waiting: Metric) -> None:
        """There is a series for each rank, and what we hold back has no rank yet."""
        queued, ranks = int(self.queued.total), len(waiting.samples)
        waiting.samples = [
            sample._replace(value=sample.value + (queued + rank) // ranks)
            for rank, sample in enumerate(waiting.samples)
        ]

    def _adapters_in_use(self) -> Metric:
        """vLLM's own would name them by digest, and keep a series for every list it has seen."""
        labels = {"max_lora": str(self.adapter_slots)}
        for state in AdapterUse._fields:
            names = [name for name, use in self.adapters().items() if getattr(use, state).total]
            labels[f"{state}_lora_adapters"] = ",".join(names)
        family = GaugeMetricFamily("vllm:lora_requests_info", "Adapters in use.", labels=[*labels])
        family.add_metric([*labels.values()], time.time())
        return family
