"""A histogram that is cheap enough for every token, and for a dozen figures of every request."""

from bisect import bisect_left, bisect_right

import prometheus_client


class Histogram(prometheus_client.Histogram):
    def observe(self, amount: float, exemplar: dict[str, str] | None = None) -> None:
        """The library's own tries each bucket in turn."""
        self._sum.inc(amount)
        self._buckets[bisect_left(self._upper_bounds, amount)].inc(1)

    def drain(self, amounts: list[float]) -> None:
        """Observe them all, and empty the list. Most share a bucket, which is written only once."""
        if not amounts:
            return
        self._sum.inc(sum(amounts))
        amounts.sort()
        while amounts:
            bucket = bisect_left(self._upper_bounds, amounts[0])
            count = bisect_right(amounts, self._upper_bounds[bucket])
            self._buckets[bucket].inc(count)
            del amounts[:count]
