"""A histogram that is cheap enough for every token, and for a dozen figures of every request."""

from bisect import bisect_left

import prometheus_client


class Histogram(prometheus_client.Histogram):
    def observe(self, amount: float, exemplar: dict[str, str] | None = None) -> None:
        """The library's own tries each bucket in turn."""
        self._sum.inc(amount)
        self._buckets[bisect_left(self._upper_bounds, amount)].inc(1)
