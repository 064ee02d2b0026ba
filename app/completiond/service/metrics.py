"""Our Prometheus metrics. vLLM keeps its own in the default registry."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.5, 5, 10, 20, 40, 80)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "HTTP requests answered.", "route", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens taken in.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens not computed again.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens sampled.")
        self.score_cache_hits = self._counter(
            "score_cache_hit_tokens", "Prompt logprobs answered from the score cache."
        )
        self.score_cache_bytes = self._gauge("score_cache_bytes", "The size of the score cache.")
        self.pending = self._gauge("pending_requests", "Requests in hand.")
        self.queued = self._gauge("queued_sequences", "Sequences not yet given to the engine.")
        self.active = self._gauge("active_sequences", "Sequences in the engine.")
        self.first_token = self._histogram("time_to_first_token", "From admission to any output.")
        self.between_tokens = self._histogram("time_between_tokens", "Within one sequence.")

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, namespace="completiond", registry=self.registry)

    def _gauge(self, name: str, about: str) -> Gauge:
        return Gauge(name, about, namespace="completiond", registry=self.registry)

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(
            name,
            about,
            namespace="completiond",
            unit="seconds",
            buckets=_SECONDS,
            registry=self.registry,
        )
