"""Our Prometheus metrics. vLLM keeps its own in the default registry."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.5, 5, 10, 20, 40, 80)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "completiond", "registry": self.registry}
        counter: Callable[..., Counter] = partial(Counter, **ours)
        gauge: Callable[..., Gauge] = partial(Gauge, **ours)
        histogram: Callable[..., Histogram] = partial(
            Histogram, unit="seconds", buckets=_SECONDS, **ours
        )
        self.requests = counter("requests", "HTTP requests answered.", ["route", "status"])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens taken in.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens not computed again.")
        self.completion_tokens = counter("completion_tokens", "Tokens sampled.")
        self.score_cache_hits = counter("score_cache_hit_tokens", "Prompt logprobs found stored.")
        self.score_cache_bytes = gauge("score_cache_bytes", "The size of the score cache.")
        self.pending = gauge("pending_requests", "Requests in progress.")
        self.queued = gauge("queued_sequences", "Sequences not yet given to the engine.")
        self.active = gauge("active_sequences", "Sequences in the engine.")
        self.first_token = histogram("time_to_first_token", "From admission to any output.")
        self.between_tokens = histogram("time_between_tokens", "Within one sequence.")
